"""A simulated rank runs the production loop, and audits it after every vote and every transition."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import cast

from phases.contract.lockstep import SyncInfo, agree
from phases.fuzz import audits
from phases.fuzz.cases import Setup, Submit
from phases.fuzz.clock import Clock
from phases.fuzz.failures import BrokenError
from phases.fuzz.follower import Follower
from phases.fuzz.injector import FaultInjector, InjectedInterrupt
from phases.fuzz.outputs import Expectation
from phases.fuzz.policies.model import PolicyModel
from phases.fuzz.policies.turns import Turns
from phases.fuzz.policies.view import View
from phases.fuzz.properties import SHIPPED_POLICIES, Breaches, Property
from phases.fuzz.refusals import audit_refusals
from phases.fuzz.statistics import Interval
from phases.fuzz.targets import Target
from phases.loop import Step
from phases.machine.facts import Facts
from phases.machine.rows import Row, Table
from phases.machine.runtime import Cursor, Machine
from phases.mirror import Mirror
from phases.outcomes import DraftOutcome
from phases.plans import DraftExtendPlan, DraftPlan, IdlePlan, Plan, VerifyPlan
from phases.protocol import Executor
from phases.toy import InjectedFaultError, situations
from phases.toy.situations import Situation


class CountingMachine(Machine):
    def __init__(self, table: Table, taken: Counter[Row]) -> None:
        super().__init__(table)
        self._taken = taken

    def fire(self, cursor: Cursor, trigger: str, facts: Facts = Facts()) -> Row:  # noqa: B008
        row = super().fire(cursor, trigger, facts)
        self._taken[row] += 1
        return row


class Rank:
    def __init__(
        self,
        target: Target,
        setup: Setup,
        number: int,
        phases: Machine,
        lifecycle: Machine,
        met: Counter[Situation],
    ) -> None:
        self._target, self._setup, self._lifecycle, self._met = target, setup, lifecycle, met
        self._config, self._skipped = target.config(setup), target.skipped(setup.skip)
        self._clock = Clock(setup, number)
        self.injector = FaultInjector(target.executor(setup, self._config), self._clock.spend)
        self.loop = target.loop(cast(Executor, self.injector), self._config, number)
        self.loop.machine = phases
        self.loop.scheduler.clock = self._clock
        if setup.page_order:
            random.Random(setup.page_order).shuffle(self.loop.scheduler.ledger.free)
        self.requests: dict[int, Expectation] = {}
        self._view = View(self._config, self.injector.capabilities, self.loop.scheduler, self.requests)
        self._settled: list[Step] = []
        self.loop.observers.append(self._settled.append)
        self._start_afresh()
        self._oldest_waited = 0  # It counts transitions since the oldest request's last event.
        followers = range(1, 1 + setup.followers) if setup.ranks == 1 else ()
        self._followers = [Follower(target, setup, self._config, rank) for rank in followers]
        self.loop.mirror = Mirror() if self._followers else None
        if number == 0:
            audit_refusals(self.loop, self._config, self._view.capabilities.vocab_size)

    def _start_afresh(self) -> None:
        self._proposed: Mapping[int, int] = {}
        self._turns = Turns(self._config.chunk_tokens)
        self._model = None if self._skipped >= SHIPPED_POLICIES else PolicyModel(self._view)

    @property
    def unfinished(self) -> list[Expectation]:
        return [request for request in self.requests.values() if not request.ended]

    def submit(self, action: Submit) -> None:
        prompt = action.prompt
        if self._setup.prefix_cache and self.requests and prompt:
            # Random prompts would never meet in the cache, so this one begins as the last request has gone.
            last = self.requests[max(self.requests)]
            prompt = (*(*last.prompt, *last.tokens)[: 4 + 2 * prompt[0]], *prompt)
        prompt = prompt[: min(self._config.max_context, self._config.kv_tokens) - 1]
        live = self.loop.scheduler.waiting[number := self.loop.submit(prompt, action.params)]
        live.lifecycle = self._lifecycle
        plain = self._target.plain(self._setup, prompt, action.params)
        self.requests[number] = Expectation(self._target, self._setup, live, prompt, action.params, plain)

    def abort(self, request: Expectation) -> None:
        began = self._clock.now
        self._met.update(situations.in_abort(self.loop.scheduler, request.id))
        self.loop.abort(request.id)
        request.abort((began, self._clock.now))
        audits.audit_ledger(self.loop.scheduler, self.injector.unreleased)
        if self._model:
            self._demand(self._model.after_abort())

    def vote(self) -> SyncInfo:
        began, before = self._clock.now, self._view.active
        self.injector.released.clear()
        orders = self.loop.mirror.take_orders() if self.loop.mirror else None
        if orders:
            self.loop.follow(orders)
        if self._model:
            self._model.before_vote()
        vote, active = self.loop.vote(), self._view.active
        # A request may be preempted and admitted again at once, which only its release shows.
        preempted = [r.id for r in before if r not in active or r.id in self.injector.released]
        admitted = [r for r in active if r not in before or r.id in preempted]
        for number in preempted:
            self.requests[number].history.preemptions += 1
        for request in (r for r in admitted if r.history.admitted is None):
            request.history.admitted = began, self._clock.now
            request.history.cached_tokens = request.computed
        if self._model:
            self._demand(self._model.after_vote(vote, preempted, admitted, self._proposed))
        if orders:
            agree([vote, *(follower.vote(orders) for follower in self._followers)])
        return vote

    def advance(self, votes: Sequence[SyncInfo], patience: int) -> Plan:
        """Take one transition, and return the plan that it launched."""
        fault, plan = self.injector.fault, self._advance(votes, patience)
        for follower in self._followers:
            follower.advance(votes, fault, plan, self.loop.scheduler)
        return plan

    def _advance(self, votes: Sequence[SyncInfo], patience: int) -> Plan:
        scheduler, began, active = self.loop.scheduler, self._clock.now, self._view.active
        running, live = [request.id for request in active if request.running], dict(scheduler.active)
        self._settled.clear()
        if self._model:
            self._model.before_step(min(vote.max_depth for vote in votes), self._proposed)
        try:
            events = self.loop.advance(votes)
        except InjectedInterrupt:
            return self._interrupted(active, (began, self._clock.now))
        plan = scheduler.in_flight or self._settled[-1].plan
        self._audit_plan(plan)
        self._demand(self._turns.audit(plan, running))
        for step in self._settled:
            self._met.update(situations.in_step(step, live, scheduler))
            self._demand(self._note(step, ended={e.request_id for e in events if e.token_ids and e.result}))
        oldest = self.unfinished[:1]
        for event in events:
            self.requests[event.request_id].take(event, (began, self._clock.now))
        self._demand(audits.audit_queues(scheduler, self.unfinished))
        moved = not oldest or any(event.request_id == oldest[0].id for event in events)
        self._oldest_waited = 0 if moved else self._oldest_waited + 1
        if self._oldest_waited > patience:
            detail = f"request {oldest[0].id} got nothing in {patience} transitions"
            raise BrokenError(Property.PROGRESS, detail)
        audits.audit_ledger(scheduler, self.injector.unreleased)
        if self._model:
            committed = [step.plan for step in self._settled if step.went_well]
            touched = {entry.request for each in committed for entry in each.entries}
            self._demand(self._model.after_step(plan, [r for r in active if r.id in touched], committed))
        return plan

    def _interrupted(self, active: Sequence[Expectation], when: Interval) -> Plan:
        """An interrupt gives up the active requests and all pages, and spares those that wait."""
        for request in active:
            request.abort(when)
        self._start_afresh()
        audits.audit_ledger(self.loop.scheduler, self.injector.unreleased)
        return IdlePlan()

    def _demand(self, breaches: Breaches) -> None:
        for name, detail in breaches:
            if name not in self._skipped:
                raise BrokenError(name, detail)

    def _audit_plan(self, plan: Plan) -> None:
        config, capabilities = self._config, self._view.capabilities
        for part in plan.parts:
            audits.audit_entries(part, self.requests)
            audits.audit_draft_len(part, self._proposed, self.requests, config, capabilities)
        audits.audit_buffers(plan, self._proposed, self.requests, capabilities)
        audits.audit_capability(plan, config, capabilities)
        self._proposed = {}

    def _note(self, step: Step, ended: set[int]) -> Breaches:
        """`ended` holds the requests whose last token came in this very transition."""
        plan = step.plan
        if step.exception is not None:
            if not isinstance(step.exception, InjectedFaultError):
                raise BrokenError(Property.NO_CRASH, f"{plan.phase} raised {step.error}") from step.exception
            for request in (self.requests[entry.request] for entry in plan.entries):
                is_live = not (request.aborted or request.ended or request.id in ended)
                if isinstance(plan, DraftPlan | DraftExtendPlan):
                    request.drafter_failed = True
                    request.history.drafter_failed |= is_live
                elif is_live:
                    request.failed = True
        elif isinstance(step.outcome, DraftOutcome) and isinstance(plan, DraftPlan):
            self._proposed = step.outcome.proposal.counts
            if detail := self._target.wrong_draft(self._setup, plan, step.outcome.proposal):
                yield Property.SAME_DRAFTS, detail
        for part, picks in plan.split(step.picks):
            for entry, pick in zip(part.picking, picks, strict=False):
                nodes = entry.rows - 1 if isinstance(part, VerifyPlan) else 0
                source = part.proposal.sources.get(entry.request) if isinstance(part, VerifyPlan) else None
                self.requests[entry.request].expect(pick, source or "drafter", nodes)
                best = sum(not any(path) for path in self._view.shape.paths[:nodes])
                if len(pick.path) < best and self._target.never_rejected(self._setup):
                    detail = f"a copy of the target had {len(pick.path)} of {best} drafts accepted"
                    yield Property.NEVER_REJECTED, f"request {entry.request}: {detail}"
