"""This package draws tables, buffers, draft trees and traces."""

from phases.diagram.drawing import Drawing
from phases.diagram.formats import to_dot, to_mermaid, to_svg
from phases.diagram.machines import draw_comparison, draw_table
from phases.diagram.pruning import prune
from phases.diagram.views import draw_buffers, draw_tree

__all__ = [
    "Drawing",
    "draw_buffers",
    "draw_comparison",
    "draw_table",
    "draw_tree",
    "prune",
    "to_dot",
    "to_mermaid",
    "to_svg",
]
