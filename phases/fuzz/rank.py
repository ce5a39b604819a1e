"""A simulated rank runs the production loop, and audits it after every transition."""

import itertools
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from phases.contract.lockstep import SyncInfo
from phases.errors import Rule
from phases.fuzz import audits
from phases.fuzz.cases import Setup, Submit
from phases.fuzz.failures import BrokenError, Property
from phases.fuzz.outputs import Expectation
from phases.fuzz.probe import Probe
from phases.fuzz.targets import Target
from phases.loop import Step
from phases.machine.facts import Facts
from phases.machine.rows import Row, Table
from phases.machine.runtime import Cursor, Machine
from phases.outcomes import DraftOutcome
from phases.plans import DecodePlan, DraftExtendPlan, DraftPlan, ExtendPlan, Plan, VerifyPlan
from phases.protocol import Executor
from phases.toy import InjectedFaultError


class CountingMachine(Machine):
    def __init__(self, table: Table, taken: Counter[Row]) -> None:
        super().__init__(table)
        self._taken = taken

    def fire(self, cursor: Cursor, trigger: str, facts: Facts = Facts()) -> Row:  # noqa: B008
        row = super().fire(cursor, trigger, facts)
        self._taken[row] += 1
        return row


def _erratic_clock(generator: random.Random) -> Callable[[], float]:
    """Steps seem to take anything from no time to a stall, so the planner keeps changing its mind."""
    ticks = (generator.choice((0.0, 0.01, 0.1, 1.0, 1.0, 30.0)) for _ in itertools.count())
    return itertools.accumulate(ticks).__next__


class Rank:
    def __init__(
        self, target: Target, setup: Setup, number: int, phases: Machine, lifecycle: Machine
    ) -> None:
        self._target, self._setup, self._lifecycle = target, setup, lifecycle
        self._config = target.config(setup)
        self.probe = Probe(target.executor(setup, self._config))
        self.loop = target.loop(cast(Executor, self.probe), self._config, number)
        self.loop.machine = phases
        if setup.timings:
            self.loop.scheduler.clock = _erratic_clock(random.Random(f"{setup.timings} {number}"))
        if setup.page_order:
            random.Random(setup.page_order).shuffle(self.loop.scheduler.ledger.free)
        self.requests: dict[int, Expectation] = {}
        self._settled: list[Step] = []
        self.loop.observers.append(self._settled.append)
        self._proposed: Mapping[int, int] = {}
        # Each running request has waited for this many chunks since its last round.
        self._chunks_waited: Counter[int] = Counter()
        self._oldest_waited = 0  # It counts transitions since the oldest request's last event.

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
        number = self.loop.submit(prompt, action.params)
        self.loop.scheduler.waiting[number].lifecycle = self._lifecycle
        plain = self._target.plain(self._setup, prompt, action.params)
        self.requests[number] = Expectation(self._target, self._setup, number, prompt, action.params, plain)

    def abort(self, request: Expectation) -> None:
        request.aborted = True
        self.loop.abort(request.id)
        audits.audit_ledger(self.loop.scheduler, self.probe.unreleased)

    def advance(self, votes: Sequence[SyncInfo], patience: int) -> Plan:
        """Take one transition, and return the plan that it launched."""
        scheduler = self.loop.scheduler
        running = [request.id for request in scheduler.running]
        self._settled.clear()
        events = self.loop.advance(votes)
        plan = scheduler.in_flight or self._settled[-1].plan
        self._audit_plan(plan)
        self._audit_turns(plan.parts[0], running)
        for step in self._settled:
            self._note(step, ended={e.request_id for e in events if e.token_ids and e.result})
        oldest = self.unfinished[:1]
        for event in events:
            self.requests[event.request_id].take(event)
        self._audit_waiting(any(e.request_id == r.id for e in events for r in oldest) or not oldest, patience)
        audits.audit_ledger(scheduler, self.probe.unreleased)
        return plan

    def _audit_plan(self, plan: Plan) -> None:
        config, capabilities = self._config, self.probe.capabilities
        for part in plan.parts:
            audits.audit_entries(part, self.requests, config)
            audits.audit_draft_len(part, self._proposed, self.requests, config, capabilities)
        audits.audit_buffers(plan, self._proposed, self.requests, capabilities)
        audits.audit_capability(plan, config, capabilities)
        self._proposed = {}

    def _audit_turns(self, plan: Plan, running: Sequence[int]) -> None:
        """Every running request is in every round, and waits for at most one chunk between two."""
        if isinstance(plan, DecodePlan | VerifyPlan):
            self._chunks_waited.clear()
            if left_out := set(running) - {entry.request for entry in plan.entries}:
                raise BrokenError(
                    Property.NO_STARVATION, f"{plan.phase} leaves out requests {sorted(left_out)}"
                )
        elif isinstance(plan, ExtendPlan):
            self._chunks_waited = Counter({request: self._chunks_waited[request] + 1 for request in running})
            if stalled := [request for request, chunks in self._chunks_waited.items() if chunks > 1]:
                raise BrokenError(Property.NO_STALL, f"running requests {stalled} wait for a second chunk")

    def _note(self, step: Step, ended: set[int]) -> None:
        """`ended` holds the requests whose last token came in this very transition."""
        plan = step.plan
        if step.exception is not None:
            if not isinstance(step.exception, InjectedFaultError):
                raise BrokenError(Property.NO_CRASH, f"{plan.phase} raised {step.error}") from step.exception
            for entry in () if isinstance(plan, DraftPlan | DraftExtendPlan) else plan.entries:
                request = self.requests[entry.request]
                request.failed |= not (request.aborted or request.ended or request.id in ended)
        elif isinstance(step.outcome, DraftOutcome):
            self._proposed = step.outcome.proposal.counts
        elif isinstance(verify := plan.parts[0], VerifyPlan):
            paths = self.loop.scheduler.shape.paths
            for entry, pick in zip(verify.entries, step.picks, strict=False):
                if not (request := self.requests[entry.request]).aborted:
                    request.drafted += entry.rows - 1
                best = sum(not any(path) for path in paths[: entry.rows - 1])
                if len(pick.path) < best and self._target.never_rejected(self._setup):
                    detail = f"a copy of the target had {len(pick.path)} of {best} drafts accepted"
                    raise BrokenError(Property.NEVER_REJECTED, f"request {entry.request}: {detail}")

    def _audit_waiting(self, oldest_moved: bool, patience: int) -> None:
        scheduler = self.loop.scheduler
        for request in self.unfinished:
            if request.aborted or request.failed:
                raise BrokenError(
                    Property.ENDS_ONCE, f"request {request.id} was cut short, but has no result"
                )
        queued = [*scheduler.active, *scheduler.waiting]
        if sorted(queued) != (unfinished := [request.id for request in self.unfinished]):
            raise BrokenError(
                Property.ENDS_ONCE, f"requests {queued} are queued, but {unfinished} are unfinished"
            )
        if queued != unfinished:
            raise BrokenError(Property.NO_STARVATION, f"requests are served in the order {queued}")
        if len(scheduler.active) > self._config.max_batch:
            raise BrokenError(
                Rule.BUFFER_SHAPE, f"{len(scheduler.active)} requests are active, over max_batch"
            )
        self._oldest_waited = 0 if oldest_moved else self._oldest_waited + 1
        if self._oldest_waited > patience:
            raise BrokenError(Property.PROGRESS, f"request {queued[0]} got nothing in {patience} transitions")
