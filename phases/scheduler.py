"""The scheduler holds one rank's requests and pages. It admits, preempts and reclaims."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs

from phases.estimates.acceptance import Acceptance
from phases.estimates.costs import Costs, DrafterKind
from phases.host.config import Config
from phases.host.results import Event
from phases.host.shapes import MAX_DRAFT_TOKENS, DraftShape
from phases.kv.ledger import Ledger
from phases.kv.model_memory import ModelMemory
from phases.planner import Choice
from phases.plans import DecodePlan, Entry, Handle, Plan, Prefix, Proposal
from phases.protocol import Capabilities, DrafterCapabilities
from phases.requests import Change, Request, State
from phases.scheduling.commit import cut_short
from phases.scheduling.resume_points import ResumePoints
from phases.scheduling.reuse import Reuse

_NO_DRAFTER = DrafterCapabilities()


@attrs.define
class Scheduler:
    config: Config
    capabilities: Capabilities
    clock: Callable[[], float]
    ledger: Ledger = attrs.field()
    shape: DraftShape = attrs.field()  # It follows the configured shape as far as the drafter can.
    reuse: Reuse = attrs.field()

    # Both are oldest first, and every active request is older than every waiting one.
    waiting: OrderedDict[int, Request] = attrs.field(factory=OrderedDict)
    active: dict[int, Request] = attrs.field(factory=dict)

    # These say how far the round has got, and `end_round` clears them.
    choice: Choice | None = None
    chunk_ran: bool = False
    catch_up_ran: bool = False
    proposal: Proposal | None = None

    agreed_depth: int = MAX_DRAFT_TOKENS  # No rank drafts deeper in the step that is being planned.
    carry: Handle = None  # The last target forward left this on the device.
    in_flight: Plan | None = None  # It is launched, but the host has not read its picks.
    costs: Costs = attrs.field()
    acceptance: Acceptance = attrs.field(factory=Acceptance)  # A new request starts from this average.
    events: list[Event] = attrs.field(factory=list)  # The host has yet to be given these.

    @ledger.default
    def _empty_ledger(self) -> Ledger:
        models = self.capabilities, self.drafter
        target, drafter = (ModelMemory.of(self.config, m.windows, recurrent=m.recurrent) for m in models)
        return Ledger(self.config.pages, self.config.page_size, target, drafter)

    @shape.default
    def _drafted_shape(self) -> DraftShape:
        drafter, shape = self.capabilities.drafter, self.config.shape
        return drafter.drafted_shape(shape) if drafter else shape

    @reuse.default
    def _configured_reuse(self) -> Reuse:
        in_pages, lookahead = self.drafter.state_in_pages, 1 if self.drafter.needs_every_feature else 0
        return Reuse(self.config.prefix_cache, in_pages, lookahead, ResumePoints(self.config))

    @costs.default
    def _unmeasured_costs(self) -> Costs:
        drafter = self.drafter
        drafts_apart = drafter.block_rows > 0 or drafter.reads_target_kv
        kind = DrafterKind(drafter.needs_target_features, drafts_apart, drafter.block_rows)
        return Costs(kind=kind, buckets=self.capabilities.buckets)

    @property
    def drafter(self) -> DrafterCapabilities:
        """Without a drafter, nothing is needed or supported."""
        return self.capabilities.drafter or _NO_DRAFTER

    @property
    def running(self) -> list[Request]:
        return [request for request in self.active.values() if request.running]

    @property
    def prefilling(self) -> list[Request]:
        return [request for request in self.active.values() if request.state is State.PREFILLING]

    @property
    def sizes(self) -> dict[str, Any]:
        """Return the arguments that every plan takes."""
        return {"vocab_size": self.capabilities.vocab_size, "feature_size": self.feature_size}

    @property
    def feature_size(self) -> int:
        drafter = self.capabilities.drafter
        return drafter.feature_size if drafter else 0

    @property
    def drafter_reads_target_kv(self) -> bool:
        return self.drafter.reads_target_kv

    @property
    def draft_context(self) -> int:
        drafter, context = self.capabilities.drafter, self.config.max_context
        return min(context, drafter.max_context or context) if drafter else context

    @property
    def scheduled_depth(self) -> int:
        """A rank with no running request puts no limit on the others."""
        batch = len(self.running)
        return self.config.scheduled_depth(batch) if batch else MAX_DRAFT_TOKENS

    def length(self, request: Request) -> int:
        """Count the request's tokens, with the one that a decode in flight is known to add."""
        return len(request.tokens) + (request.running and isinstance(self.in_flight, DecodePlan))

    def entry(self, request: Request, start: int, rows: int, memory: ModelMemory | None = None) -> Entry:
        """Make an entry for the target, or for the model with this `memory`.

        It takes the window pages and the slot for a save that the rows need. Asking again takes no more.
        """
        memory, (page, offset) = memory or self.ledger.target, divmod(start, self.ledger.page_size)
        pages, tokens = self.ledger.pages(request.id), Prefix(request.tokens, len(request.tokens))
        windows = memory.cover(request.id, min(len(pages), self.ledger.pages_for(start + rows)))
        state = None
        if memory.states:
            save = self.reuse.points.next_save(request, start) == start
            state = memory.states.use_at(request.id, None if offset else page, save=save)
        fixed = request.prompt_len, request.params, request.seed
        return Entry(request.id, start, rows, pages, tokens, *fixed, windows, state)

    def rows_before_save(self, request: Request, start: int, memory: ModelMemory) -> int:
        """A step ends where a state is to be saved, so that a save is a plain copy of the slot."""
        save = self.reuse.points.next_save(request, start + 1) if memory.states else None
        return request.limit if save is None else save - start

    def live(self, plan: Plan) -> Iterator[tuple[Request, Entry]]:
        """Yield the plan's requests that have not ended since it was made."""
        return ((self.active[e.request], e) for e in plan.entries if e.request in self.active)

    def draft_room(self, request: Request) -> int:
        """Count the draft nodes that the token limit and both contexts leave. Once this is 0, it stays 0.

        A draft of n nodes can yield n + 1 tokens, and overlap writes drafter KV for all of them.
        """
        drafter = self.capabilities.drafter
        if drafter is None or not request.params.may_speculate or request.drafter_failed:
            return 0
        limit = min(request.limit, self.draft_context)
        return max(0, min(self.shape.max_total_draft_tokens, limit - len(request.tokens) - 1))

    def is_behind(self, request: Request) -> bool:
        drafter = self.capabilities.drafter
        stateful = drafter is not None and (drafter.keeps_state or drafter.needs_target_features)
        return stateful and request.drafter_len < len(request.tokens) and self.draft_room(request) > 0

    def with_features(self) -> list[Request]:
        """List the requests with target features that the drafter has yet to take."""
        if not self.feature_size:
            return []
        requests = self.running if self.drafter.reads_target_kv else self.active.values()
        return [r for r in requests if max(r.drafter_len, 1) <= r.kv_len and self.draft_room(r)]

    def end_round(self) -> None:
        self.choice = self.proposal = None
        self.chunk_ran = self.catch_up_ran = False

    def make_room(self) -> list[int]:
        """Give each active request a slot for its newest token, and return those preempted for that.

        The youngest go first, so the oldest always makes progress.
        """
        preempted = []
        for request in list(self.active.values()):
            while request.id in self.active and not self._covers(request):
                victim = next(reversed(self.active.values()))
                self.waiting[victim.id] = victim
                self.waiting.move_to_end(victim.id, last=False)
                victim.change(Change.PREEMPT)
                victim.prefilled = victim.drafter_len = 0
                victim.preemptions += 1
                self.ledger.resize(victim.id, 0)
                del self.active[victim.id]
                preempted.append(victim.id)
        return preempted

    def admit(self) -> None:
        """Requests are admitted in order of arrival, so that a long prompt is not starved by short ones."""
        while self.waiting and len(self.active) < self.config.max_batch:
            request = next(iter(self.waiting.values()))
            if not self._take_pages(request):
                break
            self.active[request.id] = request
            del self.waiting[request.id]
            request.change(Change.ADMIT)
            if request.admitted_at is None:
                request.admitted_at = self.clock()

    def reclaim(self, owners: Iterable[int]) -> list[int]:
        """Release those of the owners' pages that nothing needs, and return the ended ones that held some."""
        busy = {entry.request for entry in self.in_flight.entries} if self.in_flight else set()
        counts = self.proposal.counts if self.proposal else {}
        ended = []
        for owner in [owner for owner in owners if owner in self.ledger.held and owner not in busy]:
            if request := self.active.get(owner):
                nodes = counts.get(owner, 0)
                needed = len(request.tokens) + (nodes + 1 if nodes else 0)
                if not self.ledger.missing_pages(owner, needed):
                    self.ledger.resize(owner, needed)
            else:
                self.ledger.resize(owner, 0)
                ended.append(owner)
        return ended

    def emit(self, event: Event) -> None:
        self.events.append(event)
        if event.result is not None:
            self.active.pop(event.request_id, None)
            self.waiting.pop(event.request_id, None)

    def start_over(self) -> set[int]:
        """Abort the active requests and empty the pool. Return whoever may have had pages."""
        reported = {event.request_id for event in self.events if event.result}
        owners = {*self.ledger.held, *self.active, *reported}
        ended = (request for request in self.waiting.values() if request.state is State.FINISHED)
        for request in [*self.active.values(), *ended]:
            if request.id not in reported:
                self.events.append(cut_short(request, self.clock()))
            self.waiting.pop(request.id, None)
        self.active.clear()
        self.ledger.clear()
        self.carry = self.in_flight = None
        self.end_round()
        return owners

    def offer_pages(self, request: Request, kv_len: int) -> None:
        """A step has brought the request to `kv_len`. Offer what it filled, and free what it passed."""
        self.reuse.offer_pages(self.ledger, request, kv_len)
        self.reuse.move_on(self.ledger, request, kv_len)

    def _take_pages(self, request: Request) -> bool:
        needs_drafter_kv = self.drafter.needs_every_feature and self.draft_room(request) > 0
        if self.reuse.is_being_computed(
            self.ledger, request, [*self.prefilling, *self.with_features()], needs_drafter_kv=needs_drafter_kv
        ):
            return False
        return self.reuse.take_pages(self.ledger, request, needs_drafter_kv=needs_drafter_kv)

    def _covers(self, request: Request) -> bool:
        slots = self.length(request)
        return not self.ledger.missing_pages(request.id, slots) or self.ledger.resize(request.id, slots)
