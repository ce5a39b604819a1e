"""`--shape` spells a draft's shape as text."""

import json
from typing import Annotated

import typer

from phases.errors import InvalidInputError
from phases.host.shapes import Chain, DraftShape, DynamicTree, StaticTree

ShapeOption = Annotated[
    str, typer.Option(help="The draft: chain:5, tree:[[0],[1],[0,0]], dynamic:5,4,8 or auto.")
]


def parse_shape(text: str) -> DraftShape | None:
    kind, _, argument = text.strip().lower().partition(":")
    if (kind, argument) == ("auto", ""):
        return None
    try:
        values = json.loads(f"[{argument}]")
    except (ValueError, RecursionError):
        values = []
    match kind, values:
        case "chain", [length]:
            return Chain(length)
        case "tree", [choices]:
            return StaticTree(choices)
        case "dynamic", [depth, top_k, nodes]:
            return DynamicTree(depth, top_k, nodes)
    raise InvalidInputError(
        f"--shape takes chain:5, tree:[[0],[1],[0,0]], dynamic:5,4,8 or auto, not {text!r:.60}"
    )
