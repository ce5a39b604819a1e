"""`specphase fuzz` searches for a failing case, or replays one."""

import logging
import math
import shlex
import time
import traceback
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import attrs
import typer

from phases.cli.flags import naming_flags
from phases.cli.table_option import TableOption, load_object, load_table
from phases.errors import InvalidInputError
from phases.host.files import check_output, create_unused
from phases.host.validation import real_number, whole_number

if TYPE_CHECKING:
    from phases.fuzz import Case, FuzzFailureError, Tally, Target
    from phases.fuzz.cases import Subject

DEFAULT_SECONDS = 10.0


def fuzz(
    seconds: Annotated[
        float | None, typer.Option(help="Stop after this long.", show_default="10, without --examples")
    ] = None,
    examples: Annotated[int | None, typer.Option(help="Run this many examples.")] = None,
    seed: Annotated[int | None, typer.Option(help="Chooses the examples.", show_default="0")] = None,
    ranks: Annotated[int | None, typer.Option(help="Simulated ranks.", show_default="1 to 3")] = None,
    target: Annotated[
        str | None, typer.Option(metavar="MODULE:FACTORY", help="A phases.fuzz.Target, in place of the toy.")
    ] = None,
    table: TableOption = None,
    save: Annotated[
        Path, typer.Option(help="Where a failing case goes. A name that is taken gets a number.")
    ] = Path("fuzz-case.json"),
    replay: Annotated[Path | None, typer.Option(help="Play a saved case, and search for nothing.")] = None,
    elsewhere: Annotated[
        bool,
        typer.Option("--elsewhere", help="Replay on another target or table than the case was found with."),
    ] = False,
    without: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION", help="Give no request this option, such as temperature or logprobs."),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(metavar="POLICY", help="Leave this policy unchecked, such as no-stall."),
    ] = None,
) -> None:
    """Fuzz the production loop, and shrink and save the first failure."""
    import phases.fuzz as kit
    from phases.fuzz.cases import Subject

    if seconds is not None:
        real_number("--seconds", seconds, 0, 1e9, above=True)
    if examples is not None:
        whole_number("--examples", examples, 1)
    if target and table:
        raise InvalidInputError("--table is for the toy; a --target names its table itself")
    searching = {"seconds": seconds, "examples": examples, "seed": seed, "ranks": ranks, "without": without}
    if replay and (unused := [name for name, value in searching.items() if value is not None]):
        raise InvalidInputError(f"--{unused[0]} is for a search, and --replay plays one case as it is")
    if elsewhere and not replay:
        raise InvalidInputError("--elsewhere is for --replay")
    subject = Subject(target and target.strip(), table and table.strip())
    case = _load_case(replay, subject, elsewhere) if replay else None
    if case is None:
        check_output(save)
    fuzzed = kit.ToyTarget(table=load_table(table)) if target is None else _load_target(target)
    skipped = [*(skip or ()), *(case.setup.skip if case else ())]
    unchecked = fuzzed.skipped(skipped)
    logging.getLogger("specphase").setLevel(logging.ERROR)  # Injected faults would each give a warning.

    if case:
        try:
            kit.replay(fuzzed, attrs.evolve(case, setup=attrs.evolve(case.setup, skip=skipped)))
        except kit.FuzzFailureError as failure:
            _show(failure, case.found_with)
            raise typer.Exit(1) from None
        print(f"{replay} passes on {target or table or 'the toy'}")
        if case.found_with is None:
            print("The case does not say which target or table it was found with.")
    else:
        if seconds is None:
            seconds = DEFAULT_SECONDS if examples is None else math.inf
        if found := _search(fuzzed, seed or 0, examples, seconds, ranks, without or (), skipped):
            _shrink_and_save(fuzzed, found, subject, save)
            raise typer.Exit(1)
        if left_out := sorted({*fuzzed.without, *(without or ())}):
            print("Options left out:", ", ".join(left_out))
    if unchecked:
        print("Not checked:", ", ".join(sorted(unchecked)))


def _options(subject: "Subject") -> list[str]:
    return [word for name, spec in attrs.asdict(subject).items() if spec for word in (f"--{name}", spec)]


def _load_case(path: Path, subject: "Subject", elsewhere: bool) -> "Case":
    """A case that passes on something else says nothing about the failure that it was saved for."""
    from phases.fuzz import load_case

    case = load_case(path)
    if elsewhere or case.found_with is None or case.found_with == subject:
        return case
    options = shlex.join(_options(case.found_with))
    found, advice = (
        (f"with {options!r:.200}", "give that") if options else ("on the toy", "name nothing else")
    )
    raise InvalidInputError(f"{path} was found {found}: {advice}, or add --elsewhere")


def _shrink_and_save(target: "Target", found: "FuzzFailureError", subject: "Subject", save: Path) -> None:
    from phases.fuzz import save_case, shrink

    try:
        save = create_unused(save)
        # It is saved at once, in case shrinking is interrupted.
        save_case(attrs.evolve(found.case, found_with=subject), save)
        print(f"{found.name} broken; shrinking {found.steps} steps, saved as {save}", flush=True)
        found = shrink(target, found)
        save_case(attrs.evolve(found.case, found_with=subject), save)
    except InvalidInputError:
        _show(found, subject)  # With no room on the disk, this is the only copy.
        raise
    _show(found, subject)
    print("Replay it with:", shlex.join(["specphase", "fuzz", "--replay", str(save), *_options(subject)]))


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
    target: "Target",
    seed: int,
    examples: int | None,
    seconds: float,
    ranks: int | None,
    without: Collection[str],
    skip: Collection[str],
) -> "FuzzFailureError | None":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    from phases.fuzz import search
    from phases.toy.situations import describe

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
            findings = search(
                target, seed=seed, examples=examples, ranks=ranks, without=without, skip=skip, stop=stop
            )
    print(_summary(findings.tally, time.monotonic() - began))
    if findings.failure is None:
        for row in findings.tally.missed:
            print(f"  not taken: {row}")
        if findings.tally.met:
            print(describe(findings.tally.met))
        short = examples is not None and findings.tally.examples < examples
        print(
            f"Nothing found, but --seconds ended the search before {examples:,} examples."
            if short
            else "Nothing found."
        )
    return findings.failure


def _summary(tally: "Tally", seconds: float) -> str:
    rows, rate = len(tally.rows), tally.transitions / max(seconds, 1e-9)
    work = f"{tally.examples:,} examples, {tally.transitions:,} steps ({rate:,.0f} a second)"
    return f"{work}, {rows - len(tally.missed)} of {rows} rows taken"


def _show(failure: "FuzzFailureError", subject: "Subject | None") -> None:
    from phases.fuzz.files import to_text

    if failure.__cause__:
        print("".join(traceback.format_exception(failure.__cause__)))
    print(to_text(attrs.evolve(failure.case, found_with=subject)), end="")
    for number, line in enumerate(failure.trail, 1):
        print(f"{number:4} {line}")
    print(failure)
