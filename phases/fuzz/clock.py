"""Each rank has a seeded clock, which the audits can look at without moving it."""

import random
from collections.abc import Sequence

# Steps seem to take anything from no time to a stall, so the planner keeps changing its mind.
ERRATIC = (0.0, 0.01, 0.1, 1.0, 1.0, 30.0)


class Clock:
    def __init__(self, seed: str, ticks: Sequence[float]) -> None:
        self._generator, self._ticks = random.Random(seed), ticks
        self.now = 0.0

    def __call__(self) -> float:
        self.now += self._generator.choice(self._ticks)
        return self.now
