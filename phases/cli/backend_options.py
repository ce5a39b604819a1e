"""These options choose a back end and its kernels, for `check --model` and for commands that run a model."""

from typing import Annotated

import typer

BackendOption = Annotated[str, typer.Option(help="auto, cpu, cuda or reference.")]
KernelsOption = Annotated[
    str | None, typer.Option(help="The kernels that the target may use, with commas.", show_default="all")
]


def kernel_names(listed: str | None) -> list[str] | None:
    return None if listed is None else [name.strip().lower() for name in listed.split(",")]
