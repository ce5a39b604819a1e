"""Puts a native program behind the `Model` interface."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from executor.backends.base import Contents, Model, Outputs, Pools
from executor.backends.batch import Batch
from executor.backends.kernel_table import Choice
from executor.backends.reporting import LayerAttention, merge_layers
from executor.models.description import Description
from executor.models.operations import attention_settings
from executor.models.weights import Weight, WeightSource
from executor.ranks.exchange import Exchange
from executor.ranks.group import Group
from phases.contract.kernels import GATE_UP
from phases.contract.reports import AttentionSettings, Forward

if TYPE_CHECKING:
    from executor.backends.cpu._native import Plan, Program, Report
    from executor.backends.cpu.weights import HeldWeights

KERNEL = "cpu"  # This is the kernel table's name for the native products, which serve every forward.
NO_WINDOW = 0  # The native side has this for None.


class RowWork(NamedTuple):
    """One row does this in the matrices, with only the experts that it is routed to."""

    bytes: int
    multiply_adds: dict[str, int]  # They are keyed by the operands: "float", "int8" or "int16".


class Loaded(NamedTuple):
    program: Program
    row_work: RowWork
    windows: tuple[int | None, ...]  # The program's KV pools have these.
    has_cheap_head: bool


class CpuModel(Model["Plan"]):
    def __init__(
        self,
        description: Description,
        kernels: Choice,
        weights: HeldWeights,
        build: Callable[[], Loaded],
        group: Group | None,
    ) -> None:
        super().__init__(description, kernels)
        self.weights, self._build, self._group = weights, build, group
        self._pools: Pools | None = None
        self._take(build())
        # Each layer's scale, window and soft cap are rounded here as the kernels hold them.
        self._layer_settings = [
            (_float32(own.scale), own.window, own.soft_cap and _float32(own.soft_cap), own.causal)
            for own in attention_settings(description.operations)
        ]
        # This gives each window's page group.
        self._groups: dict[int | None, int | None] = dict.fromkeys(self.loaded.windows)

    def _take(self, loaded: Loaded) -> None:
        self.loaded, self._program, self.row_work = loaded, loaded.program, loaded.row_work
        self.has_cheap_head = loaded.has_cheap_head
        run_held = functools.partial(_run_held, self._program)
        self._exchange = Exchange(self._group, self.description, run_held) if self._group else None

    def update(self, weights: Sequence[Weight], source: WeightSource) -> None:
        """Matrices are packed where they lie. The program has copies of the rest, so it is built anew."""
        self.weights.write(weights, source)
        self._take(self._build())
        if self._pools:
            self._allocate(self._pools)

    @property
    def weight_bytes(self) -> int:
        """Counts the bytes that its matrices take in memory."""
        return self.weights.matrix_bytes + self._program.weight_bytes()

    def _allocate(self, pools: Pools) -> None:
        pages = {window or NO_WINDOW: pools.pages_for(window) for window in self._groups}
        self._program.allocate(
            pages, pools.page_size, pools.max_context, pools.state_slots, pools.kept_columns
        )
        self._pools, self._groups = pools, {window: pools.group(window) for window in self._groups}

    def move(self, source: Tensor, destination: Tensor, group: int | None = None) -> None:
        windows = [window or NO_WINDOW for window, own in self._groups.items() if own == group]
        self._program.move(source.numpy(), destination.numpy(), windows)

    def commit(self, slots: Sequence[int], paths: Tensor, lengths: Tensor) -> None:
        self._program.commit(slots, paths.numpy(), lengths.numpy())

    def copy_states(self, source: Sequence[int], destination: Sequence[int]) -> None:
        self._program.copy_states(source, destination)

    def serve(self, batch: Batch) -> None:
        assert self._exchange is not None
        self._exchange.serve(batch.load.rows)

    def _plan(self, batch: Batch) -> Plan:
        pages = {window or NO_WINDOW: batch.tables(window) for window in self._groups}
        states = batch.state_slots, batch.frozen_at
        return self._program.plan(
            batch.rows, batch.kv_lens, pages, batch.tree_starts, *states, batch.positions
        )

    def _run(self, batch: Batch, plan: Plan, contents: Contents) -> tuple[Outputs, Forward]:
        tokens, mask, logit_rows, states = contents
        rows = np.arange(tokens.shape[0], dtype=np.int64) if logit_rows is None else logit_rows.numpy()
        logits = np.empty((len(rows), self.description.vocab_size), np.float32)
        feature_size = self.description.feature_size
        features = np.empty((len(tokens), feature_size), np.float32) if feature_size else None
        cells, given = (None if tensor is None else tensor.numpy() for tensor in (mask, states))
        exchange = functools.partial(self._dispatch, batch) if self._exchange else None
        report = self._program.run(
            plan,
            tokens.numpy(),
            cells,
            rows,
            logits,
            features,
            given,
            batch.level == 0,
            exchange,
            self._gather,
        )
        outputs = Outputs(torch.from_numpy(logits), None if features is None else torch.from_numpy(features))
        return outputs, self._forward(batch, report)

    def _forward(self, batch: Batch, report: Report) -> Forward:
        """Sets what the native tasks ran with beside the batch and the description."""
        rows, kv_lens = tuple(report.rows), tuple(report.kv_lens)
        # Most layers are alike, and plain tuples are quick to tell apart.
        described_layers = () if self.description.only_appends(batch.level) else self._layer_settings
        groups = dict.fromkeys(zip(described_layers, report.layers, strict=True))
        planned, ran = merge_layers(
            (
                LayerAttention(batch.rows, batch.kv_lens, AttentionSettings(*described)),
                LayerAttention(rows, kv_lens, AttentionSettings(*used)),
            )
            for described, used in groups
        )
        return Forward(KERNEL, planned, ran, layout=GATE_UP, state_lens=tuple(report.state_lens))

    def _gather(self, x: NDArray[np.float32]) -> NDArray[np.float32]:
        assert self._group is not None
        return self._group.stacked(torch.from_numpy(x)).numpy()

    def _dispatch(
        self, batch: Batch, number: int, x: NDArray[np.float32], experts: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        """The native forward calls this for each mixture that is sharded."""
        assert self._exchange is not None
        return self._exchange.run(
            batch.load.rows, number, torch.from_numpy(x), torch.from_numpy(experts)
        ).numpy()


def _float32(value: float) -> float:
    return float(np.float32(value))


def _run_held(program: Program, number: int, x: Tensor, experts: Tensor) -> Tensor:
    outputs = torch.empty_like(x)
    program.run_experts(number, x.numpy(), experts.numpy(), outputs.numpy())
    return outputs
