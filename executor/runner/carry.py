"""A target forward leaves its results on the device, where the next step can use them with no host read."""

import itertools
from collections.abc import Sequence

import attrs
from torch import Tensor

from executor.backends.base import Backend
from executor.runner.trees import first_cells
from phases.plans import DecodePlan, DraftExtendPlan, Entry, Plan


@attrs.frozen(eq=False)
class Carry:
    backend: Backend
    entries: Sequence[Entry]
    features: Tensor | None  # [rows, feature_size] has each entry's rows in order of position.
    tokens: Tensor | None = None  # [picks, 1 + depth] has valid ids of no meaning past an accepted path.
    lengths: Tensor | None = None  # [picks] counts the accepted nodes, after a verify.

    def tokens_for(self, plan: Plan) -> Tensor:
        """Return the [rows] tokens of a plan that was made while this round was in flight."""
        assert self.tokens is not None
        cells = first_cells(self._indices(plan), [entry.rows for entry in plan.entries], self.tokens.shape[1])
        return self.tokens.take(self.backend.upload(cells))

    def last_rows_for(self, plan: Plan) -> Tensor:
        """Return the [batch] rows of that plan at which the accepted paths end."""
        assert self.lengths is not None
        indices, first_rows = self.backend.upload([self._indices(plan), first_rows_of(plan.entries)])
        return self.lengths[indices].add(first_rows)

    def features_for(self, plan: Plan) -> Tensor:
        """Return, for each of the plan's rows, the feature of the position before it."""
        assert self.features is not None
        first_rows, rows = first_rows_of(self.entries), list[int]()
        for entry, index in zip(plan.entries, self._indices(plan), strict=True):
            first = first_rows[index] + entry.start - 1 - self.entries[index].start
            rows += range(first, first + entry.rows)
        return self.features.index_select(0, self.backend.upload(rows))

    def _indices(self, plan: Plan) -> list[int]:
        index_of = {entry.request: index for index, entry in enumerate(self.entries)}
        return [index_of[entry.request] for entry in plan.entries]


def carry_of(plan: DecodePlan | DraftExtendPlan) -> Carry:
    assert isinstance(plan.carry, Carry)
    return plan.carry


def first_rows_of(entries: Sequence[Entry]) -> list[int]:
    return [0, *itertools.accumulate(entry.rows for entry in entries)][:-1]


def last_rows_of(entries: Sequence[Entry]) -> list[int]:
    return [end - 1 for end in itertools.accumulate(entry.rows for entry in entries)]
