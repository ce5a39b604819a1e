"""An executor reports what it really did in a step. The rules hold the report against the plan."""

from collections.abc import Mapping

import attrs

Shape = tuple[int, ...]


@attrs.frozen
class AttentionSettings:
    """These settings of a layer must be known before its attention can be planned."""

    scale: float
    window: int | None = None  # A row sees this many keys, its own included.
    soft_cap: float | None = None
    causal: bool = True  # Otherwise a row also sees its request's later rows, and there is no tree.


@attrs.frozen
class Attention:
    """Each forward has this attention metadata, after padding. Filler requests come last."""

    rows: tuple[int, ...]
    kv_lens: tuple[int, ...]  # They include this forward's rows.
    settings: tuple[AttentionSettings, ...]  # Each group of layers has one.


@attrs.frozen
class Forward:
    """A forward is one pass through a model."""

    kernel: str
    planned: Attention | None  # It is None when nothing was planned.
    ran: Attention
    filler_rows: int = 0
    filler_pages: frozenset[int] = frozenset()  # The filler rows' KV went here.
    # It is given if this model's weights differ from the executor's `weight_layout`.
    layout: str | None = None
    # A recurrent model gives the tokens that each request's state slot covered as the forward began.
    state_lens: tuple[int, ...] = ()


@attrs.frozen
class SeedKey:
    """A key names the noise of a request's first pick in a step. Each level below takes the next position."""

    request: int
    seed: int
    position: int


@attrs.frozen
class Report:
    buffers: Mapping[str, Shape] = attrs.field(factory=dict)  # These shapes leave out the padding.
    forwards: tuple[Forward, ...] = ()
    seed_keys: tuple[SeedKey, ...] = ()
