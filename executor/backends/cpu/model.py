"""A native program behind the `Model` interface."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from executor.backends.base import Contents, Model, Outputs
from executor.backends.batch import Batch
from executor.backends.kernel_table import Choice
from executor.models.description import Description
from executor.ranks.exchange import Exchange
from executor.ranks.group import Group

if TYPE_CHECKING:
    from executor.backends.cpu._native import Plan, Program


class CpuModel(Model[tuple["Plan", Batch]]):
    def __init__(
        self, description: Description, kernels: Choice, program: Program, group: Group | None
    ) -> None:
        super().__init__(description, kernels)
        self._program = program
        self._exchange = (
            Exchange(group, description, functools.partial(_run_held, program)) if group else None
        )

    @property
    def weight_bytes(self) -> int:
        """What its matrices take in memory."""
        return self._program.weight_bytes()

    def allocate(self, pages: int, page_size: int, max_context: int) -> None:
        self._program.allocate(pages, page_size, max_context)

    def move(self, source: Tensor, destination: Tensor) -> None:
        self._program.move(source.numpy(), destination.numpy())

    def serve(self, batch: Batch) -> None:
        assert self._exchange is not None
        self._exchange.serve(batch.load.rows)

    def _plan(self, batch: Batch) -> tuple[Plan, Batch]:
        return self._program.plan(batch.rows, batch.kv_lens, batch.pages, batch.tree_starts), batch

    def _run(self, metadata: tuple[Plan, Batch], contents: Contents) -> Outputs:
        (plan, batch), (tokens, mask, logit_rows, states) = metadata, contents
        rows = np.arange(tokens.shape[0], dtype=np.int64) if logit_rows is None else logit_rows.numpy()
        logits = np.empty((len(rows), self.description.vocab_size), np.float32)
        feature_size = self.description.feature_size
        features = np.empty((len(tokens), feature_size), np.float32) if feature_size else None
        cells, given = (None if tensor is None else tensor.numpy() for tensor in (mask, states))
        exchange = functools.partial(self._dispatch, batch) if self._exchange else None
        self._program.run(
            plan, tokens.numpy(), cells, rows, logits, features, given, batch.level == 0, exchange
        )
        return Outputs(torch.from_numpy(logits), None if features is None else torch.from_numpy(features))

    def _dispatch(
        self, batch: Batch, number: int, x: NDArray[np.float32], experts: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        """The native forward calls this for each mixture that is sharded."""
        assert self._exchange is not None
        return self._exchange.run(
            batch.load.rows, number, torch.from_numpy(x), torch.from_numpy(experts)
        ).numpy()


def _run_held(program: Program, number: int, x: Tensor, experts: Tensor) -> Tensor:
    outputs = torch.empty_like(x)
    program.run_experts(number, x.numpy(), experts.numpy(), outputs.numpy())
    return outputs
