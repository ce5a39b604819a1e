"""Where a target is sharded, each of its forwards needs every rank."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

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
                f"{plan.phase} failed while other ranks needed its weights: {describe(error)}"
            ) from error

    def _forward(self, batch: Batch, contents: Contents) -> tuple[Outputs, Forward]:
        if self._target.description.is_divided and contents.mask is not None:
            contents = contents._replace(
                tokens=self._of_rank_0(contents.tokens), mask=self._of_rank_0(contents.mask)
            )
        result = super()._forward(attrs.evolve(batch, padding=self._owed), contents)
        self._owed = None
        return result

    def _of_rank_0(self, drafts: Tensor) -> Tensor:
        """No vote sees the drafted tokens. Were a rank's to differ, they would spoil rank 0's logits too."""
        assert self._backend.group is not None
        drafts = drafts.clone(memory_format=torch.contiguous_format)
        self._backend.group.broadcast(drafts.view(torch.uint8))
        return drafts
