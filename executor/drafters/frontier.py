"""A frontier is the nodes of one depth that get children. They are the rows of one drafter forward."""

from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.batch import Batch
from executor.sampling.sampler import LEAST_LOG_CHANCE
from phases.contract.reports import Forward
from phases.plans import DraftPlan


@attrs.frozen(eq=False)
class Frontier:
    logits: Tensor  # [rows, vocab]
    states: Tensor | None = None  # [rows, width] is what a head hands on to a node's children.
    confidence: Tensor | None = None  # [rows] is a drafter's own estimate that its best child is accepted.

    def weigh(self, log_chances: Tensor) -> Tensor:
        """Give the best of each row's [rows, children] its confidence. The others share out the rest."""
        if self.confidence is None:
            return log_chances
        chances, confidence = log_chances.exp(), self.confidence[:, None]
        others = chances[:, 1:]
        rest = (1 - chances[:, :1]).maximum(others.sum(1, keepdim=True))
        weighed = torch.cat([confidence, (1 - confidence) * others / rest], 1)
        return weighed.log().nan_to_num_(LEAST_LOG_CHANCE).clamp_(min=LEAST_LOG_CHANCE)

    def states_of(self, rows: Tensor) -> Tensor | None:
        return None if self.states is None else self.states[rows]


# `NeuralDrafter.forward` takes a batch, its tokens, their parents' states, the mask and the logit rows.
Expand = Callable[[Batch, Tensor, Tensor | None, Tensor | None, Tensor | None], tuple[Frontier, Forward]]


def level_batch(
    plan: DraftPlan,
    depth: int,
    members: Sequence[int],
    rows: Sequence[int],
    used: Sequence[int],
    *,
    tree: bool,
) -> Batch:
    """Entry `members[i]` brings `rows[i]` rows, after which it has `used[i]` scratch slots."""
    entries = [plan.entries[index] for index in members]
    starts = tuple(entry.start - plan.shift for entry in entries)
    return attrs.evolve(
        Batch.over(plan.mode, entries, frozen=[True] * len(entries), tree=False),
        rows=tuple(rows),
        kv_lens=tuple(start + slots for start, slots in zip(starts, used, strict=True)),
        tree_starts=starts if tree else None,
        level=depth,
    )
