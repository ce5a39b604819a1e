"""One rank's requests and pages: admission, preemption, and the facts that follow from them."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from phases import decision
from phases.contract.lockstep import Load, Terms
from phases.estimates.acceptance import Acceptance
from phases.estimates.costs import Costs
from phases.guards import Facts
from phases.host.config import Config
from phases.host.results import Event
from phases.host.shapes import MAX_DRAFT_TOKENS, DraftShape
from phases.kv.ledger import Ledger
from phases.plans import Entry, Handle, Plan, Prefix, Proposal, VerifyPlan
from phases.protocol import Capabilities
from phases.requests import Change, Request, State
from phases.scheduling import reuse


@attrs.define
class Scheduler:
    config: Config
    capabilities: Capabilities
    clock: Callable[[], float]
    ledger: Ledger = attrs.field()
    shape: DraftShape = attrs.field()  # The configured shape, as far as the drafter can follow it.

    # Both are oldest first, and every active request is older than every waiting one.
    waiting: deque[Request] = attrs.field(factory=deque)
    active: dict[int, Request] = attrs.field(factory=dict)

    proposal: Proposal | None = None  # From `DRAFT`, until the next target forward is planned.
    carry: Handle = None  # From the last target forward.
    in_flight: Plan | None = None  # Launched, but the host has not read its picks.
    chunk_ran: bool = False
    costs: Costs = attrs.field(factory=Costs)
    acceptance: Acceptance = attrs.field(factory=Acceptance)  # Of all requests: where a new one starts.
    events: list[Event] = attrs.field(factory=list)  # Not yet handed to the host.

    @ledger.default
    def _empty_ledger(self) -> Ledger:
        return Ledger(self.config.pages, self.config.page_size)

    @shape.default
    def _drafted_shape(self) -> DraftShape:
        drafter, shape = self.capabilities.drafter, self.config.shape
        return drafter.drafted_shape(shape) if drafter else shape

    @property
    def running(self) -> list[Request]:
        return [request for request in self.active.values() if request.running]

    @property
    def prefilling(self) -> list[Request]:
        return [request for request in self.active.values() if request.state is State.PREFILLING]

    @property
    def sizes(self) -> dict[str, Any]:
        """The arguments that every plan takes."""
        return {"vocab_size": self.capabilities.vocab_size, "feature_size": self.feature_size}

    @property
    def feature_size(self) -> int:
        drafter = self.capabilities.drafter
        return drafter.feature_size if drafter else 0

    @property
    def draft_context(self) -> int:
        drafter, context = self.capabilities.drafter, self.config.max_context
        return min(context, drafter.max_context or context) if drafter else context

    def entry(self, request: Request, start: int, rows: int) -> Entry:
        pages, tokens = self.ledger.pages(request.id), Prefix(request.tokens, len(request.tokens))
        return Entry(request.id, start, rows, pages, tokens, request.prompt_len, request.params, request.seed)

    def live(self, plan: Plan) -> Iterator[tuple[Request, Entry]]:
        """The plan's requests that have not ended since it was made."""
        return ((self.active[e.request], e) for e in plan.entries if e.request in self.active)

    def draft_room(self, request: Request) -> int:
        """The nodes that the token limit and both contexts leave. Once this is 0, it stays 0.

        A draft of n nodes can yield n + 1 tokens, and overlap writes drafter KV for all of them.
        """
        drafter = self.capabilities.drafter
        if drafter is None or not request.params.may_speculate or request.drafter_failed:
            return 0
        limit = min(request.limit, self.draft_context)
        return max(0, min(self.shape.max_total_draft_tokens, limit - len(request.tokens) - 1))

    def draft_budget(self, request: Request) -> int:
        """`draft_room`, within the pages that are free now."""
        room = self.draft_room(request)
        return room and max(0, min(room, self.ledger.max_slots(request.id) - len(request.tokens) - 1))

    def is_behind(self, request: Request) -> bool:
        drafter = self.capabilities.drafter
        stateful = drafter is not None and (drafter.keeps_state or drafter.needs_target_features)
        return stateful and request.drafter_len < len(request.tokens) and self.draft_room(request) > 0

    def with_features(self) -> list[Request]:
        """Requests with target features that the drafter has yet to take."""
        requests = self.active.values() if self.feature_size else ()
        return [r for r in requests if max(r.drafter_len, 1) <= r.kv_len and self.draft_room(r)]

    def facts(self) -> Facts:
        running, orders = self.running, decision.orders(self)
        counts = self.proposal.counts if self.proposal else {}
        return Facts(
            features_waiting=isinstance(self.in_flight, VerifyPlan) or bool(self.with_features()),
            prompt_admitted=len(running) < len(self.active),
            chunk_ran=self.chunk_ran,
            running=bool(running),
            speculating=bool(orders),
            drafter_behind=any(self.is_behind(self.active[request]) for request in orders),
            proposed=any(counts.get(request.id) for request in running),
        )

    def terms(self, facts: Facts) -> Terms:
        """What this rank brings to an agreement with others."""
        running, counts = self.running, self.proposal.counts if self.proposal else {}
        return Terms(
            facts,
            depth=self.config.scheduled_depth(len(running)) if running else MAX_DRAFT_TOKENS,
            chunk=Load.of([entry.rows for entry in self.prompt_chunk()]),
            round=Load.of([1 + counts.get(request.id, 0) for request in running]),
        )

    def prompt_chunk(self) -> tuple[Entry, ...]:
        return self.chunk([(request, request.prefilled) for request in self.prefilling])

    def chunk(self, starts: Sequence[tuple[Request, int]]) -> tuple[Entry, ...]:
        """Up to one chunk of the requests' tokens, from each one's start, oldest request first."""
        entries, room = [], self.config.chunk_tokens
        for request, start in starts:
            if rows := min(room, len(request.tokens) - start):
                entries.append(self.entry(request, start, rows))
                room -= rows
        return tuple(entries)

    def make_room(self) -> list[int]:
        """Give each active request a slot for its newest token, and return those preempted for that.

        The youngest go first, so the oldest always makes progress.
        """
        preempted = []
        for request in list(self.active.values()):
            while request.id in self.active and not self._covers(request):
                _, victim = self.active.popitem()
                victim.change(Change.PREEMPT)
                victim.prefilled = victim.drafter_len = 0
                victim.preemptions += 1
                self.ledger.resize(victim.id, 0)
                self.waiting.appendleft(victim)
                preempted.append(victim.id)
        return preempted

    def admit(self) -> None:
        """In order of arrival, so that a long prompt is not starved by short ones."""
        while (
            self.waiting
            and len(self.active) < self.config.max_batch
            and reuse.take_pages(self, self.waiting[0])
        ):
            request = self.waiting.popleft()
            request.change(Change.ADMIT)
            if request.admitted_at is None:
                request.admitted_at = self.clock()
            self.active[request.id] = request

    def reclaim(self) -> list[int]:
        """Release the pages that nothing needs any more, and return the ended requests that held some."""
        busy = {entry.request for entry in self.in_flight.entries} if self.in_flight else set()
        counts = self.proposal.counts if self.proposal else {}
        ended = []
        for owner in [owner for owner in self.ledger.held if owner not in busy]:
            if request := self.active.get(owner):
                nodes = counts.get(owner, 0)
                needed = len(request.tokens) + (nodes + 1 if nodes else 0)
                if needed <= len(self.ledger.pages(owner)) * self.ledger.page_size:
                    self.ledger.resize(owner, needed)
            else:
                self.ledger.resize(owner, 0)
                ended.append(owner)
        return ended

    def emit(self, event: Event) -> None:
        self.events.append(event)
        if event.result is not None:
            self.active.pop(event.request_id, None)

    def _covers(self, request: Request) -> bool:
        held = len(self.ledger.pages(request.id)) * self.ledger.page_size
        return held >= len(request.tokens) or self.ledger.resize(request.id, len(request.tokens))
