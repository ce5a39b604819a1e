"""A `Config` holds the loop's settings."""

from collections.abc import Iterable, Mapping

import attrs

from phases.errors import InvalidInputError
from phases.host.shapes import MAX_DRAFT_TOKENS, Chain, DraftShape
from phases.host.validation import real_number, whole_number


def _token_set(ids: Iterable[int]) -> frozenset[int]:
    return frozenset(ids)


@attrs.frozen(kw_only=True)
class Config:
    max_context: int
    pages: int
    page_size: int = 16
    max_batch: int = 8
    chunk_tokens: int = 256  # One forward takes at most this many prompt tokens.
    # While requests run, a step with prompt rows may take this many times as long as their plain decode.
    max_slowdown: float | None = None
    shape: DraftShape = attrs.field(factory=lambda: Chain(5))
    adapt: bool = False  # The planner chooses each draft, and `shape` is only the largest.
    # Batches of up to each size draft to the given depth. Larger batches do not speculate.
    draft_len_schedule: Mapping[int, int] | None = attrs.field(default=None, hash=False)
    overlap: bool = False
    mixed: bool = False  # A prompt chunk shares the forward of the running requests' round.
    prefix_cache: bool = False  # Full pages outlive their request, for later ones with the same beginning.
    eos_token_ids: frozenset[int] = attrs.field(default=frozenset(), converter=_token_set)

    def __attrs_post_init__(self) -> None:
        whole_number("max_context", self.max_context, 2)
        for name in ("page_size", "pages", "max_batch", "chunk_tokens"):
            whole_number(name, getattr(self, name), 1)
        if self.max_slowdown is not None:
            real_number("max_slowdown", self.max_slowdown, 1, 1e6)
        if not isinstance(self.shape, DraftShape):
            raise InvalidInputError(
                f"shape must be a Chain, StaticTree or DynamicTree, not {self.shape!r:.40}"
            )
        if not isinstance(self.draft_len_schedule, Mapping | None):
            raise InvalidInputError(
                "draft_len_schedule must map batch sizes to depths, such as {4: 5, 16: 2}"
            )
        for size, depth in (self.draft_len_schedule or {}).items():
            whole_number("a batch size in draft_len_schedule", size, 1)
            whole_number("a depth in draft_len_schedule", depth, 0, MAX_DRAFT_TOKENS)

    def scheduled_depth(self, batch: int) -> int:
        if not self.draft_len_schedule:
            return MAX_DRAFT_TOKENS
        fitting = [size for size in self.draft_len_schedule if size >= batch]
        return self.draft_len_schedule[min(fitting)] if fitting else 0

    @property
    def measures_costs(self) -> bool:
        return self.adapt or self.max_slowdown is not None

    @property
    def kv_tokens(self) -> int:
        return self.pages * self.page_size
