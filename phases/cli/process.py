"""Every command runs with UTF-8 streams and notes on standard error, and ends with a fitting status."""

import contextlib
import errno
import io
import logging
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from phases.cli.flags import as_flags
from phases.errors import InvalidInputError, RankError, RuleViolationError
from phases.host.files import named

FAILED, BAD_INPUT, NO_RESOURCES, CLOSED_PIPE = 1, 2, 3, 141

_STATUS_BY_ERRNO = {
    errno.EPIPE: CLOSED_PIPE,
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO), NO_RESOURCES),
}
# Torch, the threading module and the dynamic loader have no exception type for a lack of memory.
_NO_MEMORY = ("allocate memory", "out of memory", "bad_alloc", "start new thread", "failed to map segment")


def run(command: Callable[[], object], flags: Collection[str] = ()) -> None:
    """The library's notes spell the argument names in `flags` as flags."""
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
    try:
        # Typer and rich would turn a closed pipe into status 1, which means a failed check.
        output = sys.stdout and named(sys.stdout, "the output")
        with _showing_notes(flags), contextlib.redirect_stdout(output):
            try:
                command()
            except SystemExit:
                print(end="", flush=True)  # A failure to flush must not be left to the interpreter's exit.
                raise
    except Exception as error:
        if (status := _status(error)) is None:
            raise
        is_bare = _is_out_of_memory(error) and not isinstance(error, InvalidInputError | RankError)
        message = f"out of memory: {error!s:.200}".removesuffix(": ") if is_bare else error
        for stream, text in ((sys.stdout, ""), (sys.stderr, f"specphase: {message}\n")):
            try:
                print(text, end="", file=stream, flush=True)
            except OSError:
                with contextlib.suppress(OSError):
                    stream.close()  # Otherwise the interpreter would try again, and exit with 120.
        sys.exit(status)


def _status(error: Exception) -> int | None:
    """None means a bug, which keeps its traceback."""
    if isinstance(error, RankError | RuleViolationError):
        return FAILED
    cause = error.__cause__ or error if isinstance(error, InvalidInputError) else error
    if _is_out_of_memory(cause):
        return NO_RESOURCES
    if isinstance(cause, OSError) and cause.errno in _STATUS_BY_ERRNO:
        return _STATUS_BY_ERRNO[cause.errno]
    return BAD_INPUT if isinstance(error, InvalidInputError) else None


def _is_out_of_memory(error: BaseException | None) -> bool:
    if isinstance(error, RuntimeError | OSError | ImportError):
        return any(words in str(error).lower() for words in _NO_MEMORY)
    return isinstance(error, MemoryError)


class _Notes(logging.Formatter):
    def __init__(self, flags: Collection[str]) -> None:
        super().__init__()
        self._flags = flags

    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"specphase: {as_flags(record.message, self._flags)}"

    def formatException(self, exception: Any) -> str:
        return "" if _is_out_of_memory(exception[1]) else super().formatException(exception)


@contextlib.contextmanager
def _showing_notes(flags: Collection[str]) -> Iterator[None]:
    """The library logs its choices, such as the drafter and the back end, at the info level."""
    log, handler = logging.getLogger("specphase"), logging.StreamHandler()
    level = log.level
    handler.setFormatter(_Notes(flags))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
