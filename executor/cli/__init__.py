"""This is the `specphase` command. Its parts import what they need as they run, so most load no torch."""

import typer

from executor.cli import process
from executor.cli.bench import bench
from executor.cli.generate import generate
from executor.cli.serve import serve
from phases.cli.check import check
from phases.cli.diagram import diagram
from phases.cli.fuzz import fuzz


def _describe_kernels(
    model: str, backend: str, gpu: str | None, kernels: list[str] | None, ranks: int
) -> str:
    from executor.cli.kernel_choice import describe_choice

    return describe_choice(model, backend, gpu, kernels, ranks)


app = typer.Typer(
    context_settings={"obj": _describe_kernels},  # `check --model` calls this.
    help="Speculative decoding, driven by a state machine that you can check, fuzz and draw.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (generate, bench, diagram, check, fuzz, serve):
    app.command()(command)


def main() -> None:
    process.run(app)
