"""What an executor says it really did in a step. The rules hold this against the plan."""

from collections.abc import Mapping

import attrs

Shape = tuple[int, ...]


@attrs.frozen
class AttentionSettings:
    """What must be known of a layer before its attention can be planned."""

    scale: float
    window: int | None = None  # Keys that a row sees, its own included.
    soft_cap: float | None = None


@attrs.frozen
class Attention:
    """The attention metadata of one forward, after padding. Filler requests come last."""

    rows: tuple[int, ...]
    kv_lens: tuple[int, ...]  # With this forward's rows appended.
    settings: tuple[AttentionSettings, ...]  # One for each group of layers.


@attrs.frozen
class Forward:
    """One pass through a model."""

    kernel: str
    planned: Attention | None  # None when nothing was planned.
    ran: Attention
    filler_rows: int = 0
    filler_pages: frozenset[int] = frozenset()  # Where the filler rows' KV went.
    layout: str | None = None  # Of this model's weights, if not the executor's `weight_layout`.


@attrs.frozen
class SeedKey:
    """The noise behind a request's first pick of the step; each level below it takes the next position."""

    request: int
    seed: int
    position: int


@attrs.frozen
class Report:
    buffers: Mapping[str, Shape] = attrs.field(factory=dict)  # The real tensors, without padding.
    forwards: tuple[Forward, ...] = ()
    seed_keys: tuple[SeedKey, ...] = ()
