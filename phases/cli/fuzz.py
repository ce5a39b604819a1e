"""`specphase fuzz` searches for a failing case, or replays one."""

import logging
import math
import shlex
import time
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from phases.cli.flags import naming_flags
from phases.cli.table_option import TableOption, load_object, load_table
from phases.errors import InvalidInputError
from phases.host.files import check_output, create_unused
from phases.host.validation import real_number, whole_number

if TYPE_CHECKING:
    from phases.fuzz import FuzzFailureError, Tally, Target


def fuzz(
    seconds: Annotated[float, typer.Option(help="How long to search.")] = 10.0,
    examples: Annotated[int | None, typer.Option(help="Stop after this many examples, if sooner.")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the examples.")] = 0,
    ranks: Annotated[int | None, typer.Option(help="Simulated ranks.", show_default="1 to 3")] = None,
    target: Annotated[
        str | None, typer.Option(metavar="MODULE:FACTORY", help="A phases.fuzz.Target, in place of the toy.")
    ] = None,
    table: TableOption = None,
    save: Annotated[
        Path, typer.Option(help="Where a failing case goes. A name that is taken gets a number.")
    ] = Path("fuzz-case.json"),
    replay: Annotated[Path | None, typer.Option(help="Play a saved case, and search for nothing.")] = None,
) -> None:
    """Fuzz the production loop, and shrink and save the first failure."""
    import phases.fuzz as kit

    real_number("--seconds", seconds, 0, 1e9, above=True)
    if examples is not None:
        whole_number("--examples", examples, 1)
    if target and table:
        raise InvalidInputError("--table is for the toy; a --target names its table itself")
    if not replay:
        check_output(save)
    subject = _load_target(target) if target else kit.ToyTarget(table=load_table(table))
    logging.getLogger("specphase").setLevel(logging.ERROR)  # Injected faults would each give a warning.

    if replay:
        try:
            kit.replay(subject, kit.load_case(replay))
        except kit.FuzzFailureError as failure:
            _show(failure)
            raise typer.Exit(1) from None
        print(f"{replay} passes on {target or table or 'the toy'}")
    elif found := _search(subject, seed, examples, seconds, ranks):
        try:
            save = create_unused(save)
            kit.save_case(found.case, save)  # It is saved at once, in case shrinking is interrupted.
            print(f"{found.name} broken; shrinking {found.steps} steps, saved as {save}", flush=True)
            found = kit.shrink(subject, found)
            kit.save_case(found.case, save)
        except InvalidInputError:
            _show(found)  # With no room on the disk, this is the only copy.
            raise
        _show(found)
        options = ["--target", target] if target else ["--table", table] if table else []
        print("Replay it with:", shlex.join(["specphase", "fuzz", "--replay", str(save), *options]))
        raise typer.Exit(1)


def _load_target(spec: str) -> "Target":
    from phases.fuzz import Target

    target = load_object(spec)
    if callable(target):
        try:
            target = target()
        except TypeError as error:
            raise InvalidInputError(f"cannot call {spec} with no arguments: {error}") from None
    if not isinstance(target, Target):
        raise InvalidInputError(f"{spec} gives a {type(target).__name__}, not a phases.fuzz.Target")
    whole_number(f"the vocab_size of {spec}", getattr(target, "vocab_size", None), 2)
    return target


def _search(
    target: "Target", seed: int, examples: int | None, seconds: float, ranks: int | None
) -> "FuzzFailureError | None":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    from phases.fuzz import search

    console, began = Console(stderr=True), time.monotonic()
    columns = BarColumn(20), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("", total=1)

        def stop(tally: "Tally") -> bool:
            elapsed = time.monotonic() - began
            done = max(elapsed / seconds, tally.examples / (examples or math.inf))
            progress.update(task, completed=done, description=_summary(tally, elapsed))
            return tally.examples > 0 and elapsed >= seconds

        with naming_flags(["seed", "ranks"]):
            findings = search(target, seed=seed, examples=examples, ranks=ranks, stop=stop)
    print(_summary(findings.tally, time.monotonic() - began))
    if findings.failure is None:
        for row in findings.tally.missed:
            print(f"  not taken: {row}")
        print("Nothing found.")
    return findings.failure


def _summary(tally: "Tally", seconds: float) -> str:
    rows, rate = len(tally.rows), tally.transitions / max(seconds, 1e-9)
    work = f"{tally.examples:,} examples, {tally.transitions:,} steps ({rate:,.0f} a second)"
    return f"{work}, {rows - len(tally.missed)} of {rows} rows taken"


def _show(failure: "FuzzFailureError") -> None:
    from phases.fuzz.files import to_text

    if failure.__cause__:
        print("".join(traceback.format_exception(failure.__cause__)))
    print(to_text(failure.case), end="")
    for number, line in enumerate(failure.trail, 1):
        print(f"{number:4} {line}")
    print(failure)
