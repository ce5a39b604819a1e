"""A probe stands between a loop and any executor, to inject faults and to see what the executor holds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from phases.outcomes import Outcome, Pick, TargetOutcome
from phases.plans import Plan
from phases.protocol import Executor
from phases.toy import InjectedFaultError


class Probe:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self.fault: str | None = None  # The next fault strikes here.
        self.unreleased: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        """A table may bring phases, and so methods, of its own."""
        found = getattr(self._executor, name)
        return functools.partial(self._call, found) if callable(found) else found

    def release(self, request: int) -> None:
        self.unreleased.discard(request)
        self._executor.release(request)

    def _call(self, method: Callable[..., Outcome], *arguments: Any, **keywords: Any) -> Any:
        if not (arguments and isinstance(plan := arguments[0], Plan)):
            return method(*arguments, **keywords)
        self.unreleased.update(entry.request for entry in plan.entries)
        if self._strikes("launch"):
            raise InjectedFaultError("at launch")
        outcome = method(*arguments, **keywords)
        if isinstance(outcome, TargetOutcome):
            return attrs.evolve(outcome, wait=functools.partial(self._wait, outcome, self._strikes("wait")))
        return outcome

    def _wait(self, outcome: TargetOutcome, fails: bool) -> Sequence[Pick]:
        picks = outcome.wait()
        if fails:
            raise InjectedFaultError("at wait")
        return picks

    def _strikes(self, at: str) -> bool:
        strikes = self.fault == at
        if strikes:
            self.fault = None
        return strikes
