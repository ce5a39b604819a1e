"""The tools and the unit tests each judge the mutants on their own."""

import functools
from collections.abc import Callable, Sequence

import attrs
import pytest
from _pytest.runner import runtestprotocol

from benchmarks.mutation.mutants import PACKAGE, Mutant
from benchmarks.mutation.trials import Check, judge
from phases.check import Bounds, check_table
from phases.check.bounds import DRAFTERS
from phases.fuzz import Case, FuzzFailureError, ToyTarget, replay, search

Record = Callable[[Mutant, str | None], None]
TESTS = PACKAGE.parent / "tests" / "phases"
# The default bounds would take a minute for each mutant that survives.
BOUNDS = Bounds(ranks=1, prompt_tokens=2, max_tokens=3, pages=3, overlap=(True,), mixed=False)


def by_tools(mutants: Sequence[Mutant], record: Record, examples: int) -> None:
    """Drawing a case costs more than playing it, so one search draws the cases for all mutants."""
    cases: list[Case] = []
    if failure := search(ToyTarget(), examples=examples, passed=cases.append).failure:
        raise failure
    checks: dict[str, Check] = {f"fuzz {n}": functools.partial(_play, case) for n, case in enumerate(cases)}
    for drafter in DRAFTERS:
        bounds = attrs.evolve(BOUNDS, drafters=(drafter,))
        checks[f"check {drafter}"] = functools.partial(_explore, bounds)
    for mutant, found in judge(checks, mutants):
        record(mutant, found)


def _play(case: Case) -> str | None:
    try:
        replay(ToyTarget(), case)
    except FuzzFailureError as failure:
        return failure.name
    return None


def _explore(bounds: Bounds) -> str | None:
    return next((broken.name for broken in check_table(bounds=bounds, every_row=False).broken), None)


def by_unit_tests(mutants: Sequence[Mutant], record: Record) -> None:
    """The unit tests are those of `tests/phases` that run no code of the fuzzer or of a checker."""
    barred = (str(PACKAGE / "fuzz"), str(PACKAGE / "check"))

    class Plugin:
        def pytest_runtestloop(self, session: pytest.Session) -> bool:
            if session.testsfailed:
                raise session.Interrupted("the tests could not be collected")
            checks = {item.nodeid: functools.partial(_run, item) for item in session.items}
            for mutant, found in judge(checks, mutants, barred):
                record(mutant, found)
            return True

    # The tools' own tests would only be left out later, and some of them start a browser.
    ignored = (f"--ignore={TESTS / name}" for name in ("fuzz", "check", "cli", "diagram"))
    if status := pytest.main([str(TESTS), *ignored, "-qs", "--tb=no", "-p", "no:cacheprovider"], [Plugin()]):
        raise SystemExit(status)


def _run(item: pytest.Item) -> str | None:
    return "fails" if any(report.failed for report in runtestprotocol(item, log=False)) else None
