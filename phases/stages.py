"""What each phase plans, runs and commits. No stage names its successor: the table does."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import attrs

from phases import decision
from phases.contract.lockstep import Terms
from phases.outcomes import (
    DecodeOutcome,
    DraftExtendOutcome,
    DraftOutcome,
    ExtendOutcome,
    IdleOutcome,
    Outcome,
    Pick,
    VerifyOutcome,
)
from phases.plans import (
    DecodePlan,
    DraftExtendPlan,
    DraftPlan,
    Entry,
    ExtendPlan,
    IdlePlan,
    Plan,
    Proposal,
    VerifyPlan,
)
from phases.requests import Change
from phases.scheduler import Scheduler
from phases.scheduling import reuse
from phases.scheduling.commit import commit, cut_short
from phases.table import Phase

P = TypeVar("P", bound=Plan)
O = TypeVar("O", bound=Outcome)  # noqa: E741

_log = logging.getLogger("specphase")


class Stage(ABC, Generic[P, O]):
    plan_type: type[P]
    outcome_type: type[O]

    @abstractmethod
    def plan(self, scheduler: Scheduler) -> P: ...

    def hold_to(self, plan: P, terms: Terms) -> P:
        """Among several ranks: the plan as their agreement has it."""
        return plan

    def run(self, executor: Any, plan: P) -> O:
        """Call the executor's method that is named after the phase."""
        outcome: O = getattr(executor, plan.phase.lower())(plan)
        return outcome

    def runs_ahead(self, scheduler: Scheduler, plan: P) -> bool:
        """Whether the next step, whichever it is, can be planned before this one's picks are read."""
        return False

    def commit(self, scheduler: Scheduler, plan: P, outcome: O, picks: Sequence[Pick]) -> None:
        now = scheduler.clock()
        for entry, pick in zip(plan.picking, picks, strict=True):
            if request := scheduler.active.get(entry.request):
                scheduler.emit(commit(request, pick, scheduler.config.eos_token_ids, now))
                reuse.offer_pages(scheduler, request, len(request.tokens) - 1)

    def fail(self, scheduler: Scheduler, plan: P, error: str) -> None:
        for request, _ in scheduler.live(plan):
            scheduler.emit(cut_short(request, scheduler.clock(), error))


class Idle(Stage[IdlePlan, IdleOutcome]):
    plan_type, outcome_type = IdlePlan, IdleOutcome

    def plan(self, scheduler: Scheduler) -> IdlePlan:
        return IdlePlan(**scheduler.sizes)


class Extend(Stage[ExtendPlan, ExtendOutcome]):
    plan_type, outcome_type = ExtendPlan, ExtendOutcome

    def plan(self, scheduler: Scheduler) -> ExtendPlan:
        scheduler.chunk_ran = True
        return ExtendPlan(entries=scheduler.prompt_chunk(), **scheduler.sizes)

    def hold_to(self, plan: ExtendPlan, terms: Terms) -> ExtendPlan:
        return attrs.evolve(plan, padding=terms.chunk)

    def commit(
        self, scheduler: Scheduler, plan: ExtendPlan, outcome: ExtendOutcome, picks: Sequence[Pick]
    ) -> None:
        for request, entry in scheduler.live(plan):
            request.prefilled = entry.end
            if entry.end == len(request.tokens):
                request.change(Change.PREFILLED)
            else:
                reuse.offer_pages(scheduler, request, entry.end)
        super().commit(scheduler, plan, outcome, picks)


class _Round(Stage[P, O]):
    def hold_to(self, plan: P, terms: Terms) -> P:
        return attrs.evolve(plan, padding=terms.round)


class Decode(_Round[DecodePlan, DecodeOutcome]):
    plan_type, outcome_type = DecodePlan, DecodeOutcome

    def plan(self, scheduler: Scheduler) -> DecodePlan:
        scheduler.chunk_ran, scheduler.proposal = False, None
        unread = 1 if scheduler.in_flight else 0
        entries = tuple(scheduler.entry(r, r.kv_len + unread, 1) for r in scheduler.running)
        return DecodePlan(entries=entries, carry=scheduler.carry, **scheduler.sizes)

    def runs_ahead(self, scheduler: Scheduler, plan: DecodePlan) -> bool:
        """Each request grows by exactly one token, so the next decode's lengths are known. Reserve for it."""
        requests = [request for request, _ in scheduler.live(plan)]
        wants_features = plan.feature_size and any(map(scheduler.draft_room, requests))
        if not requests or wants_features or decision.orders(scheduler):
            return False
        return all(
            len(request.tokens) + 1 < request.limit
            and not request.params.has_stateful_processor
            and scheduler.ledger.resize(request.id, len(request.tokens) + 1)
            for request in requests
        )

    def commit(
        self, scheduler: Scheduler, plan: DecodePlan, outcome: DecodeOutcome, picks: Sequence[Pick]
    ) -> None:
        for request, _ in scheduler.live(plan):
            decision.learn_acceptance(scheduler, request)
        super().commit(scheduler, plan, outcome, picks)


class Verify(_Round[VerifyPlan, VerifyOutcome]):
    plan_type, outcome_type = VerifyPlan, VerifyOutcome

    def plan(self, scheduler: Scheduler) -> VerifyPlan:
        proposal = scheduler.proposal or Proposal({})
        scheduler.chunk_ran, scheduler.proposal = False, None
        entries = (scheduler.entry(r, r.kv_len, 1 + proposal.counts.get(r.id, 0)) for r in scheduler.running)
        depth = scheduler.shape.max_draft_len
        return VerifyPlan(entries=tuple(entries), proposal=proposal, max_draft_len=depth, **scheduler.sizes)

    def runs_ahead(self, scheduler: Scheduler, plan: VerifyPlan) -> bool:
        """The accepted tokens then count as features waiting, which leads to `DRAFT_EXTEND`."""
        drafter = scheduler.capabilities.drafter
        return drafter is not None and drafter.supports_overlap and plan.runtime_draft_len > 0

    def commit(
        self, scheduler: Scheduler, plan: VerifyPlan, outcome: VerifyOutcome, picks: Sequence[Pick]
    ) -> None:
        for entry, nodes, pick in zip(plan.entries, plan.draft_lens, picks, strict=True):
            if request := scheduler.active.get(entry.request):
                if nodes:
                    request.drafts[len(request.runs)] = (
                        plan.proposal.sources.get(request.id, "drafter"),
                        nodes,
                    )
                depth, expected = min(nodes, plan.max_draft_len), plan.proposal.expected.get(request.id)
                decision.learn_acceptance(scheduler, request, len(pick.path), depth, expected)
                # A head's drafts ran on its own features, and must be rewritten from the target's.
                cached = 0 if plan.feature_size else plan.proposal.cached.get(request.id, 0)
                request.drafter_len += sum(node == slot for slot, node in enumerate(pick.path[:cached]))
        super().commit(scheduler, plan, outcome, picks)


class _DrafterStage(Stage[P, O]):
    def fail(self, scheduler: Scheduler, plan: P, error: str) -> None:
        """Output never depends on the drafter, so the requests carry on without it."""
        _log.warning("the drafter failed, and %d request(s) go on without it: %s", plan.batch, error)
        for request, _ in scheduler.live(plan):
            request.drafter_failed = True


class Draft(_DrafterStage[DraftPlan, DraftOutcome]):
    plan_type, outcome_type = DraftPlan, DraftOutcome

    def plan(self, scheduler: Scheduler) -> DraftPlan:
        entries, orders, ledger = [], [], scheduler.ledger
        for number, order in decision.orders(scheduler, priced=True).items():
            request, length = scheduler.active[number], len(scheduler.active[number].tokens)
            # Older requests may just have taken the pages that this order counted on.
            if nodes := min(order.nodes, scheduler.draft_budget(request)):
                reach = min(ledger.max_slots(number), scheduler.draft_context)
                scratch = min(scheduler.shape.scratch_slots(nodes), reach - length)
                ledger.resize(number, length + max(nodes + 1, scratch))
                entries.append(scheduler.entry(request, length, nodes))
                orders.append(attrs.evolve(order, nodes=nodes, scratch=scratch))
        return DraftPlan(
            entries=tuple(entries), orders=tuple(orders), shape=scheduler.shape, **scheduler.sizes
        )

    def hold_to(self, plan: DraftPlan, terms: Terms) -> DraftPlan:
        orders = tuple(decision.no_deeper(order, terms.depth, plan.shape) for order in plan.orders)
        entries = (attrs.evolve(e, rows=order.nodes) for e, order in zip(plan.entries, orders, strict=True))
        return attrs.evolve(plan, entries=tuple(entries), orders=orders)

    def commit(
        self, scheduler: Scheduler, plan: DraftPlan, outcome: DraftOutcome, picks: Sequence[Pick]
    ) -> None:
        scheduler.proposal = outcome.proposal


class DraftExtend(_DrafterStage[DraftExtendPlan, DraftExtendOutcome]):
    plan_type, outcome_type = DraftExtendPlan, DraftExtendOutcome

    def plan(self, scheduler: Scheduler) -> DraftExtendPlan:
        if isinstance(scheduler.in_flight, VerifyPlan):
            entries = _longest_paths(scheduler, scheduler.in_flight)
        elif scheduler.feature_size:
            # The first token has no feature before it.
            starts = ((request, max(request.drafter_len, 1)) for request in scheduler.with_features())
            entries = tuple(scheduler.entry(r, start, r.kv_len + 1 - start) for r, start in starts)
        else:
            drafters = (scheduler.active[request] for request in decision.orders(scheduler))
            entries = scheduler.chunk([(r, r.drafter_len) for r in drafters if scheduler.is_behind(r)])
        return DraftExtendPlan(entries=entries, carry=scheduler.carry, **scheduler.sizes)

    def commit(
        self, scheduler: Scheduler, plan: DraftExtendPlan, outcome: DraftExtendOutcome, picks: Sequence[Pick]
    ) -> None:
        for request, entry in scheduler.live(plan):
            request.drafter_len = min(entry.end, len(request.tokens))
            reuse.offer_pages(scheduler, request, request.kv_len)


def _longest_paths(scheduler: Scheduler, verify: VerifyPlan) -> tuple[Entry, ...]:
    """Rows for whatever the step in flight accepts, from the lengths before it."""
    return tuple(
        scheduler.entry(request, len(request.tokens), min(entry.rows, 1 + verify.max_draft_len))
        for request, entry in scheduler.live(verify)
        if entry.rows > 1 or (verify.feature_size and scheduler.draft_room(request))
    )


STAGES: Mapping[str, Stage[Any, Any]] = {
    Phase.IDLE: Idle(),
    Phase.EXTEND: Extend(),
    Phase.DECODE: Decode(),
    Phase.DRAFT: Draft(),
    Phase.VERIFY: Verify(),
    Phase.DRAFT_EXTEND: DraftExtend(),
}
