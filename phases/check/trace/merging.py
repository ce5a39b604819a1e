"""The traces of one run's ranks are read as one."""

import itertools
import os
from collections.abc import Iterator, Sequence

from phases.check.trace.reader import TraceReader, printable
from phases.check.trace.schema import Record
from phases.errors import InvalidInputError

MAX_FILES = 512  # All are open at once.


class MergedTraces:
    """Merged traces yield (path, line number, step) once, taking a step from each file in turn."""

    def __init__(self, paths: Sequence[str | os.PathLike[str]]) -> None:
        if not 1 <= len(paths) <= MAX_FILES:
            raise InvalidInputError(f"give from 1 to {MAX_FILES} traces, not {len(paths)}")
        self.readers = first, *others = [TraceReader(path) for path in paths]
        self.header = first.header
        for other in others:
            ours, theirs = first.header, other.header
            if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
                problem = f"are not of one run: their headers differ in {differing[0]:.40}"
                raise InvalidInputError(printable(f"{first.path} and {other.path} {problem}"))

    def __iter__(self) -> Iterator[tuple[str, int, Record]]:
        homes: dict[int, TraceReader] = {}
        for turn in itertools.zip_longest(*self.readers):
            for reader, item in zip(self.readers, turn, strict=True):
                if item is not None:
                    line, step = item
                    if (home := homes.setdefault(rank := step.get("rank", 0), reader)) is not reader:
                        reader.refuse(line, f"rank {rank} is in {home.path} too; give each rank's trace once")
                    yield reader.path, line, step
