"""The executor of a target whose experts are sharded: each of its forwards needs every rank."""

from collections.abc import Callable
from typing import TypeVar

import attrs
from torch import Tensor

from executor.backends.base import Outputs
from executor.backends.batch import Batch
from executor.runner.runner import Runner
from phases import (
    DecodeOutcome,
    DecodePlan,
    ExtendOutcome,
    ExtendPlan,
    Forward,
    Load,
    RankError,
    RuleViolationError,
    VerifyOutcome,
    VerifyPlan,
)
from phases.plans import Plan

P = TypeVar("P", bound=Plan)
T = TypeVar("T")


class ShardedRunner(Runner):
    # Ranks must replay the same graph, whatever each has drafted, and the masked one serves any draft.
    always_masks = True
    _owed: Load | None = None  # The forward that the other ranks are waiting for.

    def extend(self, plan: ExtendPlan) -> ExtendOutcome:
        return self._with_the_others(super().extend, plan)

    def decode(self, plan: DecodePlan) -> DecodeOutcome:
        return self._with_the_others(super().decode, plan)

    def verify(self, plan: VerifyPlan) -> VerifyOutcome:
        return self._with_the_others(super().verify, plan)

    def _with_the_others(self, run: Callable[[P], T], plan: P) -> T:
        assert plan.padding is not None
        self._owed = plan.padding
        try:
            if plan.padding.rows and not plan.entries:
                empty = Batch.of(plan, tree=isinstance(plan, VerifyPlan))
                self._target.serve(attrs.evolve(empty, padding=plan.padding))
            return run(plan)
        except (RankError, RuleViolationError):
            raise
        except Exception as error:
            if self._owed is None:  # Sampling is this rank's own affair.
                raise
            reason = f"{type(error).__name__}: {error}"
            raise RankError(f"{plan.phase} failed while other ranks needed its experts: {reason}") from error

    def _forward(
        self, batch: Batch, tokens: Tensor, mask: Tensor | None = None, logit_rows: Tensor | None = None
    ) -> tuple[Outputs, Forward]:
        result = super()._forward(attrs.evolve(batch, padding=self._owed), tokens, mask, logit_rows)
        self._owed = None
        return result
