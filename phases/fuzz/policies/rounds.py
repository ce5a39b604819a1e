"""The model of a round says which facts hold before each step, and what the step's plan should be."""

import math
from collections.abc import Mapping, Sequence

import attrs

from phases.contract.lockstep import SyncInfo
from phases.fuzz.policies import budgets, planning
from phases.fuzz.policies.view import View
from phases.fuzz.properties import Breaches, Property
from phases.machine.facts import Facts
from phases.planner import Choice
from phases.plans import (
    DecodePlan,
    DraftExtendPlan,
    DraftPlan,
    ExtendPlan,
    MixedPlan,
    Order,
    Plan,
    VerifyPlan,
)


@attrs.define
class RoundModel:
    _view: View
    _choice: Choice | None = None
    _chunk_ran: bool = False
    _catch_up_ran: bool = False
    # `foresee` works these out for whichever phase comes next, before the step changes anything.
    _chunks: Mapping[int, Sequence[budgets.Span]] = {}  # It is keyed by the rows that share the forward.
    _catch_up: Sequence[budgets.Span] | None = None
    _orders: Mapping[int, Order] = {}
    _prices: Mapping[int, Sequence[float]] = {}

    def audit_vote(self, vote: SyncInfo, proposed: Mapping[int, int]) -> Breaches:
        view, choice = self._view, self._view.scheduler.choice
        if vote.max_depth != view.scheduled_depth:
            yield (
                Property.FULL_DRAFT,
                f"the rank allows a depth of {vote.max_depth}, not {view.scheduled_depth}",
            )
        undecided = view.config.adapt and self._choice is None
        possible = budgets.largest_drafts(view, view.scheduled_depth, None) if undecided else {}
        if possible and choice:
            deepest = {number: min(order.depth, order.nodes) for number, order in possible.items()}
            yield from planning.audit_choice(view, choice, deepest)
        elif possible or choice is not self._choice:
            yield Property.BEST_DRAFT, "the planner must be asked once in each round that could draft"
        self._choice = choice
        if wrong := sorted(self._facts(proposed).holding ^ (vote.facts.holding - vote.facts.extra)):
            yield Property.TRUE_FACTS, f"{', '.join(wrong)} should be otherwise in {vote.facts}"

    def _facts(self, proposed: Mapping[int, int]) -> Facts:
        view, running, in_flight = self._view, self._view.running, self._view.scheduler.in_flight
        drafting = budgets.largest_drafts(view, view.scheduled_depth, self._choice)
        backlogs = [view.backlog(view.requests[number]) for number in drafting]
        now = view.holdings
        ahead = now | {r.id: max(now[r.id], view.pages_for(view.slots(r) + 1)) for r in running}
        lacking = sum(ahead.values()) - sum(now.values())
        no_page = len(view.held) + lacking > view.config.pages or not view.windows_fit(ahead.values())
        return Facts(
            features_waiting=any(map(view.has_features, view.active)),
            prompt_admitted=running != view.active,
            chunk_ran=self._chunk_ran,
            running=bool(running),
            speculating=bool(drafting),
            drafter_behind=any(backlogs),
            drafter_ready=0 in backlogs,
            catch_up_ran=self._catch_up_ran,
            proposed=any(proposed.get(request.id, 0) for request in running),
            can_mix=view.config.mixed and view.capabilities.supports_mixed,
            can_overlap=view.config.overlap and view.capabilities.supports_overlap,
            drafter_overlaps=view.drafter.supports_overlap and not view.drafter.recurrent,
            features_needed=any(map(view.feeds_a_head, running)),
            tokens_needed=any(request.params.has_stateful_processor for request in running),
            out_of_room=no_page or any(view.slots(r) + 1 >= view.limit(r) for r in running),
            decode_in_flight=isinstance(in_flight, DecodePlan),
            verify_in_flight=isinstance(in_flight, VerifyPlan),
        )

    def foresee(self, max_depth: int, proposed: Mapping[int, int]) -> None:
        view, choice = self._view, self._choice
        round_rows = sum(1 + proposed.get(request.id, 0) for request in view.running)
        self._chunks = {rows: budgets.largest_chunk(view, rows) for rows in (0, round_rows)}
        largest = budgets.largest_drafts(view, max_depth, choice)
        backlogs = not (view.drafter.feature_size or view.scheduler.in_flight)
        self._catch_up = budgets.largest_catch_up(view, largest) if backlogs else None
        self._orders = {n: order for n, order in largest.items() if not view.backlog(view.requests[n])}
        priced = self._orders if view.drafter.cuts_by_confidence or view.drafter.drafts_for_free else ()
        self._prices = {number: planning.prices(view, choice, number) for number in priced} if choice else {}

    def audit_plan(self, plan: Plan) -> Breaches:
        if isinstance(chunk := plan.parts[-1], ExtendPlan):
            yield from _compare(chunk, self._chunks.get(plan.rows - chunk.rows, ()))
            self._chunk_ran = True
        elif isinstance(plan, DraftPlan):
            yield from self._audit_orders(plan)
        elif isinstance(plan, DraftExtendPlan) and self._catch_up is not None:
            yield from _compare(plan, self._catch_up)
            self._catch_up_ran = True
        if isinstance(plan, DecodePlan | VerifyPlan | MixedPlan):
            self._choice, self._chunk_ran, self._catch_up_ran = None, False, False

    def _audit_orders(self, plan: DraftPlan) -> Breaches:
        orders = {entry.request: order for entry, order in zip(plan.entries, plan.orders, strict=True)}
        sizes = {number: attrs.evolve(o, prices=None, calibration=1.0) for number, o in orders.items()}
        if sizes != self._orders:
            yield Property.FULL_DRAFT, f"the orders are {sizes}, but the limits allow {self._orders}"
        for entry in plan.entries:
            order, expected = orders[entry.request], self._prices.get(entry.request, ())
            given = (*order.prices.nodes, order.prices.level, order.prices.plain) if order.prices else ()
            if len(given) != len(expected) or not all(map(math.isclose, given, expected)):
                yield Property.BEST_DRAFT, f"request {entry.request} has the prices {given}, not {expected}"
            slots = budgets.slots_of(self._view.requests[entry.request], order)
            if len(entry.pages) != self._view.pages_for(slots):
                yield Property.FULL_DRAFT, f"request {entry.request} has {entry.pages} for {slots} slots"


def _compare(plan: Plan, expected: Sequence[budgets.Span]) -> Breaches:
    if (spans := [(entry.request, entry.start, entry.rows) for entry in plan.entries]) != expected:
        yield Property.FULL_CHUNK, f"{plan.phase} has (request, start, rows) of {spans}, not {expected}"
