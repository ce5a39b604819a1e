"""A prompt comes from the arguments, from standard input or from both."""

import contextlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from executor.cli.prompts_file import MAX_LINE_CHARS
from phases.errors import InvalidInputError

STDIN = "-"


def prompt_from(arguments: Sequence[str]) -> str:
    """Join the argument and, in the place of `-`, standard input, with a blank line between them."""
    if len(arguments) - (STDIN in arguments) > 1 or arguments.count(STDIN) > 1:
        raise InvalidInputError("give one prompt, in quotes, and at most one - for standard input")
    if not arguments and (sys.stdin is None or sys.stdin.isatty()):
        raise InvalidInputError("give a prompt as an argument, on standard input or with --prompts")
    return "\n\n".join(_read() if argument == STDIN else argument for argument in arguments or [STDIN])


def _read() -> str:
    if sys.stdin is None:
        raise InvalidInputError("standard input is closed")
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
            text = stdin.read(MAX_LINE_CHARS)
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"standard input is not UTF-8 text: {error.reason}") from None
    except OSError as error:
        raise InvalidInputError(f"cannot read standard input: {error.strerror}") from None
    if len(text) == MAX_LINE_CHARS:
        raise InvalidInputError(f"standard input is longer than {MAX_LINE_CHARS} characters")
    if not text.strip():
        raise InvalidInputError("the prompt is empty: standard input holds no text")
    return text.removesuffix("\n")


def has_unread_input(prompts: Path | None) -> bool:
    """This neither waits nor reads, since an inherited input may never close, or be another program's."""
    import fcntl
    import termios

    with contextlib.suppress(OSError):  # Devices such as /dev/null cannot count their bytes.
        if sys.stdin is None or sys.stdin.isatty():
            return False
        if prompts and os.path.samestat(prompts.stat(), os.fstat(sys.stdin.fileno())):
            return False
        return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))
    return False
