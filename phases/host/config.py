"""A `Config` holds the loop's settings."""

from collections.abc import Iterable, Mapping

import attrs

from phases.errors import InvalidInputError
from phases.host.shapes import MAX_DRAFT_TOKENS, Chain, DraftShape
from phases.host.validation import real_number, whole_number

CACHED_WINDOWS = 4  # Even beside a full batch, a group's pool has room to cache this many windows.


def _token_set(ids: Iterable[int]) -> frozenset[int]:
    return frozenset(ids)


def _draft_rows(shape: DraftShape) -> int:
    """Return the most rows that a request's draft has in a verify, or in all the drafter's levels."""
    nodes = max(shape.max_total_draft_tokens, shape.max_draft_len)
    return max(1 + nodes, shape.scratch_slots(nodes))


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

    # The rest concerns only models with recurrent states or page groups.
    saved_states: int = 16  # The prefix cache keeps at most this many states of each model.
    save_interval: int = 64  # A reply's state is saved after every so many tokens, rounded up to pages.
    resume_margin: int = 16  # A chat template may rewrite this many of a text's last tokens in the next turn.
    window_requests: int | None = None  # A group's pool has room for this many requests that fill the window.
    max_draft_rows: int | None = None  # The executor has room for this many, and no shape may need more.

    raise_drafter_errors: bool = False  # The step in which a drafter fails raises its exception.

    def __attrs_post_init__(self) -> None:
        whole_number("max_context", self.max_context, 2)
        for name in ("page_size", "pages", "max_batch", "chunk_tokens", "resume_margin"):
            whole_number(name, getattr(self, name), 1)
        whole_number("saved_states", self.saved_states, 0)
        whole_number("save_interval", self.save_interval, 2)  # A draft needs room for its root and a node.
        if self.window_requests is not None:
            whole_number("window_requests", self.window_requests, 1)
        if self.max_slowdown is not None:
            real_number("max_slowdown", self.max_slowdown, 1, 1e6)
        if not isinstance(self.shape, DraftShape):
            raise InvalidInputError(
                f"shape must be a Chain, StaticTree or DynamicTree, not {self.shape!r:.40}"
            )
        if self.max_draft_rows is not None and self.max_draft_rows < _draft_rows(self.shape):
            raise InvalidInputError(
                f"the shape needs {_draft_rows(self.shape)} rows, but states and windows have room for "
                f"{self.max_draft_rows}: start with the largest shape"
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

    @property
    def draft_rows(self) -> int:
        return self.max_draft_rows or _draft_rows(self.shape)

    @property
    def max_rows(self) -> int:
        """Return the most rows that one request has in a step."""
        return max(self.chunk_tokens, self.draft_rows)

    @property
    def state_slots(self) -> int:
        """Count a recurrent model's slots. Like pages, they count from 1."""
        return self.max_batch + (self.saved_states if self.prefix_cache else 0)

    def window_reach(self, window: int) -> int:
        """Count the earlier pages in which the first row of a page sees keys."""
        return -(-(window - 1) // self.page_size)

    def window_pages_held(self, window: int) -> int:
        """Return the most pages that a request holds in a window's group.

        They reach from the window before the margin to the end of a step. That step may follow one in flight,
        and a drafter's may start a token later than the target's.
        """
        tokens = self.page_size - 1 + self.resume_margin + self.max_rows + 2
        return self.window_reach(window) + -(-tokens // self.page_size)

    def window_pool_pages(self, window: int) -> int:
        requests = self.window_requests or self.max_batch + (CACHED_WINDOWS if self.prefix_cache else 0)
        return min(self.pages, requests * self.window_pages_held(window))
