"""A drawing is what a diagram holds, whatever its format."""

from collections.abc import Mapping
from enum import StrEnum

import attrs

from phases.machine.rows import Phase

# Each phase has a fill and an outline, cool for the target's phases and warm for the drafter's. They are in
# the order of a request's life.
COLOURS: Mapping[str, tuple[str, str]] = {
    Phase.IDLE: ("#eceff3", "#8792a2"),
    Phase.EXTEND: ("#e6e0fb", "#7c5fd3"),
    Phase.DRAFT_EXTEND: ("#fdf0c8", "#d9a514"),
    Phase.DRAFT: ("#fde0cc", "#e5701f"),
    Phase.VERIFY: ("#d6e6fc", "#2f74d9"),
    Phase.DECODE: ("#d0f0ea", "#17998a"),
    Phase.MIXED: ("#dde1fb", "#4f5bd5"),
}
PLAIN = ("#f6f8fa", "#57606a")
INK = "#1f2328"
# Another engine's phases take these in turn, so that an edge's colour still says where it leads.
SPARE_COLOURS = (
    ("#fbdceb", "#c9418a"),
    ("#dff2d8", "#4c9a2a"),
    ("#d5f0fa", "#1b93bd"),
    ("#efe2d6", "#96633a"),
    ("#f3dcf8", "#a63fc0"),
    ("#eef1cc", "#8a9412"),
    ("#fbdcda", "#d04a41"),
    ("#dae3ec", "#3d5f82"),
)


class Change(StrEnum):
    """A comparison marks with a sign as well as a colour, since not everyone can tell red from green."""

    ADDED = "+"
    REMOVED = "\N{MINUS SIGN}"
    CHANGED = "~"


CHANGE_COLOURS = {
    Change.ADDED: ("#dafbe1", "#1a7f37"),
    Change.REMOVED: ("#ffebe9", "#cf222e"),
    Change.CHANGED: ("#fff8c5", "#b35900"),
}


@attrs.frozen
class Node:
    label: str
    details: tuple[str, ...] = ()
    choice: bool = False  # A choice is no state: it stands for rows that several states share.
    initial: bool = False
    final: bool = False
    change: Change | None = None
    colours: tuple[str, str] = attrs.field()

    @colours.default
    def _colours(self) -> tuple[str, str]:
        return COLOURS.get(self.label, PLAIN)

    @property
    def text(self) -> str:
        return f"{self.change} {self.label}" if self.change else self.label


@attrs.frozen
class Edge:
    source: int  # Both ends index the drawing's nodes.
    target: int
    labels: tuple[str, ...] = ()
    change: Change | None = None
    by_name: bool = False  # No line is drawn: the source's box names the choice that this edge leads to.


@attrs.frozen
class Grid:
    """A grid is a square of booleans, with the same names on its rows and columns."""

    caption: str
    names: tuple[str, ...]
    cells: tuple[tuple[bool, ...], ...]


@attrs.frozen
class Drawing:
    title: str
    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...] = ()
    notes: tuple[str, ...] = ()
    grid: Grid | None = None
    legend: tuple[tuple[str, str], ...] = ()  # Each entry is a term of the picture, and what it stands for.

    @property
    def lines(self) -> list[Edge]:
        return [edge for edge in self.edges if not edge.by_name]

    def details_of(self, index: int) -> tuple[str, ...]:
        choices = [self.nodes[e.target].label for e in self.edges if e.by_name and e.source == index]
        return (
            *self.nodes[index].details,
            *([f"to \N{WHITE DIAMOND} {', '.join(choices)}"] if choices else ()),
        )

    def colour_of(self, edge: Edge) -> str:
        """An edge takes the colour of the phase that it leads to, unless it marks a change."""
        return (CHANGE_COLOURS[edge.change] if edge.change else self.nodes[edge.target].colours)[1]
