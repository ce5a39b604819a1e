"""Pads a forward to a bucket, so that it can be replayed from a CUDA graph."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from executor.backends.base import Contents, Outputs
from executor.backends.batch import Batch, PageTables
from executor.backends.cuda.attention import PagedAttention
from executor.backends.cuda.caches import row_slots
from executor.backends.cuda.gpu import Replay
from executor.backends.cuda.graphs import Graphs
from executor.backends.cuda.kernels import DTYPE
from executor.backends.cuda.layers import Inputs, Launches, Layers
from executor.backends.cuda.masks import PackedMask, pages_behind
from executor.backends.cuda.row_attention import RowAttention
from executor.backends.cuda.spans import Branches, Spans, branches_of, state_layout
from phases.contract.buckets import Bucket
from phases.kv.pool import RESERVED_PAGE


class GraphKey(NamedTuple):
    """Forwards that agree on these launch the same kernels."""

    phase: str
    level: int  # A wrapper waits for its upload from two plans ago, so each level of a draft has its own.
    bucket: Bucket
    columns: int  # This is the mask's width, or 0 for causal attention.
    freezes: bool


class GraphRunner:
    """Runs the forwards of one key on buffers that never move, from a graph if one was captured.

    A request's filler rows come before its own, since attention aligns the last row with the last key.
    """

    def __init__(self, layers: Layers, graphs: Graphs, key: GraphKey) -> None:
        self._layers, self._graphs = layers, graphs
        self._phase, self._level, bucket, columns, self._freezes = key
        self._bucket, self._windows = bucket, layers.description.windows
        # There is a graph for each number of rows that get logits.
        self._captured: dict[int, tuple[Replay, Outputs, Launches]] = {}

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=layers.gpu.device)

        # Callers' tensors are copied to the front of these, unpadded. What lies behind is stale but in range.
        self._tokens, self._logit_rows = zeros(2, bucket.rows, dtype=torch.int64)
        self._mask = zeros(bucket.rows, columns, dtype=torch.bool)
        self._states = zeros(bucket.rows, layers.description.state_size(self._level), dtype=DTYPE)
        self._layout = zeros(6 + len(self._windows), bucket.rows)
        self._state_layout = zeros(5, bucket.requests, dtype=torch.int64)

        pools, page_size = layers.pools, layers.pools.page_size
        self.attentions: list[PagedAttention | RowAttention] = []
        for group in () if layers.description.only_appends(self._level) else layers.caches.groups:
            # Requests that share a cached prefix each list its pages, so the pool bounds only one request's.
            window = group.settings.window
            room = (
                pools.pages * page_size if window is None else window + page_size + max(columns, bucket.width)
            )
            own_slots = min(pools.max_context + columns, room)
            max_pages = bucket.requests * -(-max(own_slots, bucket.width) // page_size)
            if layers.is_invariant:
                self.attentions.append(RowAttention(layers, group, bucket.rows, max_pages, columns))
                continue
            packed = PackedMask(layers, bucket, max_pages * page_size, window) if columns else None
            attention = PagedAttention(
                layers,
                group,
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
        filler_tables = ((RESERVED_PAGE,) * -(-width // self._layers.pools.page_size),) * fillers
        return attrs.evolve(
            batch,
            rows=(width,) * self._bucket.requests,
            kv_lens=batch.kv_lens + (width,) * fillers,
            pages=batch.pages + filler_tables,
            window_pages={own: self._readable(batch, own) + filler_tables for own in batch.window_pages},
            tree_starts=None if batch.tree_starts is None else batch.tree_starts + (0,) * fillers,
        )

    def _readable(self, batch: Batch, window: int) -> PageTables:
        """Causal filler rows look further back, perhaps into freed pages. A live page stands in for those.

        The request's own rows give it no weight, but a NaN in the reserved page would still reach them.
        """
        if batch.tree_starts is not None:
            return batch.tables(window)
        tables = []
        for rows, kv_len, pages in zip(batch.rows, batch.kv_lens, batch.tables(window), strict=True):
            freed = pages_behind(kv_len - rows, window, self._layers.pools.page_size)
            tables.append((pages[freed],) * freed + pages[freed:])
        return tuple(tables)

    def plan(self, batch: Batch) -> None:
        padded, gpu = self.pad(batch), self._layers.gpu
        for attention in self.attentions:
            attention.plan(padded)

        page_size, width, size = self._layers.pools.page_size, self._bucket.width, self._bucket.rows
        # Each padded row gets the real row that it shows, and its position or its tree's start.
        sources, starts, tree_lens = [0] * size, [0] * size, [0] * size
        places: list[int] = []  # This holds the padded row of each real row.
        ends = range(width, (1 + len(batch.rows)) * width, width)
        for index, (rows, kv_len, end) in enumerate(zip(batch.rows, batch.kv_lens, ends, strict=True)):
            own = slice(end - rows, end)
            sources[own] = range(len(places), len(places) + rows)
            places += range(end - rows, end)
            if batch.tree_starts is None:
                starts[own] = range(kv_len - rows, kv_len)
            else:
                starts[own] = [batch.tree_starts[index]] * rows
                tree_lens[own] = [kv_len - batch.tree_starts[index]] * rows

        def spread(values: Sequence[int], padded_rows: list[int]) -> list[int]:
            for place, value in zip(places, values, strict=False):
                padded_rows[place] = value
            return padded_rows

        given_positions = spread(batch.positions or (), [-1] * size)
        slots = [
            spread(row_slots(batch, window, page_size), [RESERVED_PAGE * page_size] * size)
            for window in self._windows
        ]
        fillers = set(range(size)).difference(places)
        self.filler_pages = frozenset(pool[row] // page_size for pool in slots for row in fillers)
        offsets = spread([offset for rows in batch.rows for offset in range(rows)], [0] * size)
        padded_places = places + [0] * (size - len(places))
        layout = [sources, starts, tree_lens, given_positions, offsets, padded_places, *slots]
        self._layout.copy_(gpu.pinned(layout, torch.int32), non_blocking=True)
        if self._layers.description.recurrences:
            layout = state_layout(batch, ends, self._bucket.requests)
            self._state_layout.copy_(gpu.pinned(layout, torch.int64), non_blocking=True)

    def run(self, contents: Contents) -> tuple[Outputs, Launches]:
        self._stage(contents)
        rows, logit_rows = len(contents.tokens), contents.logit_rows
        few = logit_rows is not None and len(logit_rows) <= self._bucket.requests
        few &= self._layers.description.block is None  # One graph serves a block's drafts of any depth.
        logit_count = 0 if logit_rows is None else self._bucket.requests if few else self._bucket.rows
        launches = Launches()
        forward = functools.partial(self._forward, logit_count, launches)
        # Capturing advances a recurrent state twice, but warm-up throws its results away.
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
        sources, starts, tree_lens, given_positions, offsets, places, *slots = self._layout
        positions, visible = starts, None
        if columns := self._mask.shape[1]:
            in_tree = torch.arange(columns, device=starts.device) < tree_lens[:, None]
            visible = self._mask.index_select(0, sources) & in_tree
            positions = (starts + visible.sum(1, dtype=torch.int32) - 1).clamp_(min=0)
            for attention in self.attentions:
                assert attention.mask is not None
                attention.mask.write(starts, positions, in_tree, visible)
        inputs = Inputs(
            tokens=self._tokens.index_select(0, sources),
            positions=given_positions.where(given_positions >= 0, positions),
            offsets=offsets,
            slots=dict(zip(self._windows, slots, strict=True)),
            logit_rows=places.index_select(0, self._logit_rows[:logit_count]) if logit_count else places,
            wrappers={attention.group: attention.wrapper for attention in self.attentions},
            state_rows=self._state_rows(visible) if self._layers.description.recurrences else None,
            is_padded=True,
            states=self._states.index_select(0, sources) if self._states.numel() else None,
            phase=self._phase,
            level=self._level,
            capacity=self._bucket.rows,
        )
        logits, features = self._layers.forward(inputs, launches)
        return Outputs(logits, None if features is None else features.index_select(0, places))

    def _state_rows(self, visible: Tensor | None) -> Spans | Branches:
        layout, bucket = self._state_layout, self._bucket
        owners = torch.arange(bucket.rows, device=layout.device) // bucket.width
        spans = Spans(owners, layout[0], layout[1], layout[2], bucket.width)
        return branches_of(spans, layout, visible, self._layers.states.ancestry) if self._freezes else spans
