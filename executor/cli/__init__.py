"""The `specphase` command. Commands import what they need when they run, so that most never load torch."""

import logging
import sys

import typer

from phases.errors import InvalidInputError, RuleViolationError

app = typer.Typer(
    help="Speculative decoding, driven by a state machine that you can check, fuzz and draw.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _commands() -> None:
    logging.basicConfig(format="specphase: %(message)s")


def main() -> None:
    """Exit with 2 for bad input, and 1 for a failed check."""
    try:
        app()
    except (InvalidInputError, RuleViolationError) as error:
        print(f"specphase: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInputError) else 1)
