"""Where a target's experts are sharded, each of its forwards needs every rank."""

from collections.abc import Callable

import attrs

from executor.backends.base import Backend, Contents, Outputs
from executor.backends.batch import Batch
from executor.runner.inputs import Inputs
from executor.runner.runner import P, Runner, T
from phases import Forward, Load, Phase, RankError, RuleViolationError
from phases.stages import describe


class ShardedRunner(Runner):
    # Ranks must replay the same graph, whatever each has drafted, and the masked one serves any draft.
    always_masks = True
    _owed: Load | None = None  # The other ranks are waiting for a forward of this size.

    def _run_target(self, plan: P, prepare: Callable[[P, Backend], Inputs], outcome_type: type[T]) -> T:
        assert plan.padding is not None
        self._owed = plan.padding
        try:
            if plan.padding.rows and not plan.entries:
                empty = Batch.of(plan, tree=plan.mode == Phase.VERIFY)
                self._target.serve(attrs.evolve(empty, padding=plan.padding))
            return super()._run_target(plan, prepare, outcome_type)
        except (RankError, RuleViolationError):
            raise
        except Exception as error:
            if self._owed is None:  # Sampling is this rank's own affair.
                raise
            raise RankError(
                f"{plan.phase} failed while other ranks needed its experts: {describe(error)}"
            ) from error

    def _forward(self, batch: Batch, contents: Contents) -> tuple[Outputs, Forward]:
        result = super()._forward(attrs.evolve(batch, padding=self._owed), contents)
        self._owed = None
        return result
