"""An EAGLE-3 or MTP head continues from the target's features, and then from its own states."""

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


class HeadDrafter(NeuralDrafter):
    def __init__(
        self,
        name: str,
        model: Model[Any],
        sampler: Sampler,
        windows: Sequence[int] = (),
        token_ids: Tensor | None = None,
    ) -> None:
        """`token_ids` has the target's id for each of the head's logits, if the two vocabularies differ."""
        super().__init__(model, sampler, windows)
        self.name = name
        is_whole = token_ids is None or token_ids.equal(torch.arange(sampler.vocab_size))
        self._token_ids = None if token_ids is None or is_whole else token_ids.to(sampler.backend.device)

    def forward(
        self,
        batch: Batch,
        tokens: Tensor,
        states: Tensor | None,
        mask: Tensor | None,
        logit_rows: Tensor | None,
    ) -> tuple[Frontier, Forward]:
        self._model.plan(batch)
        (logits, states), forward = self._model.run_with_features(
            batch, Contents(tokens, mask, logit_rows, states)
        )
        assert states is not None
        if self._token_ids is not None:
            everything = logits.new_full((len(logits), self._sampler.vocab_size), -torch.inf)
            logits = everything.index_copy_(1, self._token_ids, logits)
        return Frontier(logits, states if logit_rows is None else states.index_select(0, logit_rows)), forward
