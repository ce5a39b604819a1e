"""A trace is read a line at a time, and what the schema refuses is refused."""

import json
import math
import os
from collections.abc import Iterator
from typing import Any, NoReturn

from phases.check.trace.schema import PER_REQUEST, VERSION, VERSION_FIELD, Record, schema_error
from phases.errors import InvalidInputError

MAX_LINE_BYTES = 16 * 2**20
_HEADER = json.dumps({VERSION_FIELD: VERSION})


def printable(text: str) -> str:
    """Text from a trace must not steer a terminal, or pass for a line of the report."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}... ({len(text) - limit:,} more characters)"


class TraceReader:
    """A reader yields (line number, step) once."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.truncated_line: int | None = None  # It is known once the steps run out.
        self._records = self._read()
        line, header = next(self._records, (0, None))
        if header is None:
            problem = "ends inside its header" if self.truncated_line else "is empty"
            raise InvalidInputError(f"{self.path} {problem}; a trace starts with {_HEADER}")
        if VERSION_FIELD not in header:
            self.refuse(line, f"no header; a trace starts with {_HEADER}")
        version = header[VERSION_FIELD]
        if type(version) is not int:
            self.refuse(line, f"the version must be a whole number such as {VERSION}, not {version!r:.20}")
        if version != VERSION:
            self.refuse(line, f"unknown trace version {version!r:.20}; this release reads version {VERSION}")
        self._validate("header", line, header)
        self.header = header

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        for line, step in self._records:
            if VERSION_FIELD in step:
                # The same header again is what joining the ranks' files gives.
                if step != self.header:
                    self.refuse(line, "a second, different header; give each run a file of its own")
                continue
            self._validate("step", line, step)
            lengths = {name: len(step[name]) for name in PER_REQUEST if name in step}
            if len(set(lengths.values())) > 1:
                self.refuse(line, f"these lists need one item per request, but their lengths are {lengths}")
            yield line, step

    def refuse(self, line: int, problem: str) -> NoReturn:
        raise InvalidInputError(printable(f"{self.path}, line {line}: {problem}")) from None

    def _validate(self, definition: str, line: int, record: Record) -> None:
        if problem := schema_error(definition, record):
            self.refuse(line, problem)

    def _read(self) -> Iterator[tuple[int, Record]]:
        try:
            with open(self.path, "rb") as file:
                for line, data in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
                    if data.strip() and (record := self._parse(line, data)) is not None:
                        yield line, record
        except OSError as error:
            raise InvalidInputError(f"cannot read {self.path}: {error.strerror}") from None

    def _parse(self, line: int, data: bytes) -> Record | None:
        if len(data) > MAX_LINE_BYTES:
            self.refuse(line, f"longer than the limit of {MAX_LINE_BYTES // 2**20} MiB")
        try:
            record: Any = _DECODER.decode(data.decode("utf-8-sig"))
        except RecursionError:
            self.refuse(line, "nested too deeply")
        except ValueError as error:
            if data.startswith(b"{") and not data.rstrip(b" ").endswith((b"\n", b"\r")) and _ran_out(error):
                self.truncated_line = line
                return None
            if isinstance(error, json.JSONDecodeError):
                self.refuse(line, f"not one JSON object: {error.msg}, at column {error.pos + 1}")
            self.refuse(line, "not UTF-8 text" if isinstance(error, UnicodeError) else str(error))
        if not isinstance(record, dict):
            self.refuse(line, "not a JSON object; a trace has one object on each line")
        return record


def _ran_out(error: ValueError) -> bool:
    """Say whether the fault is in the line's last token, which more bytes might have completed."""
    if isinstance(error, json.JSONDecodeError):
        at_the_end = error.msg != "Extra data" and not any(mark in error.doc[error.pos :] for mark in ",]}")
        return at_the_end or error.msg.startswith("Unterminated")
    return isinstance(error, UnicodeDecodeError) and error.end == len(error.object)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.20} is not a finite number")
    return number


_DECODER = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
