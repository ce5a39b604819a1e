"""Plans FlashInfer's paged attention from host lengths, without waiting for the device."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from executor.backends.batch import Batch
from executor.backends.cuda.caches import AttentionGroup
from executor.backends.cuda.kernels import DTYPE, FAMILY
from executor.backends.cuda.layers import Layers
from executor.backends.cuda.masks import PackedMask, pages_behind
from executor.backends.reporting import LayerAttention
from phases.contract.reports import AttentionSettings


class PagedAttention:
    """Holds the wrapper of one group of layers. `buffers` and `mask` are for FlashInfer's graph mode."""

    planned: LayerAttention  # This is what the wrapper holds after the last `plan`.

    def __init__(
        self, layers: Layers, group: AttentionGroup, mask: PackedMask | None = None, **buffers: Tensor
    ) -> None:
        self._layers, self._settings, self.group, self.mask = layers, group.settings, group, mask
        self._indices = buffers.get("paged_kv_indices_buf")
        if mask:
            buffers |= {"custom_mask_buf": mask.bits, "mask_indptr_buf": mask.offsets}
        self.wrapper: Any = layers.flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            layers.workspace, use_cuda_graph=bool(buffers), backend=FAMILY, **buffers
        )

    def plan(self, batch: Batch) -> None:
        """The pages that lie before every row's window are left out, since they may have been freed."""
        layers, group, page_size = self._layers, self.group, self._layers.pools.page_size
        skipped = self.mask.plan(batch) if self.mask else self._pages_behind(batch)
        ends = [-(-kv_len // page_size) for kv_len in batch.kv_lens]
        whole = batch.tables(self._settings.window)
        tables = [pages[skip:end] for pages, skip, end in zip(whole, skipped, ends, strict=True)]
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
        # In graph mode, FlashInfer would copy host indices with a blocking call.
        if self._indices is not None:
            indices = self._indices[: len(indices)].copy_(indices, non_blocking=True)
        # FlashInfer counts a window by row, which is wrong in a tree: there it goes into the mask.
        window = self._settings.window if batch.tree_starts is None else None
        self.wrapper.plan(
            row_offsets,
            page_offsets,
            indices,
            last_page_lens,
            group.heads,
            group.kv_heads,
            group.head_dim,
            page_size,
            causal=self._settings.causal and batch.tree_starts is None,
            sm_scale=self._settings.scale,
            window_left=-1 if window is None else window - 1,
            logits_soft_cap=self._settings.soft_cap,
            q_data_type=DTYPE,
            uniform_q_len=None if self._indices is None else batch.rows[0],
        )
        lengths = zip(skipped, page_offsets.diff().tolist(), last_page_lens.tolist(), strict=True)
        kv_lens = tuple((skip + pages - 1) * page_size + last for skip, pages, last in lengths)
        self.planned = LayerAttention(tuple(row_offsets.diff().tolist()), kv_lens, self._settings_planned())

    def _pages_behind(self, batch: Batch) -> list[int]:
        starts = (kv_len - rows for rows, kv_len in zip(batch.rows, batch.kv_lens, strict=True))
        return [pages_behind(start, self._settings.window, self._layers.pools.page_size) for start in starts]

    def _settings_planned(self) -> AttentionSettings:
        """Reads back the fields that the wrapper's `run` passes to the kernel. They have no accessors."""
        wrapper, window = self.wrapper, self.mask.window if self.mask else None
        return AttentionSettings(
            scale=self.group.head_dim**-0.5 if wrapper._sm_scale is None else wrapper._sm_scale,
            window=window if wrapper._window_left < 0 else wrapper._window_left + 1,
            soft_cap=wrapper._logits_soft_cap or None,
            causal=wrapper._causal or self.mask is not None,
        )

    def _last_page_lens(self, kv_lens: Sequence[int]) -> list[int]:
        """A full last page counts as the page size, never as 0."""
        return [(kv_len - 1) % self._layers.pools.page_size + 1 for kv_len in kv_lens]
