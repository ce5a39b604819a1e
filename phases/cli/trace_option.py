"""`--trace` names a file that a command writes a trace to."""

import shlex
from pathlib import Path

from phases.errors import InvalidInputError
from phases.host.files import check_output, writing_to

_HEADER_BYTES = 1 << 16


def check_trace_output(path: Path) -> None:
    """A trace replaces only another trace, which spares the prompts, a model's files and a table's module."""
    from phases.check.trace.schema import VERSION_FIELD

    check_output(path)
    if path.is_file():
        with writing_to(path), path.open("rb") as file:
            start = file.read(_HEADER_BYTES)
        if start.strip() and f'"{VERSION_FIELD}"'.encode() not in start.lstrip().partition(b"\n")[0]:
            raise InvalidInputError(f"--trace would overwrite {path}, which is not a trace")


def check_counterexample_output(path: Path) -> None:
    """Whoever gives `check --trace` a trace that exists may mean to have it checked, and must not read OK."""
    check_trace_output(path)
    if path.is_file() and path.stat().st_size:
        raise InvalidInputError(
            f"--trace names a new file for a counterexample, and {path} exists. "
            f"To check that trace, run: specphase check {shlex.quote(str(path))}"
        )
