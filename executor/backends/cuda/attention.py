"""Plans FlashInfer's paged attention from host lengths, without waiting for the device."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from executor.backends.batch import Batch
from executor.backends.cuda.kernels import DTYPE, FAMILY
from executor.backends.cuda.layers import Layers
from phases.contract.reports import AttentionSettings


class PagedAttention:
    """One wrapper, for one group of layers. `buffers` are those of FlashInfer's graph mode."""

    def __init__(self, layers: Layers, settings: AttentionSettings, **buffers: Tensor) -> None:
        self._layers, self.settings = layers, settings
        self._indices = buffers.get("paged_kv_indices_buf")
        self.wrapper: Any = layers.flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            layers.workspace, use_cuda_graph=bool(buffers), backend=FAMILY, **buffers
        )

    def plan(self, batch: Batch, skipped_pages: Sequence[int] | None = None) -> None:
        """`skipped_pages` leaves out each request's first pages."""
        layers, d, page_size = self._layers, self._layers.description, self._layers.page_size
        skipped = skipped_pages or [0] * len(batch.rows)
        ends = [-(-kv_len // page_size) for kv_len in batch.kv_lens]
        tables = [pages[skip:end] for pages, skip, end in zip(batch.pages, skipped, ends, strict=True)]
        host = layers.gpu.pinned(
            [
                *itertools.accumulate(batch.rows, initial=0),
                *itertools.accumulate(map(len, tables), initial=0),
                *self._last_page_lens(batch.kv_lens),
                *itertools.chain.from_iterable(tables),
            ],
            torch.int32,
        )
        count = len(batch.rows)
        row_offsets, page_offsets, last_page_lens, indices = host.tensor_split(
            [count + 1, 2 * count + 2, 3 * count + 2]
        )
        if (
            self._indices is not None
        ):  # In graph mode, FlashInfer would copy host indices with a blocking call.
            indices = self._indices[: len(indices)].copy_(indices, non_blocking=True)
        # FlashInfer counts a window by row, which is wrong in a tree: there it goes into the mask.
        window = self.settings.window if batch.tree_starts is None else None
        self.wrapper.plan(
            row_offsets,
            page_offsets,
            indices,
            last_page_lens,
            d.heads,
            d.kv_heads,
            d.head_dim,
            page_size,
            causal=batch.tree_starts is None,
            sm_scale=self.settings.scale,
            window_left=-1 if window is None else window - 1,
            logits_soft_cap=self.settings.soft_cap,
            q_data_type=DTYPE,
            uniform_q_len=None if self._indices is None else batch.rows[0],
        )

    def _last_page_lens(self, kv_lens: Sequence[int]) -> list[int]:
        """A full last page counts as the page size, never as 0."""
        return [(kv_len - 1) % self._layers.page_size + 1 for kv_len in kv_lens]
