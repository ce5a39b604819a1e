"""Decides which shapes have CUDA graphs, and counts the forwards that did and did not use one."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence

import attrs

from phases.contract.buckets import Buckets
from phases.host.shapes import DraftShape

BATCH_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
MAX_ROWS = 2048  # A larger forward hides its own launches.


@attrs.define
class Graphs:
    buckets: Buckets = attrs.field(factory=Buckets)
    may_capture: bool = False
    replayed: Counter[str] = attrs.field(factory=Counter)
    eager: Counter[str] = attrs.field(factory=Counter)

    @contextlib.contextmanager
    def capturing(
        self, shape: DraftShape | None, max_batch: int, narrower: Sequence[DraftShape] = ()
    ) -> Iterator[Sequence[int]]:
        """Gives batch sizes, largest first, so that later graphs fit into the memory of the first one."""
        width = 1 if shape is None else 1 + shape.max_total_draft_tokens
        sizes = (min(size, max_batch) for size in BATCH_SIZES)
        fitting = [size for size in sizes if 0 < size * width <= MAX_ROWS]
        self.buckets = Buckets.covering(fitting, shape, narrower)
        self.may_capture = True
        try:
            yield self.buckets.batch_sizes[::-1]
        finally:
            self.may_capture = False
            self.replayed.clear()
            self.eager.clear()
