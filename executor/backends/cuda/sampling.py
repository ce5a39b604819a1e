"""Picks tokens in two launches, whether they are greedy, sampled or filtered."""

import functools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from executor.backends.cuda import triton_kernels
from executor.backends.cuda.gpu import Gpu
from executor.backends.cuda.triton_kernels import power_of_two
from executor.backends.picks import DrawSettings, Picks

BLOCK = 4096  # A program takes this many logits at a time.
WARPS = 16
SLICES = 32  # This many programs share a row, so that a small batch still fills the device.


class TritonSampler:
    max_count = 64  # The kernels find candidates one at a time.

    def __init__(self, gpu: Gpu) -> None:
        # A round's picks share their settings, so most of them upload nothing.
        self._gpu, self._table = gpu, torch.empty(0)
        self._places: dict[DrawSettings, int] = {}  # Each has this row of the table.
        # The host waits for the device in every round, so it has read these long before they are dropped.
        self._owners = functools.lru_cache(1024)(gpu.mapped)

    def pick(
        self,
        logits: Tensor,
        count: int,
        settings: Sequence[DrawSettings] = (),
        rows: Sequence[int] = (),
        visible: Tensor | None = None,
    ) -> Picks:
        logits, (total, vocab) = logits.float().contiguous(), logits.shape
        if not 1 <= count <= vocab:
            raise ValueError(f"cannot choose {count} of {vocab} tokens")
        table, owners, keys = None, None, None
        if settings:
            table, owners = self._on_device(settings, rows)
            keys = logits.new_empty(total, dtype=torch.int64)
        layout = (0, 0, 0) if visible is None else (visible.shape[1], *visible.stride())
        # A filter needs the whole row, which every slice would otherwise search again.
        is_filtered = any(s.temperature and (s.min_p or s.top_k < vocab or s.top_p < 1) for s in settings)
        slices, kept = 1 if is_filtered else min(SLICES, -(-vocab // BLOCK)), power_of_two(count)
        candidates = logits.new_empty(total, slices, kept, dtype=torch.int64)
        picks = Picks(logits.new_empty(total, count, dtype=torch.int64), logits.new_empty(total, count), keys)
        triton_kernels.launch(
            "sampling.best_of_slices",
            (total, slices),
            *(logits, table, owners, visible if layout[0] else None, keys, candidates, vocab, *layout),
            KEPT=kept,
            BLOCK=BLOCK,
            num_warps=WARPS,
        )
        triton_kernels.launch(
            "sampling.merge_slices",
            (total,),
            *(
                logits,
                table,
                owners,
                keys,
                candidates,
                picks.tokens,
                picks.scores,
                vocab,
                slices * kept,
                count,
            ),
            BLOCK=SLICES * kept,
        )
        return picks

    def _on_device(self, settings: Sequence[DrawSettings], rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Gives a table that has these settings, and each row's place in it."""
        if not all(own in self._places for own in settings):
            host = self._gpu.pinned(list(map(_words, settings)), torch.int64)
            self._table = host.to(self._gpu.device, non_blocking=True)
            self._places = {own: place for place, own in enumerate(settings)}
        places = zip(map(self._places.get, settings), rows, strict=True)
        return self._table, self._owners(tuple(place for place, count in places for _ in range(count)))


def log_normalizers(logits: Tensor) -> Tensor:
    normalizers = logits.new_empty(len(logits))
    arguments = logits.contiguous(), normalizers, logits.shape[1]
    triton_kernels.launch(
        "sampling.log_normalizers", (len(logits),), *arguments, BLOCK=BLOCK, num_warps=WARPS
    )
    return normalizers


def _words(settings: DrawSettings) -> tuple[int, ...]:
    """The floats travel as their bits, so that one copy takes everything."""
    return struct.unpack("6q", struct.pack("Qqqddd", int(settings.seed) % 2**64, *settings[1:]))
