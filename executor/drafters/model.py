"""A separate, smaller model drafts with the target's tokenizer."""

import torch
from torch import Tensor

from executor.backends.batch import Batch
from executor.drafters.frontier import Frontier
from executor.drafters.neural import NeuralDrafter
from phases.contract.reports import Forward


class ModelDrafter(NeuralDrafter):
    name = "model"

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
