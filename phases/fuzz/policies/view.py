"""A view is one rank as the models see it. Lengths come from the events, and pages from the ledger."""

import math
from collections.abc import Callable, Iterable

import attrs

from phases.fuzz.outputs import Expectation
from phases.host.config import Config
from phases.host.shapes import MAX_DRAFT_TOKENS, DraftShape
from phases.plans import DecodePlan
from phases.protocol import Capabilities, DrafterCapabilities
from phases.scheduler import Scheduler

# The manual promises these floors to the row budget.
_FEWEST_ROWS, _SHORTEST_SECONDS = 16, 0.03

Content = tuple[str | None, tuple[int, ...]]  # It has the salt, and every token that a page's KV depends on.


@attrs.frozen
class View:
    config: Config
    capabilities: Capabilities
    scheduler: Scheduler
    requests: dict[int, Expectation]
    drafter: DrafterCapabilities = attrs.field(init=False)
    shape: DraftShape = attrs.field(init=False)

    @drafter.default
    def _drafter_or_blank(self) -> DrafterCapabilities:
        return self.capabilities.drafter or DrafterCapabilities()

    @shape.default
    def _drafted_shape(self) -> DraftShape:
        return self.drafter.drafted_shape(self.config.shape)

    @property
    def active(self) -> list[Expectation]:
        return [self.requests[number] for number in self.scheduler.active]

    @property
    def running(self) -> list[Expectation]:
        return [request for request in self.active if request.running]

    @property
    def held(self) -> set[int]:
        return set[int]().union(*self.scheduler.ledger.held.values())

    @property
    def draft_context(self) -> int:
        return min(self.config.max_context, self.drafter.max_context or self.config.max_context)

    @property
    def scheduled_depth(self) -> int:
        schedule, batch = self.config.draft_len_schedule, len(self.running)
        if not (schedule and batch):
            return MAX_DRAFT_TOKENS
        return next((schedule[size] for size in sorted(schedule) if size >= batch), 0)

    @property
    def lookahead(self) -> int:
        return 1 if self.drafter.feature_size and not self.drafter.reads_target_kv else 0

    @property
    def save_interval(self) -> int:
        return self.pages_for(self.config.save_interval) * self.config.page_size

    @property
    def can_always_save(self) -> bool:
        """A request holds two saved states at most, while it loads or fills them."""
        return self.config.saved_states >= 2 * self.config.max_batch

    @property
    def holdings(self) -> dict[int, int]:
        """Count the main pages of each request that has any."""
        return {request: len(table) for request, table in self.scheduler.ledger.held.items()}

    def content(self, request: Expectation, index: int) -> Content | None:
        """The last token is always computed, so a page that holds it cannot be shared."""
        end = (index + 1) * self.config.page_size
        if not self.config.prefix_cache or end >= request.length:
            return None
        return request.params.cache_salt, (*request.prompt, *request.tokens)[: end + self.lookahead]

    def windows_fit(self, holdings: Iterable[int]) -> bool:
        """Each window's pool keeps room for a request's main pages, as far as a window can need them."""
        config, counts = self.config, list(holdings)
        return all(
            sum(min(count, config.window_pages_held(w)) for count in counts) <= config.window_pool_pages(w)
            for w in (*self.capabilities.windows, *self.drafter.windows)
        )

    def before_margin(self, length: int) -> int:
        """Count the whole pages that end at least `resume_margin` tokens before `length`."""
        return max(0, (length - self.config.resume_margin) // self.config.page_size)

    def kept_points(self, request: Expectation) -> set[int]:
        """Later requests are likely to resume after these numbers of the request's pages."""
        return {request.junction, self.before_margin(len(request.prompt))}

    def saves_at(self, request: Expectation, position: int, length: int) -> bool:
        """Say whether a state is saved at a position, while the request has `length` tokens."""
        config, interval = self.config, self.save_interval
        if not (config.prefix_cache and config.saved_states and position) or position % config.page_size:
            return False
        in_reply = position >= max(len(request.prompt), length - interval) and not position % interval
        return in_reply or position // config.page_size in self.kept_points(request)

    def until_save(self, request: Expectation, start: int, rows: int, *, recurrent: bool) -> int:
        """Cut rows so that they do not run past a save."""
        cuts = range(1, rows if recurrent else 0)
        return next((cut for cut in cuts if self.saves_at(request, start + cut, request.length)), rows)

    def table(self, request: Expectation) -> tuple[int, ...]:
        return self.scheduler.ledger.held.get(request.id, ())

    def pages_for(self, slots: int) -> int:
        return math.ceil(slots / self.config.page_size)

    def slots(self, request: Expectation) -> int:
        """Count the request's tokens, with one that a decode in flight will add."""
        return request.length + (request.running and isinstance(self.scheduler.in_flight, DecodePlan))

    def limit(self, request: Expectation) -> int:
        wanted = len(request.prompt) + (request.params.max_tokens or self.config.max_context)
        return min(wanted, self.config.max_context, self.config.kv_tokens)

    def room(self, request: Expectation) -> int:
        """Count the draft nodes that, with the token after them, fit the request's limits."""
        if not self.capabilities.drafter or not request.params.may_speculate or request.drafter_failed:
            return 0
        return max(0, min(self.limit(request), self.draft_context) - request.length - 1)

    def backlog(self, request: Expectation) -> int:
        stateful = self.drafter.keeps_state or self.drafter.feature_size
        return request.length - request.drafter_len if stateful else 0

    def feeds_a_head(self, request: Expectation) -> bool:
        return bool(self.drafter.feature_size and self.room(request))

    def needs_head_kv(self, request: Expectation) -> bool:
        return self.feeds_a_head(request) and not self.drafter.reads_target_kv

    def has_features(self, request: Expectation) -> bool:
        """The features of all computed tokens let a head cover one token more than those."""
        if self.drafter.reads_target_kv and not request.running:
            return False
        return self.feeds_a_head(request) and request.computed > 0 and request.drafter_len <= request.computed

    def row_budget(self, extra_seconds: Callable[[int], float], most: int) -> int:
        """Return the most rows whose extra time keeps a step within `max_slowdown` plain decodes."""
        plain = self.scheduler.costs.decode(len(self.running))
        if self.config.max_slowdown is None or not plain:
            return most
        allowed = max(self.config.max_slowdown * plain, _SHORTEST_SECONDS)
        rows = min(most, _FEWEST_ROWS)
        while rows < most and plain + extra_seconds(rows + 1) <= allowed:
            rows += 1
        return rows
