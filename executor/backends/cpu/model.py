"""A native program behind the `Model` interface."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from executor.backends.base import Contents, Model, Outputs
from executor.backends.batch import Batch
from executor.models.description import Description

if TYPE_CHECKING:
    from executor.backends.cpu._native import Plan, Program


class CpuModel(Model[tuple["Plan", int]]):
    kernel = "cpu"

    def __init__(self, description: Description, program: Program) -> None:
        super().__init__(description)
        self._program = program

    def allocate(self, pages: int, page_size: int, max_context: int) -> None:
        self._program.allocate(pages, page_size, max_context)

    def move(self, source: Tensor, destination: Tensor) -> None:
        self._program.move(source.numpy(), destination.numpy())

    def _plan(self, batch: Batch) -> tuple[Plan, int]:
        return self._program.plan(batch.rows, batch.kv_lens, batch.pages, batch.tree_starts), batch.level

    def _run(self, metadata: tuple[Plan, int], contents: Contents) -> Outputs:
        (plan, level), (tokens, mask, wanted, states) = metadata, contents
        rows = np.arange(tokens.shape[0], dtype=np.int64) if wanted is None else wanted.numpy()
        logits = np.empty((len(rows), self.description.vocab_size), np.float32)
        feature_size = self.description.feature_size
        features = np.empty((len(tokens), feature_size), np.float32) if feature_size else None
        cells, given = (None if tensor is None else tensor.numpy() for tensor in (mask, states))
        self._program.run(plan, tokens.numpy(), cells, rows, logits, features, given, level == 0)
        return Outputs(torch.from_numpy(logits), None if features is None else torch.from_numpy(features))
