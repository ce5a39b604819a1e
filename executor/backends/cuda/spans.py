"""Says on the device which rows continue which recurrent state, in shapes that a graph can hold."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.batch import Batch

FILLER_SLOT = 0


@attrs.frozen(eq=False)
class Spans:
    """Request i has `counts[i]` rows from row `firsts[i]` on. The other rows that it owns are filler."""

    owners: Tensor  # [rows]
    slots: Tensor  # [requests], like the next two.
    firsts: Tensor
    counts: Tensor
    width: int  # No count exceeds this.

    def offsets(self) -> Tensor:
        """Gives each row's place in its request. A filler row before the request's own has one below 0."""
        return torch.arange(len(self.owners), device=self.owners.device) - self.firsts[self.owners]


@attrs.frozen(eq=False)
class Branches:
    """These are the rows of a forward whose states are frozen, among the columns that their slots keep."""

    owners: Tensor  # [rows]
    row_slots: Tensor  # [rows]. A row's inputs are kept in this slot,
    columns: Tensor  # [rows], and in this column.
    slots: Tensor  # [requests]
    # This is [requests, columns, columns] bool, and a column sees itself. One not yet filled sees nothing.
    ancestors: Tensor


def freezes(batch: Batch) -> bool:
    """Only `MIXED`, which this back end does not run, freezes some of its states and advances others."""
    kinds = {position is not None for position in batch.frozen_at}
    assert len(kinds) < 2
    return True in kinds


def state_layout(batch: Batch, ends: Sequence[int], requests: int) -> list[list[int]]:
    """Lays out [5, requests] for a batch whose requests' rows end at `ends`. The other requests are filler.

    They are the slot, the first row, the count of rows, the columns filled before, and those before the tree.
    """
    starts = batch.tree_starts or batch.kv_lens
    own = [
        (use.slot, end - rows, rows, kv_len - rows - use.start, tree_start - use.start)
        for use, end, rows, kv_len, tree_start in zip(
            batch.state_uses(), ends, batch.rows, batch.kv_lens, starts, strict=True
        )
    ]
    return [list(row) for row in zip(*own, *[(FILLER_SLOT, 0, 0, 0, 0)] * (requests - len(own)), strict=True)]


def branches_of(spans: Spans, layout: Tensor, visible: Tensor | None, ancestry: Tensor) -> Branches:
    """Notes each row's ancestors in `ancestry`, [slots, columns, columns], where later forwards find them.

    `visible` is the tree mask, [rows, any width] bool.
    """
    owners, offsets, (filled, before_tree) = spans.owners, spans.offsets(), layout[3:]
    is_real = (offsets >= 0) & (offsets < spans.counts[owners])
    row_slots = spans.slots[owners].where(is_real, FILLER_SLOT)
    columns = (filled[owners] + offsets).where(is_real, 0)
    every_column = torch.arange(ancestry.shape[1], device=owners.device)
    seen = every_column <= columns[:, None]
    if visible is not None:
        in_tree = every_column - before_tree[owners][:, None]
        seen &= (in_tree < 0) | visible.gather(1, in_tree.clamp(0, visible.shape[1] - 1))
    ancestry[row_slots, columns] = seen
    is_filled = every_column < (filled + spans.counts)[:, None]
    return Branches(owners, row_slots, columns, spans.slots, ancestry[spans.slots] & is_filled[..., None])
