"""Who drafts in the next round and how far, and what the planner learns from each step."""

import functools
from typing import TYPE_CHECKING

import attrs

from phases import planner
from phases.estimates.acceptance import ENGINE_FADE, REQUEST_FADE, calibrated
from phases.estimates.costs import Costs
from phases.host.shapes import DraftShape, DynamicTree
from phases.outcomes import Outcome, TargetOutcome
from phases.plans import DecodePlan, DraftExtendPlan, DraftPlan, Order, Plan
from phases.requests import Request

if TYPE_CHECKING:
    from phases.scheduler import Scheduler


def orders(scheduler: "Scheduler", *, priced: bool = False) -> dict[int, Order]:
    """By request, oldest first. Only `DRAFT` itself needs them `priced`."""
    drafter, shape, running = scheduler.capabilities.drafter, scheduler.shape, scheduler.running
    # A decode in flight hides the newest tokens from the drafter.
    if drafter is None or scheduler.proposal is not None or isinstance(scheduler.in_flight, DecodePlan):
        return {}
    deepest = min(shape.max_draft_len, scheduler.config.scheduled_depth(len(running)))
    most = _most_nodes(shape, deepest)
    budgets = {r: nodes for r in running if deepest and (nodes := min(most, scheduler.draft_budget(r)))}
    if not scheduler.config.adapt:
        return {request.id: Order(nodes, deepest) for request, nodes in budgets.items()}

    prior = scheduler.acceptance.chance()
    candidates = [
        planner.Candidate(
            chance=request.acceptance.chance(prior),
            max_depth=min(deepest, nodes),
            backlog=len(request.tokens) - request.drafter_len if scheduler.is_behind(request) else 0,
            remaining=request.limit - len(request.tokens),
        )
        for request, nodes in budgets.items()
    ]
    choice = planner.choose(candidates, len(running), scheduler.costs)

    @functools.cache
    def prices(depth: int) -> planner.Prices:
        return planner.prices(choice, depth, most, len(running), scheduler.costs)

    chosen = {}
    for (request, nodes), depth in zip(budgets.items(), choice.depths, strict=True):
        if depth and drafter.cuts_by_confidence:
            # The drafter may go well past the average where it is sure, but a probe stays one level deep.
            reach = min(deepest, 3 * depth - 2)
            chosen[request.id] = Order(
                min(nodes, 2 * reach), reach, prices(depth) if priced else None, request.calibration
            )
        elif depth:
            chosen[request.id] = Order(min(nodes, shape.nodes_within(depth)), depth)
    return chosen


def no_deeper(order: Order, depth: int, shape: DraftShape) -> Order:
    if order.depth <= depth:
        return order
    return attrs.evolve(order, nodes=min(order.nodes, _most_nodes(shape, depth)), depth=depth)


def _most_nodes(shape: DraftShape, depth: int) -> int:
    return len(shape.paths) if isinstance(shape, DynamicTree) else shape.nodes_within(depth)


def learn_acceptance(
    scheduler: "Scheduler", request: Request, accepted: int = 0, depth: int = 0, expected: float | None = None
) -> None:
    if scheduler.config.adapt and scheduler.draft_room(request):
        request.acceptance = request.acceptance.after(accepted, depth, REQUEST_FADE)
        scheduler.acceptance = scheduler.acceptance.after(accepted, depth, ENGINE_FADE)
        if expected is not None:
            request.calibration = calibrated(request.calibration, expected, accepted)


def learn_cost(costs: Costs, plan: Plan, outcome: Outcome, seconds: float) -> Costs:
    if seconds <= 0 or not plan.entries:
        return costs
    forwards = outcome.report.forwards
    if isinstance(outcome, TargetOutcome):
        return attrs.evolve(costs, target=costs.target.after(plan.rows, seconds))
    if isinstance(plan, DraftExtendPlan):
        return attrs.evolve(costs, drafter=costs.drafter.after(plan.rows, seconds))
    if isinstance(plan, DraftPlan) and forwards:
        rows = sum(sum(forward.ran.rows) - forward.filler_rows for forward in forwards) / len(forwards)
        return attrs.evolve(costs, drafter=costs.drafter.after(rows, seconds / len(forwards)))
    return costs
