"""A separate, smaller model drafts with the target's tokenizer."""

from typing import Any

import torch
from torch import Tensor

from executor.backends.base import Model
from executor.backends.batch import Batch
from executor.drafters.frontier import Frontier
from executor.drafters.neural import NeuralDrafter
from executor.sampling.sampler import Sampler
from phases.contract.reports import Forward


class ModelDrafter(NeuralDrafter):
    name = "model"

    def __init__(self, model: Model[Any], sampler: Sampler) -> None:
        super().__init__(sampler, model.description.max_context)
        self._model = model

    def forward(
        self,
        batch: Batch,
        tokens: Tensor,
        states: Tensor | None,
        mask: Tensor | None,
        logit_rows: Tensor | None,
    ) -> tuple[Frontier, Forward]:
        """The two vocabularies may be padded to different sizes."""
        vocab_size = self._model.description.vocab_size
        missing = self._sampler.vocab_size - vocab_size
        self._model.plan(batch)
        logits, forward = self._model.run(
            batch, tokens.clamp(max=vocab_size - 1) if missing > 0 else tokens, mask, logit_rows
        )
        if missing:
            logits = torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
        return Frontier(logits), forward
