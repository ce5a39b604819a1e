"""A view is one rank as the models see it. Lengths come from the events, and pages from the ledger."""

import math
from collections.abc import Callable

import attrs

from phases.fuzz.outputs import Expectation
from phases.host.config import Config
from phases.host.shapes import MAX_DRAFT_TOKENS, DraftShape
from phases.plans import DecodePlan
from phases.protocol import Capabilities, DrafterCapabilities
from phases.scheduler import Scheduler

# The manual promises these floors to the row budget.
_FEWEST_ROWS, _SHORTEST_SECONDS = 16, 0.03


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

    def has_features(self, request: Expectation) -> bool:
        """The features of all computed tokens let a head cover one token more than those."""
        return self.feeds_a_head(request) and request.computed > 0 and request.drafter_len <= request.computed

    def row_budget(self, extra_seconds: Callable[[int], float], most: int) -> int:
        """Return the most rows whose extra time keeps a step within `max_slowdown` plain decodes."""
        plain = self.scheduler.costs.target(len(self.running))
        if self.config.max_slowdown is None or not plain:
            return most
        allowed = max(self.config.max_slowdown * plain, _SHORTEST_SECONDS)
        rows = min(most, _FEWEST_ROWS)
        while rows < most and plain + extra_seconds(rows + 1) <= allowed:
            rows += 1
        return rows
