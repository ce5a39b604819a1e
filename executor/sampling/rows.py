"""Each row of logits belongs to one request, and follows certain tokens."""

import functools
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.base import Backend
from phases.plans import Entry


@attrs.frozen(eq=False)
class Uncommitted:
    """Only the device knows these tokens past the committed ones, such as a draft node's ancestors."""

    tokens: Tensor  # [requests, columns]
    visible: Tensor  # [rows, columns] marks those of its request's tokens that the row follows.


@attrs.frozen(eq=False)
class Rows:
    backend: Backend
    entries: Sequence[Entry]
    counts: Sequence[int]  # Entry i has `counts[i]` consecutive rows.
    uncommitted: Uncommitted | None = None

    @functools.cached_property
    def owners(self) -> Tensor:
        """Return each row's index into `entries`, as [rows]."""
        return self.spread(range(len(self.entries)), torch.int64)

    @functools.cached_property
    def depths(self) -> Tensor:
        """Count the tokens between the committed ones and each row's pick, as [rows]."""
        return torch.zeros_like(self.owners) if self.uncommitted is None else self.uncommitted.visible.sum(1)

    def spread(self, values: Sequence[float], dtype: torch.dtype = torch.float32) -> Tensor:
        """Return a [rows] tensor in which each row has its entry's value."""
        pairs = zip(values, self.counts, strict=True)
        return self.backend.upload([value for value, count in pairs for _ in range(count)], dtype)
