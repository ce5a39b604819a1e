"""A stage plans, runs and commits one phase. No stage names its successor: the table does."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import attrs

from phases import budgets
from phases.errors import Rule, RuleViolationError
from phases.learning import learn_acceptance
from phases.machine.rows import Phase, Table
from phases.outcomes import (
    DecodeOutcome,
    DraftExtendOutcome,
    DraftOutcome,
    ExtendOutcome,
    IdleOutcome,
    MixedOutcome,
    Outcome,
    Pick,
    TargetOutcome,
    VerifyOutcome,
)
from phases.plans import (
    DecodePlan,
    DraftExtendPlan,
    DraftPlan,
    Entry,
    ExtendPlan,
    IdlePlan,
    MixedPlan,
    Plan,
    Proposal,
    StateUse,
    VerifyPlan,
)
from phases.requests import Change
from phases.scheduler import Scheduler
from phases.scheduling.commit import commit, cut_short

P = TypeVar("P", bound=Plan)
O = TypeVar("O", bound=Outcome)  # noqa: E741

_log = logging.getLogger("specphase")


class Stage(ABC, Generic[P, O]):
    plan_type: type[P]
    outcome_type: type[O]

    @abstractmethod
    def plan(self, scheduler: Scheduler) -> P:
        """Say what would run. Among several ranks this is also asked of target phases that do not follow."""

    def begin(self, scheduler: Scheduler, plan: P) -> None:
        """Note what is true from the launch on, whether or not the step succeeds."""

    def run(self, executor: Any, plan: P) -> O:
        """Call the executor's method that is named after the phase, or else after its forward mode."""
        name = plan.phase.lower()
        if plan.forward_mode and not hasattr(executor, name):
            name = plan.forward_mode.lower()
        outcome: O = getattr(executor, name)(plan)
        return outcome

    def commit(self, scheduler: Scheduler, plan: P, outcome: O, picks: Sequence[Pick]) -> None:
        now = scheduler.clock()
        for entry, pick in zip(plan.picking, picks, strict=True):
            if request := scheduler.active.get(entry.request):
                scheduler.emit(commit(request, pick, scheduler.config.eos_token_ids, now))
                scheduler.offer_pages(request, len(request.tokens) - 1)

    def fail(self, scheduler: Scheduler, plan: P, error: Exception) -> None:
        message = "%s failed, and %d request(s) end with an error: %s"
        _log.error(message, plan.phase, plan.batch, describe(error), exc_info=error)
        for request, _ in scheduler.live(plan):
            scheduler.emit(cut_short(request, scheduler.clock(), describe(error)))


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


class Idle(Stage[IdlePlan, IdleOutcome]):
    plan_type, outcome_type = IdlePlan, IdleOutcome

    def plan(self, scheduler: Scheduler) -> IdlePlan:
        return self.plan_type(**scheduler.sizes)


class Extend(Stage[ExtendPlan, TargetOutcome]):
    plan_type, outcome_type = ExtendPlan, ExtendOutcome

    def plan(self, scheduler: Scheduler) -> ExtendPlan:
        return self.plan_type(entries=budgets.prompt_chunk(scheduler), **scheduler.sizes)

    def begin(self, scheduler: Scheduler, plan: ExtendPlan) -> None:
        scheduler.chunk_ran = True

    def commit(
        self, scheduler: Scheduler, plan: ExtendPlan, outcome: TargetOutcome, picks: Sequence[Pick]
    ) -> None:
        for request, entry in scheduler.live(plan):
            request.prefilled = entry.end
            if entry.scored_rows and request.prompt_logprobs is not None:
                # After a preemption, the same tokens are scored again.
                request.prompt_logprobs[entry.start :] = outcome.prompt_logprobs[request.id]
            if entry.end == len(request.tokens):
                request.change(Change.PREFILLED)
            else:
                scheduler.offer_pages(request, entry.end)
        super().commit(scheduler, plan, outcome, picks)


class Round(Stage[P, TargetOutcome]):
    """A round ends with the target forward that gives every running request its next tokens."""

    def begin(self, scheduler: Scheduler, plan: P) -> None:
        scheduler.end_round()


class Decode(Round[DecodePlan]):
    plan_type, outcome_type = DecodePlan, DecodeOutcome

    def plan(self, scheduler: Scheduler) -> DecodePlan:
        entries = (
            scheduler.entry(request, scheduler.length(request) - 1, 1) for request in scheduler.running
        )
        return self.plan_type(entries=tuple(entries), carry=scheduler.carry, **scheduler.sizes)

    def commit(
        self, scheduler: Scheduler, plan: DecodePlan, outcome: TargetOutcome, picks: Sequence[Pick]
    ) -> None:
        for request, _ in scheduler.live(plan):
            learn_acceptance(scheduler, request)
        super().commit(scheduler, plan, outcome, picks)


class Verify(Round[VerifyPlan]):
    plan_type, outcome_type = VerifyPlan, VerifyOutcome

    def plan(self, scheduler: Scheduler) -> VerifyPlan:
        proposal = scheduler.proposal or Proposal({})
        entries = (scheduler.entry(r, r.kv_len, 1 + proposal.counts.get(r.id, 0)) for r in scheduler.running)
        depth = scheduler.shape.max_draft_len
        return self.plan_type(
            entries=tuple(entries), proposal=proposal, max_draft_len=depth, **scheduler.sizes
        )

    def commit(
        self, scheduler: Scheduler, plan: VerifyPlan, outcome: TargetOutcome, picks: Sequence[Pick]
    ) -> None:
        proposal = plan.proposal
        # A head's drafts ran on its own features, not the target's. A recurrent drafter's left no state.
        keeps_drafts = not (plan.feature_size or scheduler.ledger.drafter.states)
        for entry, nodes, pick in zip(plan.entries, plan.draft_lens, picks, strict=True):
            if (request := scheduler.active.get(entry.request)) is None:
                continue
            if nodes:
                request.drafts[len(request.runs)] = proposal.sources.get(request.id, "drafter"), nodes
                request.drafted_for_free = request.id in proposal.free
            depth = min(nodes, plan.max_draft_len)
            learn_acceptance(scheduler, request, len(pick.path), depth, proposal.expected.get(request.id))
            cached = proposal.cached.get(request.id, 0) if keeps_drafts else 0
            request.drafter_len += sum(node == slot for slot, node in enumerate(pick.path[:cached]))
        super().commit(scheduler, plan, outcome, picks)


class Mixed(Round[MixedPlan]):
    plan_type, outcome_type = MixedPlan, MixedOutcome

    def plan(self, scheduler: Scheduler) -> MixedPlan:
        verify = Verify().plan(scheduler)
        chunk = ExtendPlan(entries=budgets.prompt_chunk(scheduler, verify.rows), **scheduler.sizes)
        return self.plan_type(
            entries=verify.entries + chunk.entries, round=verify, chunk=chunk, **scheduler.sizes
        )

    def commit(
        self, scheduler: Scheduler, plan: MixedPlan, outcome: TargetOutcome, picks: Sequence[Pick]
    ) -> None:
        for part, own_picks in plan.split(picks):
            STAGES[part.phase].commit(scheduler, part, outcome, own_picks)


class DrafterStage(Stage[P, O]):
    def fail(self, scheduler: Scheduler, plan: P, error: Exception) -> None:
        """Output never depends on the drafter, so the requests carry on without it."""
        message = "the drafter failed, and %d request(s) go on without it: %s"
        _log.warning(message, plan.batch, describe(error), exc_info=error)
        for request, _ in scheduler.live(plan):
            request.drafter_failed = True


class Draft(DrafterStage[DraftPlan, DraftOutcome]):
    plan_type, outcome_type = DraftPlan, DraftOutcome

    def plan(self, scheduler: Scheduler) -> DraftPlan:
        """The entries name their pages, so those for the draft are reserved here."""
        every = budgets.draft_budgets(scheduler, scheduler.agreed_depth)
        ready = [budget for budget in every if not scheduler.is_behind(budget.request)]
        for budget in ready:
            scheduler.ledger.resize(budget.request.id, budget.slots)
        return self.plan_type(
            entries=tuple(_draft_entry(scheduler, budget) for budget in ready),
            orders=tuple(budgets.draft_orders(scheduler, ready)),
            shape=scheduler.shape,
            **scheduler.sizes,
        )

    def commit(
        self, scheduler: Scheduler, plan: DraftPlan, outcome: DraftOutcome, picks: Sequence[Pick]
    ) -> None:
        scheduler.proposal = outcome.proposal


class DraftExtend(DrafterStage[DraftExtendPlan, DraftExtendOutcome]):
    plan_type, outcome_type = DraftExtendPlan, DraftExtendOutcome

    def plan(self, scheduler: Scheduler) -> DraftExtendPlan:
        if isinstance(scheduler.in_flight, VerifyPlan):
            entries = _longest_paths(scheduler, scheduler.in_flight)
        elif scheduler.feature_size:
            entries = _with_features(scheduler)
        else:
            entries = _backlogs(scheduler)
        return self.plan_type(entries=entries, carry=scheduler.carry, **scheduler.sizes)

    def begin(self, scheduler: Scheduler, plan: DraftExtendPlan) -> None:
        if scheduler.in_flight is None and not scheduler.feature_size:
            scheduler.catch_up_ran = True

    def commit(
        self, scheduler: Scheduler, plan: DraftExtendPlan, outcome: DraftExtendOutcome, picks: Sequence[Pick]
    ) -> None:
        for request, entry in scheduler.live(plan):
            request.drafter_len = min(entry.end, len(request.tokens))
            scheduler.offer_pages(request, request.kv_len)
        for request in scheduler.active.values():
            scheduler.reuse.take_drafter_kv(scheduler.ledger, request)


def _draft_entry(scheduler: Scheduler, budget: budgets.DraftBudget) -> Entry:
    """The drafter's windows cover its scratch slots too. Its state is only read, so nothing is copied."""
    start = len(budget.request.tokens)
    entry = scheduler.entry(budget.request, start, budget.slots - start, scheduler.ledger.drafter)
    if scheduler.drafter_reads_target_kv:
        groups = scheduler.ledger.target.windows
        entry = attrs.evolve(entry, window_pages={w: groups[w].held[entry.request] for w in groups})
    return attrs.evolve(entry, rows=budget.rows, state=entry.state and StateUse(entry.state.slot))


def _longest_paths(scheduler: Scheduler, verify: VerifyPlan) -> tuple[Entry, ...]:
    """Plan rows for whatever the verify in flight accepts, from the lengths before it."""
    memory = scheduler.ledger.drafter
    return tuple(
        scheduler.entry(request, len(request.tokens), min(entry.rows, 1 + verify.max_draft_len), memory)
        for request, entry in scheduler.live(verify)
        if entry.rows > 1 or (verify.feature_size and scheduler.draft_room(request))
    )


def _with_features(scheduler: Scheduler) -> tuple[Entry, ...]:
    """A head takes all the features of the last forward at once. The first token has none before it."""
    newest_only = scheduler.drafter.reads_target_kv
    starts = ((r, r.kv_len if newest_only else max(r.drafter_len, 1)) for r in scheduler.with_features())
    memory = scheduler.ledger.drafter
    return tuple(scheduler.entry(r, start, r.kv_len + 1 - start, memory) for r, start in starts)


def _backlogs(scheduler: Scheduler) -> tuple[Entry, ...]:
    drafting = (budget.request for budget in budgets.draft_budgets(scheduler, scheduler.agreed_depth))
    return budgets.catch_up_chunk(scheduler, filter(scheduler.is_behind, drafting))


STAGES: Mapping[str, Stage[Any, Any]] = {
    Phase.IDLE: Idle(),
    Phase.EXTEND: Extend(),
    Phase.DECODE: Decode(),
    Phase.DRAFT: Draft(),
    Phase.VERIFY: Verify(),
    Phase.DRAFT_EXTEND: DraftExtend(),
    Phase.MIXED: Mixed(),
}


def stage_of(table: Table, phase: str) -> Stage[Any, Any]:
    """A table's own stage takes the place of a shipped one."""
    stage: Stage[Any, Any] | None = table.stages.get(phase) or STAGES.get(phase)
    if stage is None:
        raise RuleViolationError(Rule.PHASE_TYPE, phase, "the table has no stage for this phase")
    return stage


def plan_types(table: Table) -> dict[str, type[Plan]]:
    """Return the plan type of each of the table's phases that has a stage."""
    stages = {**STAGES, **table.stages}
    return {phase: stages[phase].plan_type for phase in table.states if phase in stages}
