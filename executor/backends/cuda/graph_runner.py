"""Pads a forward to a bucket, so that it can be replayed from a CUDA graph."""

import functools

import attrs
import torch
from torch import Tensor

from executor.backends.base import Contents, Outputs
from executor.backends.batch import Batch, pool_slots
from executor.backends.cuda.attention import PagedAttention
from executor.backends.cuda.gpu import Replay
from executor.backends.cuda.graphs import Graphs
from executor.backends.cuda.kernels import DTYPE
from executor.backends.cuda.layers import Inputs, Launches, Layers
from executor.backends.cuda.masks import PackedMask
from phases.contract.buckets import Bucket
from phases.kv.ledger import RESERVED_PAGE


class GraphRunner:
    """Runs the forwards of one bucket on buffers that never move, from a graph if one was captured.

    `columns` is the mask's width, or 0 for causal attention. A request's filler rows come before its own,
    since attention aligns the last row with the last key.
    """

    def __init__(self, layers: Layers, graphs: Graphs, bucket: Bucket, columns: int, level: int) -> None:
        self._layers, self._graphs, self._bucket, self._level = layers, graphs, bucket, level
        # There is a graph for each number of rows that get logits.
        self._captured: dict[int, tuple[Replay, Outputs, Launches]] = {}

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=layers.gpu.device)

        # Callers' tensors are copied to the front of these, unpadded. What lies behind is stale but in range.
        self._tokens, self._logit_rows = zeros(2, bucket.rows, dtype=torch.int64)
        self._mask = zeros(bucket.rows, columns, dtype=torch.bool)
        self._states = zeros(bucket.rows, layers.description.state_size(level), dtype=DTYPE)
        self._layout = zeros(5, bucket.rows)

        # Requests that share a cached prefix each list its pages, so the pool bounds only one request's.
        page_size = layers.page_size
        own_slots = min(layers.max_context + columns, layers.pages * page_size)
        max_pages = bucket.requests * -(-max(own_slots, bucket.width) // page_size)
        self.attentions: list[PagedAttention] = []
        for settings in layers.description.attention_groups:
            packed = PackedMask(layers, bucket, max_pages * page_size, settings.window) if columns else None
            attention = PagedAttention(
                layers,
                settings,
                packed,
                qo_indptr_buf=zeros(bucket.requests + 1),
                paged_kv_indptr_buf=zeros(bucket.requests + 1),
                paged_kv_indices_buf=zeros(max_pages),
                paged_kv_last_page_len_buf=zeros(bucket.requests),
            )
            self.attentions.append(attention)

    def pad(self, batch: Batch) -> Batch:
        """Filler requests have as many keys as rows, all in the reserved page."""
        width, fillers = self._bucket.width, self._bucket.requests - len(batch.rows)
        return attrs.evolve(
            batch,
            rows=(width,) * self._bucket.requests,
            kv_lens=batch.kv_lens + (width,) * fillers,
            pages=batch.pages + ((RESERVED_PAGE,) * -(-width // self._layers.page_size),) * fillers,
            tree_starts=None if batch.tree_starts is None else batch.tree_starts + (0,) * fillers,
        )

    def plan(self, batch: Batch) -> None:
        self._phase, padded = batch.phase, self.pad(batch)
        for attention in self.attentions:
            attention.plan(padded)

        page_size, width, size = self._layers.page_size, self._bucket.width, self._bucket.rows
        # Each padded row gets the real row that it shows, its position or its tree's start, and its slot.
        sources, starts, tree_lens = [0] * size, [0] * size, [0] * size
        slots = [RESERVED_PAGE * page_size] * size
        places: list[int] = []  # This holds the padded row of each real row.
        for index, (rows, kv_len, pages) in enumerate(
            zip(batch.rows, batch.kv_lens, batch.pages, strict=True)
        ):
            end = (index + 1) * width
            own = slice(end - rows, end)
            sources[own] = range(len(places), len(places) + rows)
            places += range(end - rows, end)
            slots[own] = pool_slots(pages, page_size, kv_len - rows, kv_len)
            if batch.tree_starts is None:
                starts[own] = range(kv_len - rows, kv_len)
            else:
                starts[own] = [batch.tree_starts[index]] * rows
                tree_lens[own] = [kv_len - batch.tree_starts[index]] * rows
        self.filler_pages = frozenset(slots[row] // page_size for row in set(range(size)).difference(places))
        layout = [sources, starts, tree_lens, slots, places + [0] * (size - len(places))]
        self._layout.copy_(self._layers.gpu.pinned(layout, torch.int32), non_blocking=True)

    def run(self, contents: Contents) -> tuple[Outputs, Launches]:
        self._stage(contents)
        rows, logit_rows = len(contents.tokens), contents.logit_rows
        few = logit_rows is not None and len(logit_rows) <= self._bucket.requests
        logit_count = 0 if logit_rows is None else self._bucket.requests if few else self._bucket.rows
        launches = Launches()
        forward = functools.partial(self._forward, logit_count, launches)
        if self._graphs.may_capture and logit_count not in self._captured:
            self._captured[logit_count] = *self._layers.gpu.capture(forward), launches
        if logit_count in self._captured:
            self._graphs.replayed[self._phase] += 1
            replay, (logits, features), launches = self._captured[logit_count]
            replay()
        else:
            self._graphs.eager[self._phase] += 1
            logits, features = forward()
        real = rows if logit_rows is None else len(logit_rows)
        return Outputs(logits[:real].clone(), None if features is None else features[:rows].clone()), launches

    def _stage(self, contents: Contents) -> None:
        tokens, mask, logit_rows, states = contents
        self._tokens[: len(tokens)] = tokens
        if states is not None:
            self._states[: len(states)] = states
        if logit_rows is not None:
            self._logit_rows[: len(logit_rows)] = logit_rows
        if mask is not None:
            mask = mask[:, : self._mask.shape[1]]
            self._mask[: len(mask), : mask.shape[1]] = mask

    def _forward(self, logit_count: int, launches: Launches) -> Outputs:
        """Gives logits for the first `logit_count` chosen rows, or with 0 for every row, real rows first."""
        sources, starts, tree_lens, slots, places = self._layout
        positions = starts
        if columns := self._mask.shape[1]:
            in_tree = torch.arange(columns, device=starts.device) < tree_lens[:, None]
            visible = self._mask.index_select(0, sources) & in_tree
            positions = (starts + visible.sum(1, dtype=torch.int32) - 1).clamp_(min=0)
            for attention in self.attentions:
                assert attention.mask is not None
                attention.mask.write(starts, positions, in_tree, visible)
        inputs = Inputs(
            tokens=self._tokens.index_select(0, sources),
            positions=positions,
            slots=slots,
            logit_rows=places.index_select(0, self._logit_rows[:logit_count]) if logit_count else places,
            wrappers=[attention.wrapper for attention in self.attentions],
            states=self._states.index_select(0, sources) if self._states.numel() else None,
            phase=self._phase,
            level=self._level,
            capacity=self._bucket.rows,
        )
        logits, features = self._layers.forward(inputs, launches)
        return Outputs(logits, None if features is None else features.index_select(0, places))
