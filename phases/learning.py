"""Each finished step updates the estimates that the planner and the budgets work from, and the timings."""

from phases.contract.lockstep import Load
from phases.estimates.acceptance import ENGINE_FADE, IDLE_FADE, REQUEST_FADE, calibrated
from phases.estimates.costs import Costs
from phases.outcomes import DraftOutcome, Outcome, TargetOutcome
from phases.plans import DraftExtendPlan, DraftPlan, Plan
from phases.requests import Request
from phases.scheduler import Scheduler


def learn_acceptance(
    scheduler: Scheduler, request: Request, accepted: int = 0, depth: int = 0, expected: float | None = None
) -> None:
    if scheduler.config.adapt and scheduler.draft_room(request):
        request.acceptance = request.acceptance.after(accepted, depth, REQUEST_FADE)
        scheduler.acceptance = scheduler.acceptance.after(
            accepted, depth, ENGINE_FADE if depth else IDLE_FADE
        )
        if expected is not None:
            request.calibration = calibrated(request.calibration, expected, accepted)


def count_drafter_prefill(scheduler: Scheduler, plan: Plan, seconds: float) -> None:
    """A drafter reads the end of a prompt, or all of it, after the first token. That is not decoding."""
    for request, entry in scheduler.live(plan) if isinstance(plan, DraftExtendPlan) else ():
        if entry.start < request.prompt_len < len(entry.tokens):
            rows = min(entry.end, request.prompt_len) - entry.start
            request.drafter_prefill_seconds += seconds * rows / plan.rows


def learn_cost(costs: Costs, plan: Plan, outcome: Outcome, seconds: float) -> Costs:
    if seconds <= 0 or not plan.entries:
        return costs
    rows = costs.buckets.rows(plan.mode, Load.of([entry.rows for entry in plan.entries]))
    if isinstance(outcome, TargetOutcome):
        return costs.after("target", rows, seconds)
    if isinstance(plan, DraftExtendPlan):
        return costs.after("drafter", rows, seconds)
    if isinstance(plan, DraftPlan) and isinstance(outcome, DraftOutcome):
        return _learn_draft_cost(costs, plan, outcome, seconds)
    return costs


def _learn_draft_cost(costs: Costs, plan: DraftPlan, outcome: DraftOutcome, seconds: float) -> Costs:
    forwards, kind, orders = outcome.report.forwards, costs.kind, zip(plan.entries, plan.orders, strict=True)
    depths = [order.depth for entry, order in orders if entry.request not in outcome.proposal.free]
    if not depths:
        return costs
    if kind.block_rows:
        return costs.after("draft", costs.rows_of_blocks(depths), seconds)
    if forwards:
        unpriced = 0 if costs.buckets.batch_sizes else sum(forward.filler_rows for forward in forwards)
        rows = (sum(sum(forward.ran.rows) for forward in forwards) - unpriced) / len(forwards)
        return costs.after("draft" if kind.drafts_apart else "drafter", rows, seconds / len(forwards))
    return costs.after("draft", len(depths), seconds / max(1, *depths) if kind.drafts_apart else seconds)
