"""A back end whose launches are dear may take a whole pick at once, from the requests' own settings."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor


class DrawSettings(NamedTuple):
    """Says how one request draws. `gumbel.Draws` says which values turn noise and filters off."""

    seed: int
    position: int  # A row at depth 0 draws the token at this position.
    top_k: int
    temperature: float
    min_p: float
    top_p: float


class Picks(NamedTuple):
    tokens: Tensor  # [rows, count] int64, best first.
    scores: (
        Tensor  # [rows, count]. Each is the logit plus temperature times noise, and none exceeds the last.
    )
    keys: Tensor | None  # [rows] int64. The noise came from these. Without settings there are none.


class FusedSampler(Protocol):
    max_count: int

    def pick(
        self,
        logits: Tensor,
        count: int,
        settings: Sequence[DrawSettings] = (),
        rows: Sequence[int] = (),
        visible: Tensor | None = None,
    ) -> Picks:
        """Request i has `rows[i]` consecutive rows. Without settings, all are greedy.

        A row's depth is the sum of its row of `visible`, [rows, any width] bool.
        """
        ...
