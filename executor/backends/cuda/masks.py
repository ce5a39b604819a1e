"""Writes tree masks in FlashInfer's packed form, on the device.

For each request that is a row-major [rows, kv_len] block of bits, lowest first, starting on a byte.
`plan` cannot be given one: it waits for the device with a boolean mask, and with a packed one it passes
offsets in bits that the kernel reads as bytes. A graph-mode wrapper reads its mask buffers whatever was
planned, so they are filled here.
"""

import itertools

import torch
from torch import Tensor

from executor.backends.batch import Batch
from executor.backends.cuda.layers import Layers
from phases.contract.buckets import Bucket


def pages_behind(position: int, window: int | None, page_size: int) -> int:
    """Counts the pages that lie wholly before the window of a row at `position`."""
    return 0 if window is None else max(0, position + 1 - window) // page_size


class PackedMask:
    def __init__(self, layers: Layers, bucket: Bucket, max_slots: int, window: int | None) -> None:
        self._gpu, self._page_size, self.window = layers.gpu, layers.pools.page_size, window
        size = bucket.width * max_slots // 8 + bucket.requests + 1
        self.bits = torch.empty(size, dtype=torch.uint8, device=layers.gpu.device)
        self._layout = torch.zeros(
            bucket.requests + 1 + 2 * bucket.rows, dtype=torch.int32, device=self.bits.device
        )
        # The offsets are in bytes. A row's origin is the bit that its slot 0 would have, and its first
        # is its first planned slot.
        self.offsets, self._origins, self._firsts = self._layout.split(
            [bucket.requests + 1, bucket.rows, bucket.rows]
        )

    def plan(self, batch: Batch) -> list[int]:
        """Lay the blocks out, and return how many pages of each request lie before every row's window.

        Leaving those out keeps the bits to clear near the two ends of a row, however long the context.
        """
        assert batch.tree_starts is not None
        width, page_size = batch.rows[0], self._page_size
        skipped = [pages_behind(start, self.window, page_size) for start in batch.tree_starts]
        firsts = [pages * page_size for pages in skipped]
        lengths = [kv_len - first for kv_len, first in zip(batch.kv_lens, firsts, strict=True)]
        offsets = list(itertools.accumulate((-(-width * length // 8) for length in lengths), initial=0))
        blocks = zip(offsets, lengths, firsts, strict=False)
        origins = [
            8 * offset + row * length - first for offset, length, first in blocks for row in range(width)
        ]
        layout = [*offsets, *origins, *(first for first in firsts for _ in range(width))]
        self._layout.copy_(self._gpu.pinned(layout, torch.int32), non_blocking=True)
        return skipped

    def write(self, starts: Tensor, positions: Tensor, in_tree: Tensor, visible: Tensor) -> None:
        """Set every bit, then clear those of hidden slots.

        `starts` and `positions` are [rows]. The other two are [rows, columns] bool, for slots from `starts`.
        """
        starts, positions, columns = starts[:, None], positions[:, None], visible.shape[1]
        slots, hidden = starts + torch.arange(columns, device=starts.device), in_tree & ~visible
        if self.window is not None:
            key_positions = starts + visible.cumsum(1) - 1
            hidden |= visible & (positions - key_positions >= self.window)
            early = self._firsts[:, None] + torch.arange(self._page_size + columns, device=starts.device)
            slots = torch.cat([slots, early], 1)
            hidden = torch.cat([hidden, (early < starts) & (positions - early >= self.window)], 1)
        bits = (self._origins[:, None] + slots).flatten()
        cleared = (hidden.flatten().to(torch.uint8) << (bits & 7).to(torch.uint8)).neg_()
        self.bits.fill_(0xFF).index_add_(0, (bits >> 3).clamp_(0, len(self.bits) - 1), cleared)
