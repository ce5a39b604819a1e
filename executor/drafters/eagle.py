"""An EAGLE-3 head drafts by continuing from the target's features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from executor.backends.base import Contents, Model
from executor.backends.batch import Batch
from executor.drafters.frontier import Frontier
from executor.drafters.neural import NeuralDrafter
from executor.sampling.sampler import Sampler
from phases.contract.reports import Forward


class EagleDrafter(NeuralDrafter):
    name = "eagle3"

    def __init__(
        self, model: Model[Any], token_ids: Tensor, sampler: Sampler, windows: Sequence[int] = ()
    ) -> None:
        """`token_ids` has the target's id for each of the head's logits."""
        super().__init__(model, sampler, windows)
        self._token_ids = token_ids.to(sampler.backend.device)

    def forward(
        self,
        batch: Batch,
        tokens: Tensor,
        states: Tensor | None,
        mask: Tensor | None,
        logit_rows: Tensor | None,
    ) -> tuple[Frontier, Forward]:
        self._model.plan(batch)
        (own, states), forward = self._model.run_with_features(
            batch, Contents(tokens, mask, logit_rows, states)
        )
        assert states is not None
        logits = own.new_full((len(own), self._sampler.vocab_size), -torch.inf)
        logits.index_copy_(1, self._token_ids, own)
        return Frontier(logits, states if logit_rows is None else states.index_select(0, logit_rows)), forward
