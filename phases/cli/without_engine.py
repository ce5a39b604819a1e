"""This is the `specphase` of specphase-tools. The commands that run a model say what to install."""

from typing import NoReturn

import typer

from phases.cli.app import create_app, run_app
from phases.errors import InvalidInputError

ENGINE_COMMANDS = ("generate", "chat", "bench", "serve")


def _refuse(command: str) -> NoReturn:
    source = "'.[serve]'" if command == "serve" else "."
    raise InvalidInputError(
        f"{command} needs the engine, and only the tools are installed: in a checkout of specphase, run "
        f"`pip uninstall specphase-tools`, then `pip install {source}`"
    )


def _engine_command(context: typer.Context) -> None:
    """Needs the engine, which is not installed."""
    _refuse(context.info_name or "")


app = create_app(lambda *_: _refuse("check --model"))
for name in ENGINE_COMMANDS:
    any_arguments = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(name, context_settings=any_arguments, add_help_option=False)(_engine_command)


def main() -> None:
    run_app(app)
