"""Before each step the loop derives the facts. Once in each round it also asks the planner who drafts."""

from collections.abc import Callable, Mapping

from phases import planner
from phases.budgets import draft_budgets
from phases.machine.facts import Facts
from phases.plans import DecodePlan, VerifyPlan
from phases.scheduler import Scheduler


def decide_round(scheduler: Scheduler) -> None:
    """The choice stands until the round's target forward is launched, whatever else runs before that."""
    if not scheduler.config.adapt or scheduler.choice is not None:
        return
    prior = scheduler.acceptance.chance()
    # Deep drafts have to be earned, since a first try goes by guesses alone.
    earned_depth = 2 + int(3 * scheduler.acceptance.hits)
    candidates = {
        request.id: planner.Candidate(
            chance=request.acceptance.chance(prior),
            max_depth=min(depth, nodes, earned_depth),
            backlog=len(request.tokens) - request.drafter_len if scheduler.is_behind(request) else 0,
            remaining=request.limit - len(request.tokens),
            is_free=request.drafted_for_free,
        )
        for request, nodes, depth, *_ in draft_budgets(scheduler, scheduler.scheduled_depth)
    }
    if candidates:
        scheduler.choice = planner.choose(candidates, len(scheduler.running), scheduler.costs.hopeful)


def derive_facts(scheduler: Scheduler, extra_facts: Mapping[str, Callable[[Scheduler], bool]]) -> Facts:
    """Reading the facts changes nothing."""
    running, drafter = scheduler.running, scheduler.capabilities.drafter
    behind = [scheduler.is_behind(b.request) for b in draft_budgets(scheduler, scheduler.scheduled_depth)]
    proposed = scheduler.proposal.counts if scheduler.proposal else {}
    return Facts(
        features_waiting=bool(scheduler.with_features()),
        prompt_admitted=len(running) < len(scheduler.active),
        chunk_ran=scheduler.chunk_ran,
        running=bool(running),
        speculating=bool(behind),
        drafter_behind=any(behind),
        drafter_ready=not all(behind),
        catch_up_ran=scheduler.catch_up_ran,
        proposed=any(proposed.get(request.id) for request in running),
        can_mix=scheduler.config.mixed and scheduler.capabilities.supports_mixed,
        can_overlap=scheduler.config.overlap and scheduler.capabilities.supports_overlap,
        drafter_overlaps=drafter is not None and drafter.supports_overlap and not drafter.recurrent,
        features_needed=scheduler.feature_size > 0 and any(map(scheduler.draft_room, running)),
        tokens_needed=any(request.params.has_stateful_processor for request in running),
        out_of_room=_out_of_room(scheduler),
        decode_in_flight=isinstance(scheduler.in_flight, DecodePlan),
        verify_in_flight=isinstance(scheduler.in_flight, VerifyPlan),
        extra=frozenset(name for name, holds in extra_facts.items() if holds(scheduler)),
    )


def _out_of_room(scheduler: Scheduler) -> bool:
    """A decode that is planned ahead needs a slot that no preemption has to provide."""
    spare = scheduler.ledger.spare()
    for request in scheduler.running:
        length = scheduler.length(request) + 1
        if length >= request.limit or length > spare.max_slots(request.id):
            return True
        spare.promise(request.id, length)
    return False
