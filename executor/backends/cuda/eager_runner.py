"""Runs causal forwards of any shape, one kernel launch at a time."""

import torch

from executor.backends.base import Contents, Outputs
from executor.backends.batch import Batch, pool_slots
from executor.backends.cuda.attention import PagedAttention
from executor.backends.cuda.graphs import Graphs
from executor.backends.cuda.layers import Inputs, Launches, Layers


class EagerRunner:
    """It runs the batch as it is, with no filler rows."""

    filler_pages: frozenset[int] = frozenset()

    def __init__(self, layers: Layers, graphs: Graphs) -> None:
        self._layers, self._graphs = layers, graphs
        self.attentions = [PagedAttention(layers, group) for group in layers.description.attention_groups]

    def pad(self, batch: Batch) -> Batch:
        return batch

    def plan(self, batch: Batch) -> None:
        self._batch, layers = batch, self._layers
        for attention in self.attentions:
            attention.plan(batch)
        positions: list[int] = []
        slots: list[int] = []
        for rows, kv_len, pages in zip(batch.rows, batch.kv_lens, batch.pages, strict=True):
            positions += range(kv_len - rows, kv_len)
            slots += pool_slots(pages, layers.page_size, kv_len - rows, kv_len)
        layout = layers.gpu.pinned([positions, slots], torch.int32)
        self._positions, self._slots = layout.to(layers.gpu.device, non_blocking=True)

    def run(self, contents: Contents) -> tuple[Outputs, Launches]:
        batch, launches = self._batch, Launches()
        self._graphs.eager[batch.phase] += 1
        inputs = Inputs(
            tokens=contents.tokens,
            positions=self._positions,
            slots=self._slots,
            logit_rows=contents.logit_rows,
            wrappers=[attention.wrapper for attention in self.attentions],
            states=contents.states,
            phase=batch.phase,
            level=batch.level,
            capacity=batch.load.rows,
        )
        return self._layers.forward(inputs, launches), launches
