"""An injector stands between a loop and any executor, to inject faults and see what the executor holds."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from phases.outcomes import Outcome, Pick, TargetOutcome
from phases.plans import Plan
from phases.protocol import Executor
from phases.toy import InjectedFaultError

PICK_ERROR = "an injected fault in one pick"


class InjectedInterrupt(BaseException):
    """It stands for Ctrl-C, which no `except Exception` stops."""


class FaultInjector:
    def __init__(self, executor: Executor, on_launch: Callable[[Plan], None]) -> None:
        self._executor, self._on_launch = executor, on_launch
        self.fault: str | None = None  # The next fault strikes here.
        self.unreleased: set[int] = set()
        self.released: list[int] = []

    def __getattr__(self, name: str) -> Any:
        """A table may bring phases, and so methods, of its own."""
        found = getattr(self._executor, name)
        return functools.partial(self._call, found) if callable(found) else found

    def release(self, request: int) -> None:
        self.unreleased.discard(request)
        self.released.append(request)
        self._executor.release(request)

    def _call(self, method: Callable[..., Outcome], *arguments: Any, **keywords: Any) -> Any:
        if not (arguments and isinstance(plan := arguments[0], Plan)):
            return method(*arguments, **keywords)
        self.unreleased.update(entry.request for entry in plan.entries)
        self._on_launch(plan)
        if self._strikes("launch"):
            raise InjectedFaultError("at launch")
        if self._strikes("interrupt"):
            raise InjectedInterrupt
        outcome = method(*arguments, **keywords)
        if isinstance(outcome, TargetOutcome):
            fault = next(filter(self._strikes, ("wait", "pick")), None)
            return attrs.evolve(outcome, wait=functools.partial(self._wait, outcome, fault))
        return outcome

    def _wait(self, outcome: TargetOutcome, fault: str | None) -> Sequence[Pick]:
        picks = outcome.wait()
        if fault == "wait":
            raise InjectedFaultError("at wait")
        return [attrs.evolve(picks[0], error=PICK_ERROR), *picks[1:]] if fault and picks else picks

    def _strikes(self, at: str) -> bool:
        strikes = self.fault == at
        if strikes:
            self.fault = None
        return strikes
