"""Runs causal forwards of any shape, one kernel launch at a time."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from executor.backends.base import Contents, Outputs
from executor.backends.batch import Batch
from executor.backends.cuda.attention import PagedAttention
from executor.backends.cuda.caches import row_slots
from executor.backends.cuda.graphs import Graphs
from executor.backends.cuda.layers import Inputs, Launches, Layers
from executor.backends.cuda.row_attention import RowAttention
from executor.backends.cuda.spans import Branches, Spans, branches_of, freezes, state_layout


class EagerRunner:
    """It runs the batch as it is, with no filler rows."""

    filler_pages: frozenset[int] = frozenset()

    def __init__(self, layers: Layers, graphs: Graphs) -> None:
        self._layers, self._graphs = layers, graphs
        attention = RowAttention if layers.is_invariant else PagedAttention
        self.attentions: list[PagedAttention | RowAttention] = [
            attention(layers, group) for group in layers.caches.groups
        ]

    def pad(self, batch: Batch) -> Batch:
        return batch

    def plan(self, batch: Batch) -> None:
        self._batch, layers = batch, self._layers
        for attention in self.attentions:
            attention.plan(batch)
        spans = zip(batch.rows, batch.kv_lens, strict=True)
        positions = batch.positions or [place for rows, end in spans for place in range(end - rows, end)]
        windows = layers.description.windows
        slots = (row_slots(batch, window, layers.pools.page_size) for window in windows)
        offsets = [offset for rows in batch.rows for offset in range(rows)]
        self._positions, self._offsets, *on_device = self._upload([positions, offsets, *slots], torch.int32)
        self._slots = dict(zip(windows, on_device, strict=True))

    def run(self, contents: Contents) -> tuple[Outputs, Launches]:
        batch, launches = self._batch, Launches()
        self._graphs.eager[batch.phase] += 1
        inputs = Inputs(
            tokens=contents.tokens,
            positions=self._positions,
            offsets=self._offsets,
            slots=self._slots,
            logit_rows=contents.logit_rows,
            wrappers={attention.group: attention.wrapper for attention in self.attentions},
            state_rows=self._state_rows() if self._layers.description.recurrences else None,
            is_padded=False,
            states=contents.states,
            phase=batch.phase,
            level=batch.level,
            capacity=batch.load.rows,
        )
        return self._layers.forward(inputs, launches), launches

    def _state_rows(self) -> Spans | Branches:
        batch = self._batch
        layout = self._upload(state_layout(batch, list(itertools.accumulate(batch.rows)), len(batch.rows)))
        owners = self._upload([owner for owner, rows in enumerate(batch.rows) for _ in range(rows)])
        spans = Spans(owners, layout[0], layout[1], layout[2], max(batch.rows))
        return branches_of(spans, layout, None, self._layers.states.ancestry) if freezes(batch) else spans

    def _upload(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        return self._layers.gpu.pinned(values, dtype).to(self._layers.gpu.device, non_blocking=True)
