"""A batch job's output is JSON Lines, one result to a line, and is all that a later run needs to go on.

Every record names the format's version, the job's settings and a hash of its prompt. So there is no header
for a reader to skip, and no second file to lose.
"""

import contextlib
import fcntl
import hashlib
import json
import os
from array import array
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import attrs

from executor.cli.prompts_file import PromptLine
from phases import InvalidInputError, Result
from phases.host.files import writing_to
from phases.host.params import MAX_CHOICES

VERSION = 1
MAX_PROMPTS = 100_000_000
MAX_RECORD_BYTES = 1 << 30

_MARK = "specphase_job"
_SHOWN_CHARS = 24  # A setting that is longer, or is a list, is stored as a hash.


def short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def prompt_hash(line: PromptLine) -> str:
    """It covers what the line means, so its spacing, its task and its metadata may change."""
    try:
        return short_hash([line.content, line.system, line.id, sorted(line.sampling.items())])
    except RecursionError:
        raise InvalidInputError(f"{line.where}: it is nested too deeply") from None


@contextlib.contextmanager
def open_output(path: Path, settings: Mapping[str, Any]) -> Iterator["JobOutput"]:
    """The lock ends with the process, however that ends. A setting of None was not given."""
    if path.exists() and not path.is_file():
        raise InvalidInputError(f"cannot write {path}: a job needs a regular file, which it can read again")
    with writing_to(path):
        file = path.open("a+b", buffering=0)
    with file:
        with writing_to(path):
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidInputError(f"another run is writing {path} now") from None
            output = JobOutput(path, file, settings)
        yield output
        with writing_to(path):
            os.fsync(file.fileno())


class JobOutput:
    """It reads what earlier runs wrote, and changes nothing until `repair` is called."""

    def __init__(self, path: Path, file: BinaryIO, settings: Mapping[str, Any]) -> None:
        self.path, self._file = path, file
        given = {name: value for name, value in sorted(settings.items()) if value is not None}
        self._settings = {name: _stored(value) for name, value in given.items()}
        self._head = {_MARK: VERSION, "settings": self._settings}
        # These have an entry for each prompt, up to the last that has a result.
        self._hashes = array("Q")
        self._choices: list[int] = []  # Bit i is set if choice i has its result.
        self.earlier_results = 0
        self._size, self._ends_a_line = 0, True  # These describe the whole records.
        self._read()

    @property
    def prompts_reached(self) -> int:
        return len(self._choices)

    def answered(self, index: int) -> int:
        """Return a bit for each of the prompt's choices that an earlier run wrote."""
        return self._choices[index] if index < len(self._choices) else 0

    def holds(self, index: int, line: PromptLine) -> bool:
        return self._hashes[index] == int(prompt_hash(line), 16)

    def refusal(self, reason: str) -> InvalidInputError:
        return InvalidInputError(f"{reason}. {self.path} is unchanged; a new job needs another --output")

    def repair(self) -> None:
        """Drop a half-written last record."""
        with writing_to(self.path):
            if os.fstat(self._file.fileno()).st_size > self._size:
                self._file.truncate(self._size)
        if not self._ends_a_line:
            self._append(b"\n")

    def write(self, index: int, line: PromptLine, choice: int, result: Result) -> None:
        own = {"prompt_hash": prompt_hash(line), "index": index, "id": line.id, "choice": choice}
        self._append(json.dumps(self._head | own | attrs.asdict(result)).encode() + b"\n")

    def _append(self, data: bytes) -> None:
        with writing_to(self.path):
            try:
                written = 0
                while written < len(data):
                    written += self._file.write(data[written:])
            except BaseException:
                with contextlib.suppress(OSError):  # The file stays readable, and the first error is shown.
                    self._file.truncate(self._size)
                raise
        self._size += len(data)

    def _read(self) -> None:
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            reader.seek(0)
            for number, line in enumerate(iter(lambda: reader.readline(MAX_RECORD_BYTES), b""), 1):
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    if not reader.peek(1) and self._is_half_written(line):
                        return
                    record = None
                if line.strip():
                    self._note(record, f"{self.path}, line {number}")
                self._size, self._ends_a_line = self._size + len(line), line.endswith(b"\n")

    def _is_half_written(self, line: bytes) -> bool:
        """Only what this job could have begun is ever dropped. A power cut can leave zeros after that."""
        head, text = json.dumps(self._head).encode()[:-1], line.rstrip(b"\0")
        is_ours = text[: len(head)] == head[: len(text)] and bool(text or self.earlier_results)
        return is_ours and not line.endswith(b"\n")

    def _note(self, record: Any, where: str) -> None:
        if not (isinstance(record, dict) and _MARK in record):
            raise self._unreadable(where)
        if record[_MARK] != VERSION:
            raise self.refusal(
                f"{where} has version {record[_MARK]!r:.20}, and this specphase reads {VERSION}"
            )
        try:
            settings, hashed = dict(record["settings"]), array("Q", [int(record["prompt_hash"], 16)])[0]
            index, choice = record["index"], record["choice"]
        except (KeyError, TypeError, ValueError, OverflowError):
            raise self._unreadable(where) from None
        if not (
            type(index) is type(choice) is int and 0 <= index < MAX_PROMPTS and 0 <= choice < MAX_CHOICES
        ):
            raise self._unreadable(where)
        if settings != self._settings:
            raise self.refusal(
                f"{where} was written with other settings: {_changes(settings, self._settings)}"
            )
        if (more := index + 1 - len(self._choices)) > 0:
            self._hashes.frombytes(bytes(self._hashes.itemsize * more))
            self._choices += [0] * more
        if self._choices[index] and self._hashes[index] != hashed:
            raise self.refusal(f"{where} answers other prompts than the lines before it")
        self._hashes[index] = hashed
        self._choices[index] |= 1 << choice
        self.earlier_results += 1

    def _unreadable(self, where: str) -> InvalidInputError:
        if self.earlier_results:
            return InvalidInputError(f"{where} is damaged: delete that line, and its result is made again")
        return self.refusal(f"{where} is not a result that generate --output wrote")


def _stored(value: Any) -> Any:
    is_short = isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _SHOWN_CHARS)
    return value if is_short else short_hash(value)


def _changes(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str:
    def shown(value: Any) -> str:
        return "not given" if value is None else f"{value!r:.40}"

    names = [name for name in {**ours, **theirs} if theirs.get(name) != ours.get(name)]
    flags = {name: ascii(name)[1:-1][:40].replace("_", "-") for name in names[:8]}
    return "; ".join(
        f"--{flag} was {shown(theirs.get(name))} and is {shown(ours.get(name))} now"
        for name, flag in flags.items()
    )
