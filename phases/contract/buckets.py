"""A back end pads its forwards to fixed shapes, so that it can replay recorded graphs."""

from collections.abc import Mapping, Sequence

import attrs

from phases.contract.lockstep import Load
from phases.host.shapes import DraftShape
from phases.machine.rows import Phase


@attrs.frozen
class Bucket:
    requests: int
    width: int  # Each request has this many rows.

    @property
    def rows(self) -> int:
        return self.requests * self.width


@attrs.frozen
class Buckets:
    batch_sizes: tuple[int, ...] = ()  # They are in ascending order.
    widths: Mapping[str, int] = attrs.field(factory=dict)  # A phase without a width is never padded.

    @classmethod
    def covering(cls, batch_sizes: Sequence[int], shape: DraftShape | None) -> "Buckets":
        """Give each phase of a round one width: the widest that `shape` needs."""
        widths: dict[str, int] = {Phase.DECODE: 1}
        if shape is not None:
            widths[Phase.DRAFT] = shape.widest_frontier
            widths[Phase.VERIFY] = 1 + shape.max_total_draft_tokens
            widths[Phase.DRAFT_EXTEND] = 1 + shape.max_draft_len
        return cls(tuple(sorted(set(batch_sizes))), widths)

    def fit(self, phase: str, load: Load) -> Bucket | None:
        """Return the smallest bucket that holds the forward, if any does."""
        width = self.widths.get(phase, 0)
        if not 0 < load.width <= width:
            return None
        return next((Bucket(size, width) for size in self.batch_sizes if size >= load.requests), None)
