"""This attention gives a row the same bits in a chunk, a decode, a chain or a tree, and in any batch.

FlashInfer's cannot, even with `fixed_split_size` or `disable_split_kv`. It shares the keys among one warp or
four by the count of query rows, counts a window's blocks from a tile's first row, and goes through a tree by
slot, so that the hidden nodes shift the others.
"""

from typing import Any

import torch
from torch import Tensor

from executor.backends.batch import Batch
from executor.backends.cuda import triton_kernels
from executor.backends.cuda.caches import AttentionGroup
from executor.backends.cuda.layers import Layers
from executor.backends.cuda.masks import pages_behind
from executor.backends.cuda.triton_kernels import power_of_two
from executor.backends.reporting import LayerAttention

SPLITS = 4
BLOCK_VALUES = 8192  # A block of keys has at most this many values, so that it fits into shared memory.


class RowAttention:
    """Stands in for a `PagedAttention`, with its wrapper and its mask. A graph's gives its sizes up front.

    Each row has four numbers in the layout: where its request's page 0 would be in the list of pages, the
    first position that it sees, the position at which its tree starts, and the position after its last.
    """

    planned: LayerAttention

    def __init__(
        self, layers: Layers, group: AttentionGroup, rows: int = 0, max_pages: int = 0, columns: int = 0
    ) -> None:
        self._layers, self.group, self._is_fixed = layers, group, rows > 0
        self.wrapper = self.mask = self
        self._planned = torch.zeros(4 * rows + max_pages, dtype=torch.int32, device=layers.gpu.device)
        # Each row lists the columns of the tree that it sees, in order.
        self._columns = self._planned.new_zeros(max(rows, 1), max(columns, 1))

    def plan(self, batch: Batch) -> None:
        settings, page_size, gpu = self.group.settings, self._layers.pools.page_size, self._layers.gpu
        window, layout, pages = settings.window, list[int](), list[int]()
        starts = batch.tree_starts or [
            end - rows for rows, end in zip(batch.rows, batch.kv_lens, strict=True)
        ]
        for rows, kv_len, start, table in zip(
            batch.rows, batch.kv_lens, starts, batch.tables(window), strict=True
        ):
            skipped = pages_behind(start, window, page_size)
            origin = len(pages) - skipped
            pages += table[skipped : -(-kv_len // page_size)]
            if batch.tree_starts is not None:  # Only the device knows the rest, and `write` adds it.
                layout += [origin, skipped * page_size, 0, 0] * rows
                continue
            for after in range(start + 1, kv_len + 1):
                first = 0 if window is None else max(0, after - window)
                layout += origin, first, kv_len, after if settings.causal else kv_len
        host = gpu.pinned(layout + pages, torch.int32)
        if self._is_fixed:
            self._planned[: len(host)].copy_(host, non_blocking=True)
        else:
            self._planned = host.to(gpu.device, non_blocking=True)
        self._layout, self._pages = self._planned[: len(layout)].view(-1, 4), self._planned[len(layout) :]
        self.planned = LayerAttention(batch.rows, batch.kv_lens, settings)

    def write(self, starts: Tensor, positions: Tensor, in_tree: Tensor, visible: Tensor) -> None:
        """Takes a tree as `PackedMask.write` does."""
        _, firsts, tree_starts, ends = self._layout.unbind(1)
        tree_starts.copy_(starts)
        ends.copy_(positions + 1)
        if (window := self.group.settings.window) is not None:
            firsts.clamp_(min=ends - window)
        self._columns.copy_((~visible).to(torch.uint8).argsort(dim=1, stable=True))

    def run(self, queries: Tensor, cache: tuple[Tensor, ...], out: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
        """Fills `out`, [rows, heads, size] like the queries, and gives the scores' log-sum-exp too."""
        (rows, heads, size), (keys, values), settings = queries.shape, cache, self.group.settings
        parts = queries.new_empty(rows, heads, SPLITS, size, dtype=torch.float32)
        part_log_sums, log_sums = parts.new_empty(rows, heads, SPLITS), parts.new_empty(rows, heads)
        group = heads // self.group.kv_heads
        triton_kernels.launch(
            "invariant.attend_splits",
            (rows, self.group.kv_heads, SPLITS),
            *(queries, keys, values, self._layout, self._pages, self._columns, parts, part_log_sums),
            *(queries.stride(0), self._columns.shape[1], float(settings.scale)),
            CAP=settings.soft_cap or 0,
            PAGE=keys.shape[1],
            GROUP=group,
            GROUP_BLOCK=max(16, power_of_two(group)),  # Tensor cores take no fewer rows.
            DIM=size,
            BLOCK=min(64, BLOCK_VALUES // size),
        )
        arguments = parts, part_log_sums, out, log_sums
        triton_kernels.launch("invariant.merge_splits", (rows * heads,), *arguments, SPLITS=SPLITS, DIM=size)
        return out, log_sums
