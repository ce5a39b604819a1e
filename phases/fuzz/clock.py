"""Each rank has a seeded clock, which the audits can look at without moving it."""

import random

from phases.fuzz.cases import Setup
from phases.plans import DraftExtendPlan, DraftPlan, Plan

# Steps seem to take anything from no time to a stall, so the planner keeps changing its mind.
_ERRATIC = (0.0, 0.01, 0.1, 1.0, 1.0, 30.0)
_STEADY = (0.001, 0.002)
_DRAFTER_SHARE = 0.05


class Clock:
    def __init__(self, setup: Setup, rank: int) -> None:
        self._generator, self._row_seconds = random.Random(f"{setup.timings} {rank}"), setup.row_seconds
        self._ticks = _ERRATIC if setup.row_seconds is None else _STEADY
        self.now = 0.0

    def __call__(self) -> float:
        self.now += self._generator.choice(self._ticks)
        return self.now

    def spend(self, plan: Plan) -> None:
        """On a steady clock, steps cost what they would on a machine where speculation pays."""
        if self._row_seconds is not None:
            share = _DRAFTER_SHARE if isinstance(plan, DraftPlan | DraftExtendPlan) else 1.0
            self.now += share * (1 + self._row_seconds * plan.rows)
