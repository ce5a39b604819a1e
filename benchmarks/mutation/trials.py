"""Each mutant is tried in a forked process, on the checks that reach its line, until one fails."""

import gc
import multiprocessing
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, TypeVar

import attrs

from benchmarks.mutation.mutants import FILES, Mutant

T = TypeVar("T")
Check = Callable[[], str | None]  # It returns what it found wrong, if anything.


class LeftOut(BaseException):
    """A check has run code that it must not use."""


@attrs.frozen
class Reach:
    lines: frozenset[tuple[str, int]]
    seconds: float  # They are CPU time, as is every limit here, so a busy machine gives the same verdicts.


def judge(
    checks: Mapping[str, Check], mutants: Sequence[Mutant], barred: tuple[str, ...] = ()
) -> Iterator[tuple[Mutant, str | None]]:
    """Yield each mutant with what caught it. A check that runs a file under a `barred` path is left out."""
    reaches = dict(_forked(_survey, checks, barred))
    print(f"{len(reaches)} checks, {sum(reach.seconds for reach in reaches.values()):.0f} s when traced")
    kills = Counter[tuple[str, str]]()
    for mutant in mutants:
        lines = {(mutant.file, line) for line in mutant.lines}
        names = [name for name, reach in reaches.items() if reach.lines & lines]
        names.sort(key=lambda name: (reaches[name].seconds + 0.01) / (1 + 10 * kills[mutant.file, name]))
        limits = {name: 1 + 2 * reaches[name].seconds for name in names}
        name, found = [("", None), *_forked(_trial, mutant, checks, limits)][-1]
        kills[mutant.file, name] += bool(found)
        yield mutant, found and f"{name}: {found}"


def _trial(
    mutant: Mutant, checks: Mapping[str, Check], limits: Mapping[str, float]
) -> Iterator[tuple[str, str | None]]:
    mutant.plant()
    for name, seconds in limits.items():
        yield name, "does not end"  # This verdict stands if the timer ends the process.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            found = checks[name]()
        except Exception as error:
            found = type(error).__name__
        yield name, found
        if found:
            return


def _survey(checks: Mapping[str, Check], barred: tuple[str, ...]) -> Iterator[tuple[str, Reach]]:
    """Run each check on the code as it is, where it must pass."""
    files, lines, entered = set(FILES), set[tuple[str, int]](), list[str]()

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        if (file := frame.f_code.co_filename) in files:
            return on_line
        if barred and file.startswith(barred):
            entered.append(file)
            raise LeftOut
        return None

    for name, check in checks.items():
        lines.clear()
        entered.clear()
        began = time.process_time()
        sys.settrace(on_call)
        found = check()
        sys.settrace(None)
        if found and not entered:
            raise SystemExit(f"{name} fails with no mutant: {found}")
        if lines and not entered:
            yield name, Reach(frozenset(lines), time.process_time() - began)


def _forked(produce: Callable[..., Iterator[T]], *arguments: object) -> list[T]:
    """Return what a generator yields in a child, until it ends or runs out of time."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def run() -> None:
        gc.freeze()  # A collection would otherwise copy all of the parent's memory.
        for item in produce(*arguments):
            writer.send(item)

    child = context.Process(target=run)
    child.start()
    writer.close()
    items = []
    try:
        while True:
            items.append(reader.recv())
    except EOFError:
        child.join()
    if child.exitcode not in (0, -signal.SIGPROF):
        raise RuntimeError(f"a child process ended with {child.exitcode}")
    return items
