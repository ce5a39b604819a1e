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
    # Each phase has its widths in ascending order. A phase without any is never padded.
    widths: Mapping[str, tuple[int, ...]] = attrs.field(factory=dict, hash=False)

    @classmethod
    def covering(
        cls, batch_sizes: Sequence[int], shape: DraftShape | None, narrower: Sequence[DraftShape] = ()
    ) -> "Buckets":
        """Give each phase of a round the width that `shape` needs, and those that the `narrower` need."""
        widths = {Phase.DECODE: {1}}
        if shape is not None:
            shapes = shape, *narrower
            widths[Phase.DRAFT] = {own.widest_frontier for own in shapes}
            widths[Phase.VERIFY] = {1 + own.max_total_draft_tokens for own in shapes}
            widths[Phase.DRAFT_EXTEND] = {1 + own.max_draft_len for own in shapes}
        ordered: dict[str, tuple[int, ...]] = {phase: tuple(sorted(own)) for phase, own in widths.items()}
        return cls(tuple(sorted(set(batch_sizes))), ordered)

    def batch_size(self, requests: int) -> int | None:
        """Return the smallest batch size that holds so many requests, if any does."""
        return next((size for size in self.batch_sizes if size >= requests > 0), None)

    def fit(self, phase: str, load: Load) -> Bucket | None:
        """Return the smallest bucket that holds the forward, if any does."""
        width = next((width for width in self.widths.get(phase, ()) if width >= load.width > 0), None)
        size = self.batch_size(load.requests)
        return Bucket(size, width) if size and width else None

    def rows(self, phase: str, load: Load) -> int:
        """Count the rows that the forward runs, with its filler."""
        return (self.fit(phase, load) or load).rows
