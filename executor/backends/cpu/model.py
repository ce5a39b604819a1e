"""A native program behind the `Model` interface."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from executor.backends.base import Model
from executor.backends.batch import Batch
from executor.models.description import Description

if TYPE_CHECKING:
    from executor.backends.cpu._native import Plan, Program


class CpuModel(Model["Plan"]):
    kernel = "cpu"

    def __init__(self, description: Description, program: Program) -> None:
        super().__init__(description)
        self._program = program

    def allocate(self, pages: int, page_size: int, max_context: int) -> None:
        self._program.allocate(pages, page_size, max_context)

    def move(self, source: Tensor, destination: Tensor) -> None:
        self._program.move(source.numpy(), destination.numpy())

    def _plan(self, batch: Batch) -> Plan:
        return self._program.plan(batch.rows, batch.kv_lens, batch.pages, batch.tree_starts)

    def _run(self, metadata: Plan, tokens: Tensor, mask: Tensor | None, wanted: Tensor | None) -> Tensor:
        rows = np.arange(tokens.shape[0], dtype=np.int64) if wanted is None else wanted.numpy()
        logits = np.empty((len(rows), self.description.vocab_size), np.float32)
        self._program.run(metadata, tokens.numpy(), None if mask is None else mask.numpy(), rows, logits)
        return torch.from_numpy(logits)
