"""The `specphase` command. Commands import what they need when they run, so that most never load torch."""

import io
import logging
import sys

import typer

from executor.cli.bench import bench
from executor.cli.generate import generate
from executor.cli.serve import serve
from phases.cli.check import check
from phases.cli.diagram import diagram
from phases.cli.fuzz import fuzz
from phases.errors import InvalidInputError, RankError, RuleViolationError


def _describe_kernels(
    model: str, backend: str, gpu: str | None, kernels: list[str] | None, ranks: int
) -> str:
    from executor.cli.kernel_choice import describe_choice

    return describe_choice(model, backend, gpu, kernels, ranks)


app = typer.Typer(
    context_settings={"obj": _describe_kernels},  # For `check --model`.
    help="Speculative decoding, driven by a state machine that you can check, fuzz and draw.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, bench, diagram, check, fuzz, serve):
    app.command()(command)


def main() -> None:
    """Exit with 2 for bad input, and 1 for a failed check or a lost rank."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model can write what the locale cannot.
    notes = logging.StreamHandler()
    notes.setFormatter(logging.Formatter("specphase: %(message)s"))
    logging.getLogger("specphase").addHandler(notes)
    try:
        app()
    except (InvalidInputError, RankError, RuleViolationError) as error:
        print(f"specphase: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)
