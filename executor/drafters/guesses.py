"""A draft that costs nothing is judged by the text that follows, whether or not it was verified.

Text that copies something goes on copying it, so a drafter's chance depends on its streak: the number of
tokens in a row that it has just got right.
"""

import functools
import itertools
from collections.abc import Sequence

import attrs

from phases.estimates.acceptance import ENGINE_FADE, Acceptance
from phases.host.shapes import accepted_path
from phases.planner import Prices

# These are the chances after streaks of 0, 1, 2 to 3, 4 to 7, 8 to 15 and more, until a record replaces them.
FIRST_GUESSES = (0.6, 0.75, 0.8, 0.85, 0.9, 0.95)
PRIOR_TRIALS = 8.0  # With less, one miss would cut the next long copy short.


class Record:
    """A record says how often a drafter's next token has been right, after a streak of each length.

    A request's record starts from the drafter's `overall` one, and adds to it.
    """

    def __init__(self, overall: "Record | None" = None) -> None:
        self._overall = overall
        self._by_streak = [Acceptance()] * len(FIRST_GUESSES)

    def chance(self, streak: int) -> float:
        prior = self._overall.chance(streak) if self._overall else FIRST_GUESSES[_group(streak)]
        return self._by_streak[_group(streak)].chance(prior, PRIOR_TRIALS)

    def note(self, streak: int, *, right: bool) -> None:
        self._by_streak[_group(streak)] = self._by_streak[_group(streak)].after(int(right), 1, ENGINE_FADE)
        if self._overall:
            self._overall.note(streak, right=right)


@attrs.frozen
class Guess:
    """A guess is one drafter's whole draft for the text from `start` on."""

    source: str
    start: int
    tokens: Sequence[int]
    parents: Sequence[int]
    streak: int
    record: Record

    @functools.cached_property
    def depths(self) -> list[int]:
        """List the root's depth, and then each node's."""
        depths = [0]
        for parent in self.parents:
            depths.append(1 + depths[1 + parent])
        return depths

    @functools.cached_property
    def chances(self) -> list[float]:
        """List each node's chance of being accepted. A node has half of what its elder siblings leave."""
        chances, left = [1.0], dict[int, float]()
        for parent in self.parents:
            chance = self.record.chance(self.streak + self.depths[1 + parent])
            share = left[parent] / 2 if parent in left else chance
            left[parent] = left.get(parent, 1.0) - share
            chances.append(chances[1 + parent] * share)
        return chances[1:]

    @property
    def worth(self) -> float:
        return sum(self.chances)

    def nodes_worth_verifying(self, prices: Prices | None) -> int:
        """Count the first nodes that give the round its highest rate. It may be none.

        The planner's own rate is no measure here: after a long copy, it would refuse the start of the next.
        """
        if prices is None:
            return len(self.tokens)
        gains = zip(itertools.accumulate(self.chances), prices.nodes, strict=False)
        rates = [(prices.batch + gain) / (prices.plain + price) for gain, price in ((0, 0), *gains)]
        return rates.index(max(rates))

    def judge(self, text: Sequence[int]) -> int:
        """Add what the text shows to the record, and return the streak at its end."""
        actual = text[self.start : self.start + max(self.depths)]
        picks = [actual[depth] if depth < len(actual) else -1 for depth in self.depths]
        right = len(accepted_path(self.parents, self.tokens, picks))
        for depth in range(min(right + 1, len(actual))):
            self.record.note(self.streak + depth, right=depth < right)
        return self.streak + right if 0 < right == len(actual) else 0


def _group(streak: int) -> int:
    return min(streak.bit_length(), len(FIRST_GUESSES) - 1)
