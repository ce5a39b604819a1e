"""Both distributions build their `specphase` command from this one."""

import importlib.metadata
from collections.abc import Callable, Collection

import typer

from phases.cli import process
from phases.cli.check import check
from phases.cli.diagram import diagram
from phases.cli.fuzz import fuzz
from phases.cli.probe import probe
from phases.errors import InvalidInputError

DISTRIBUTIONS = ("specphase", "specphase-tools")


def create_app(describe_kernels: Callable[..., str]) -> typer.Typer:
    """`check --model` calls `describe_kernels`, since reading a model needs torch."""
    app = typer.Typer(
        context_settings={"obj": describe_kernels},
        help="Speculative decoding, driven by a state machine that you can check, fuzz and draw.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for command in (check, diagram, fuzz, probe):
        app.command()(command)
    return app


def run_app(app: typer.Typer, flags: Collection[str] = ()) -> None:
    def command() -> None:
        _require_one_distribution()
        app()

    process.run(command, flags)


def _require_one_distribution() -> None:
    """Both own the files of `phases`, and pip lets the later one overwrite them without a word."""
    if all(any(importlib.metadata.distributions(name=name)) for name in DISTRIBUTIONS):
        raise InvalidInputError(
            "specphase and specphase-tools are both installed, and overwrite each other's files: run "
            "`pip uninstall specphase specphase-tools`, then install one. specphase includes the tools"
        )
