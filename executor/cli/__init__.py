"""This is the engine's `specphase`. Its parts import what they need as they run, so most load no torch."""

from executor.cli.bench import bench
from executor.cli.chat import chat
from executor.cli.engine_options import ENGINE_FLAGS
from executor.cli.generate import generate
from executor.cli.serve import serve
from phases.cli.app import create_app, run_app


def _describe_kernels(
    model: str, backend: str, gpu: str | None, kernels: list[str] | None, ranks: int
) -> str:
    from executor.cli.kernel_choice import describe_choice

    return describe_choice(model, backend, gpu, kernels, ranks)


app = create_app(_describe_kernels)
for command in (generate, chat, bench, serve):
    app.command()(command)


def main() -> None:
    run_app(app, ENGINE_FLAGS)
