"""The `--shape` option."""

import json
from typing import Annotated

import typer

from phases.errors import InvalidInputError
from phases.shapes import Chain, DraftShape, StaticTree

ShapeOption = Annotated[str, typer.Option(help="The draft: chain:5, tree:[[0],[1],[0,0]] or auto.")]


def parse_shape(text: str) -> DraftShape | None:
    kind, _, argument = text.strip().lower().partition(":")
    if (kind, argument) == ("auto", ""):
        return None
    try:
        build, value = {"chain": Chain, "tree": StaticTree}[kind], json.loads(argument)
    except (KeyError, ValueError, RecursionError):
        raise InvalidInputError(
            f"--shape takes chain:5, tree:[[0],[1],[0,0]] or auto, not {text!r:.60}"
        ) from None
    shape: DraftShape = build(value)
    return shape
