"""Routes each forward to a lane."""

import operator

import torch
from torch import Tensor

from executor.backends.base import Contents, Model, Outputs
from executor.backends.batch import Batch
from executor.backends.cuda.graphs import Graphs
from executor.backends.cuda.lanes import PaddedLane, RaggedLane
from executor.backends.cuda.layers import Layers
from executor.backends.kernel_table import Choice
from phases.contract.buckets import Bucket
from phases.contract.reports import Attention, Forward
from phases.machine.rows import Phase

Lane = RaggedLane | PaddedLane


class CudaModel(Model[Lane]):
    def __init__(self, layers: Layers, kernels: Choice, graphs: Graphs) -> None:
        super().__init__(layers.description, kernels)
        self._layers, self._graphs = layers, graphs

    def allocate(self, pages: int, page_size: int, max_context: int) -> None:
        self._layers.allocate(pages, page_size, max_context)
        self._ragged = RaggedLane(self._layers, self._graphs)
        self._padded: dict[tuple[str, int, Bucket, int], PaddedLane] = {}

    def move(self, source: Tensor, destination: Tensor) -> None:
        self._layers.move(source, destination)

    def serve(self, batch: Batch) -> None:
        if isinstance(lane := self._lane(batch), RaggedLane):
            self._layers.serve(batch.phase, batch.load.rows)
        else:  # NCCL needs every rank to replay the same graph, so this one runs it on filler alone.
            lane.plan(batch)
            lane.run(
                Contents(torch.empty(0, dtype=torch.int64, device=self._layers.gpu.device), None, None, None)
            )

    def _plan(self, batch: Batch) -> Lane:
        lane = self._lane(batch)
        lane.plan(batch)
        return lane

    def _run(self, metadata: Lane, contents: Contents) -> Outputs:
        return metadata.run(contents)

    def _report(self, batch: Batch, metadata: Lane) -> Forward:
        groups, planned, ran = self.description.attention_groups, metadata.planned, metadata.pad(batch)
        return Forward(
            self.kernels[batch.phase].name,
            Attention(planned.rows, planned.kv_lens, groups),
            Attention(ran.rows, ran.kv_lens, groups),
            filler_rows=sum(ran.rows) - sum(batch.rows),
            filler_pages=metadata.filler_pages,
            layout=self.kernels[batch.phase].layout,
        )

    def _lane(self, batch: Batch) -> Lane:
        """With `batch.padding`, nothing here depends on the rank's own rows, so all choose alike."""
        buckets, load = self._graphs.buckets, batch.load
        bucket, columns = buckets.fit(batch.phase, load), 0
        if batch.tree_starts is not None:
            # Only a graph-mode wrapper takes a mask without a wait, so a tree is padded even with no graph.
            bucket = bucket or Bucket(_round_up(load.requests), _round_up(load.width))
            tree_lens = map(operator.sub, batch.kv_lens, batch.tree_starts)
            columns = _round_up(max(load.width, buckets.widths.get(Phase.VERIFY, 1), *tree_lens))
        elif bucket is None or any(kv_len < bucket.width for kv_len in batch.kv_lens):
            # A causal row needs a key of its own.
            return self._ragged
        # A wrapper waits for its upload from two plans ago, so each level of a draft has its own.
        key = (batch.phase, batch.level, bucket, columns)
        if key not in self._padded:
            self._padded[key] = PaddedLane(self._layers, self._graphs, bucket, columns, batch.level)
        return self._padded[key]


def _round_up(count: int) -> int:
    """To a power of two, so that there are few lanes."""
    return 1 << (count - 1).bit_length()
