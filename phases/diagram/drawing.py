"""A drawing is what a diagram holds, whatever its format."""

from collections.abc import Mapping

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


@attrs.frozen
class Node:
    label: str
    details: tuple[str, ...] = ()
    choice: bool = False  # A choice is no state: it stands for rows that several states share.
    initial: bool = False

    @property
    def colours(self) -> tuple[str, str]:
        return COLOURS.get(self.label, PLAIN)


@attrs.frozen
class Edge:
    source: int  # Both ends index the drawing's nodes.
    target: int
    labels: tuple[str, ...] = ()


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
