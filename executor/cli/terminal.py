"""The commands that generate show replies, notes and statistics alike."""

import sys
from collections.abc import Sequence

import typer

from phases import Event, Result

# A model's text must not drive the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\t"), ord("\n"), ord("\r")}, "\ufffd")


def show_text(event: Event) -> None:
    """In a terminal, the tokens that came from a draft are green."""
    if not sys.stdout.isatty():
        print(event.text, end="", flush=True)
        return
    for piece, drafted in zip(event.pieces, event.drafted, strict=True):
        if piece:
            typer.secho(piece.translate(_CONTROLS), fg="green" if drafted else None, nl=False)


def show_reasoning(text: str) -> None:
    """It is dim in a terminal. Piped output holds only the answers, so it then goes to standard error."""
    if text:
        typer.secho(text.translate(_CONTROLS), dim=True, nl=False, err=not sys.stdout.isatty())


def note(text: str) -> None:
    print(f"specphase: {text}", file=sys.stderr)


def summary(results: Sequence[Result], backend: str) -> str:
    tokens = sum(len(result.token_ids) for result in results)
    stats = [result.stats for result in results]
    parts = [f"{tokens} tokens on {backend}"]
    if seconds := sum(own.decode_seconds for own in stats):
        parts.append(
            f"{(tokens - len(results)) / seconds:.1f} tokens/s" + " per request" * (len(results) > 1)
        )
    if drafted := sum(own.drafted for own in stats):
        parts.append(f"{sum(own.accepted for own in stats) / drafted:.0%} of drafts accepted")
    if passes := sum(own.target_passes for own in stats):
        parts.append(f"{tokens / passes:.2f} tokens per target pass")
    return ", ".join(parts)
