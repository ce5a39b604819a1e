"""The gallery lists the kinds of drafter that can be drawn, and makes the files of `diagrams/`."""

from collections.abc import Mapping

from phases.diagram.drawing import Drawing
from phases.diagram.formats import to_dot, to_mermaid
from phases.diagram.machines import draw_table
from phases.diagram.pruning import prune
from phases.diagram.views import draw_buffers, draw_tree
from phases.host.shapes import StaticTree
from phases.machine.rows import Table
from phases.protocol import DrafterCapabilities
from phases.requests import LIFECYCLE
from phases.table import TABLE

DRAFTERS: Mapping[str, DrafterCapabilities | None] = {
    "none": None,
    "lookup": DrafterCapabilities(),
    "model": DrafterCapabilities(keeps_state=True, supports_overlap=True),
    "head": DrafterCapabilities(keeps_state=True, supports_overlap=True, feature_size=1),
}
EXAMPLE_TREE = StaticTree([[0], [1], [0, 0], [0, 1], [1, 0], [0, 0, 0]])


def draw_pruned(table: Table, drafter: str, *, overlap: bool = False, mixed: bool = False) -> Drawing:
    title = f"Phases with drafter {drafter}" + " and overlap" * overlap + " and mixed chunks" * mixed
    return draw_table(prune(table, DRAFTERS[drafter], overlap=overlap, mixed=mixed), title)


def draw_requests() -> Drawing:
    return draw_table(LIFECYCLE, "Request lifecycle")


def gallery(table: Table = TABLE) -> dict[str, str]:
    """Return each file's text by name. SVG is left out, as it depends on Graphviz's version and fonts."""
    drawings = {
        "phases": draw_table(table),
        **{f"phases-{drafter}": draw_pruned(table, drafter) for drafter in DRAFTERS},
        "phases-model-overlap": draw_pruned(table, "model", overlap=True),
        "requests": draw_requests(),
        "buffers": draw_buffers(table),
        "tree": draw_tree(EXAMPLE_TREE),
    }
    return {
        f"{name}.{extension}": render(drawing)
        for name, drawing in drawings.items()
        for extension, render in (("mmd", to_mermaid), ("dot", to_dot))
    }
