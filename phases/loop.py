"""The production loop goes one way: facts -> transition -> plan -> kernels -> outcome -> commit."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from phases import decision, invariants
from phases.contract.lockstep import Load, Poll, SyncInfo, agree
from phases.errors import InvalidInputError, RankError, RuleViolationError
from phases.host.config import Config
from phases.host.params import SamplingParams
from phases.host.results import Event
from phases.host.text import Decode
from phases.learning import count_drafter_prefill, learn_cost
from phases.machine.rows import Row, Table, Trigger
from phases.machine.runtime import Cursor, Machine
from phases.mirror import Change, Mirror, Orders, fingerprint
from phases.outcomes import Outcome, Pick, TargetOutcome
from phases.plans import Plan
from phases.protocol import Executor
from phases.scheduler import Scheduler
from phases.scheduling.commit import cut_short
from phases.scheduling.intake import check_request, new_request
from phases.stages import DrafterStage, describe, stage_of
from phases.table import TABLE

Reading = Callable[[], float | None]  # It gives seconds, or None while the device has not got that far.
Stopwatch = Callable[[], Callable[[], Reading]]  # Calling it starts it, and calling the result stops it.


@attrs.frozen
class Step:
    """Observers get the transitions in order, each once it is committed or has gone wrong."""

    rank: int
    number: int
    row: Row
    plan: Plan
    started: float
    seconds: float = 0.0  # The host spent this long on launching it and on waiting for it.
    outcome: Outcome | None = None
    picks: Sequence[Pick] = ()
    exception: Exception | None = None  # The executor raised this, and it still has its traceback.
    violation: RuleViolationError | None = None
    device_seconds: Reading | None = None

    @property
    def error(self) -> str | None:
        return None if self.exception is None else describe(self.exception)

    @property
    def went_well(self) -> bool:
        return self.exception is None and self.violation is None


Observer = Callable[[Step], None]


class Loop:
    """A loop drives an executor by a table. It reads no clock of its own; without one, all times are 0.

    Where kernels run while the host goes on, the planner needs a `stopwatch` on the device.
    One of several ranks needs a `poll`, or else a caller that passes `vote`s to `advance` itself.
    Ranks with a `mirror` run the same requests, and must `follow` rank 0's orders before each vote.
    """

    def __init__(
        self,
        executor: Executor,
        config: Config,
        table: Table = TABLE,
        *,
        decode: Decode | None = None,
        clock: Callable[[], float] = float,
        stopwatch: Stopwatch | None = None,
        observers: Sequence[Observer] = (),
        rank: int = 0,
        poll: Poll | None = None,
    ) -> None:
        invariants.check_start_up(executor.capabilities, table)
        self.executor = executor
        self.scheduler = Scheduler(config, executor.capabilities, clock)
        self.machine = Machine(table)
        self.observers = list(observers)
        self.rank = rank
        self.mirror: Mirror | None = None
        self._decode, self._stopwatch, self._poll = decode, stopwatch, poll
        self._unmeasured: list[Step] = []
        self._cursor = Cursor(table.initial)
        self._steps = 0
        self.submitted = 0  # The next request gets this id.
        self._in_flight: Step | None = None

    @property
    def phase(self) -> str:
        """Return the phase of the last step."""
        return self._cursor.state

    @property
    def has_requests(self) -> bool:
        return bool(self.scheduler.active or self.scheduler.waiting)

    @property
    def busy(self) -> bool:
        """Say whether another step would do or report anything."""
        return self.has_requests or bool(self.scheduler.events) or self.phase != self.machine.table.initial

    def check(self, prompt: Sequence[int], params: SamplingParams) -> list[int]:
        """Return the prompt as plain integers, if `submit` would take the request."""
        if self.mirror and self.rank:
            raise InvalidInputError(
                f"under tensor_parallel rank 0 takes all requests, and this is rank {self.rank}"
            )
        if self.mirror and isinstance(params, SamplingParams) and params.logits_processors:
            raise InvalidInputError("tensor_parallel cannot send logits_processors to the other ranks")
        config, vocab_size = self.scheduler.config, self.scheduler.capabilities.vocab_size
        has_text, scores_prompts = self._decode is not None, self.scheduler.capabilities.scores_prompts
        return check_request(prompt, params, config, vocab_size, has_text=has_text, can_score=scores_prompts)

    def submit(self, prompt: Sequence[int], params: SamplingParams) -> int:
        return self.submit_all([(prompt, params)])[0]

    def submit_all(self, requests: Sequence[tuple[Sequence[int], SamplingParams]]) -> list[int]:
        """Queue every request, or none if one is refused."""
        accepted = [
            new_request(number, self.check(prompt, params), params, self.scheduler.config, self._decode)
            for number, (prompt, params) in enumerate(requests, self.submitted)
        ]
        self.submitted += len(accepted)
        self.scheduler.waiting.update({request.id: request for request in accepted})
        if self.mirror:
            self.mirror.changes += (Change(own.id, tuple(own.tokens), own.params) for own in accepted)
        return [request.id for request in accepted]

    def abort(self, request_id: int) -> None:
        """The next step reports the result. A request that has ended already is left alone."""
        scheduler = self.scheduler
        if request := scheduler.active.get(request_id) or scheduler.waiting.get(request_id):
            if self.mirror and self.rank == 0:
                self.mirror.changes.append(Change(request_id))
            with self._recovering():
                self.machine.fire(self._cursor, Trigger.ABORT)
                scheduler.emit(cut_short(request, scheduler.clock()))
                self._release(scheduler.reclaim([request_id]))

    def follow(self, orders: Orders) -> None:
        """Learn rank 0's timings. Any other rank also does what rank 0's host has done."""
        assert self.mirror is not None
        for seconds in orders.seconds:
            self._learn(*self.mirror.untimed.pop(0), seconds)
        for change in orders.changes if self.rank else ():
            if change.params is None:
                self.abort(change.request)
            else:
                self.scheduler.waiting[change.request] = new_request(
                    change.request, list(change.prompt), change.params, self.scheduler.config, self._decode
                )

    def step(self) -> list[Event]:
        """Take one transition."""
        with self._recovering():
            votes = self._poll(self.vote()) if self._poll else [self._prepare()]
        return self.advance(votes)

    def vote(self) -> SyncInfo:
        """Settle who is active, and say what this rank needs of the next step. `advance` must follow."""
        own, table, plans = self._prepare(), self.machine.table, {}
        for phase in table.successors(self.phase):
            if issubclass((stage := stage_of(table, phase)).outcome_type, TargetOutcome):
                plans[phase] = stage.plan(self.scheduler)
        loads = {phase: Load.of([entry.rows for entry in plan.entries]) for phase, plan in plans.items()}
        rows = fingerprint(self.scheduler, [plans[phase] for phase in sorted(plans)]) if self.mirror else None
        return attrs.evolve(own, loads=loads, fingerprint=rows)

    def advance(self, votes: Sequence[SyncInfo]) -> list[Event]:
        """Take the transition that the votes of all ranks enable."""
        with self._recovering():
            settled = self._take_row(votes)
        # Observers come last, so that one that raises leaves the loop sound and the events still to be had.
        for step in settled:
            for observer in self.observers:
                observer(step)
            if step.violation:
                raise step.violation
            strict = step.exception if self.scheduler.config.raise_drafter_errors else None
            if strict and isinstance(stage_of(self.machine.table, step.row.target), DrafterStage):
                raise strict
        events, self.scheduler.events = self.scheduler.events, []
        return events

    def _take_row(self, votes: Sequence[SyncInfo]) -> list[Step]:
        """Launch the next step, and return those that have been settled."""
        scheduler, agreed = self.scheduler, agree(votes)
        row = self.machine.fire(self._cursor, Trigger.STEP, agreed.facts)
        stage = stage_of(self.machine.table, row.target)
        started = scheduler.clock()
        scheduler.agreed_depth = agreed.max_depth
        plan = stage.plan(scheduler)
        if len(votes) > 1 and row.target in agreed.loads:
            plan = attrs.evolve(plan, padding=agreed.loads[row.target])
        stage.begin(scheduler, plan)
        step = Step(self.rank, self._steps, row, plan, started)
        self._steps += 1
        earlier, self._in_flight, scheduler.in_flight = self._in_flight, None, None
        step = self._guarded(self._launch, step)

        # The device now has this step to work on while the host waits for the one before and commits it.
        settled = [self._settle(earlier)] if earlier else []
        if step.went_well and self.machine.enabled(self.phase, Trigger.OVERLAP, agreed.facts):
            self.machine.fire(self._cursor, Trigger.OVERLAP, agreed.facts)
            self._in_flight, scheduler.in_flight = step, plan
        else:
            settled.append(self._settle(step))
        if not any(step.violation for step in settled):
            self._release(scheduler.reclaim(list(scheduler.ledger.held)))
        return settled

    @contextlib.contextmanager
    def _recovering(self) -> Iterator[None]:
        """An interrupt can leave any change half made, so the active requests are then given up."""
        try:
            yield
        except (RuleViolationError, RankError):
            raise
        except BaseException:
            self._in_flight = None
            self._release(self.scheduler.start_over())
            raise

    def _prepare(self) -> SyncInfo:
        scheduler = self.scheduler
        self._release(scheduler.make_room())
        scheduler.admit()
        decision.decide_round(scheduler)
        facts = decision.derive_facts(scheduler, self.machine.table.extra_facts)
        return SyncInfo(self._steps, self.phase, facts, scheduler.scheduled_depth)

    def _launch(self, step: Step, found: dict[str, Any]) -> None:
        phase, plan = step.row.target, step.plan
        stage = stage_of(self.machine.table, phase)
        invariants.check_type(phase, plan, stage.plan_type)
        invariants.check_plan(plan, self.scheduler)
        stop = self._stopwatch() if self._stopwatch and self.scheduler.config.measures_costs else None
        outcome = stage.run(self.executor, plan)
        invariants.check_type(phase, outcome, stage.outcome_type)
        if isinstance(outcome, TargetOutcome):
            self.scheduler.carry = outcome.carry
        found["outcome"], found["device_seconds"] = outcome, stop() if stop else None
        invariants.check_outcome(plan, outcome, self.scheduler.capabilities)

    def _read(self, step: Step, found: dict[str, Any]) -> None:
        assert isinstance(step.outcome, TargetOutcome)
        picks = step.outcome.wait()
        invariants.check_picks(step.plan, picks)
        invariants.check_scores(step.plan, step.outcome)
        found["picks"] = picks

    def _guarded(self, action: Callable[[Step, dict[str, Any]], None], step: Step) -> Step:
        """Time an action. The step gets the fields that the action has found, and whatever went wrong."""
        clock, found = self.scheduler.clock, dict[str, Any]()
        began = clock() - step.seconds
        try:
            action(step, found)
        except RuleViolationError as violation:
            found["violation"] = violation
        except RankError:
            raise
        except Exception as error:
            found["exception"] = error
        return attrs.evolve(step, seconds=clock() - began, **found)

    def _settle(self, step: Step) -> Step:
        """Read a step's picks and commit them, or else fail its requests."""
        stage = stage_of(self.machine.table, step.row.target)
        if isinstance(step.outcome, TargetOutcome) and step.went_well:
            step = self._guarded(self._read, step)
        if step.exception is not None:
            if any(self.scheduler.live(step.plan)):
                self.machine.fire(self._cursor, Trigger.FAIL)
            stage.fail(self.scheduler, step.plan, step.exception)
        elif step.violation is None:
            stage.commit(self.scheduler, step.plan, step.outcome, step.picks)
            self._measure(step)
        return step

    def _measure(self, newest: Step) -> None:
        self._unmeasured.append(newest)
        if self.mirror and self.scheduler.config.measures_costs and newest.outcome:
            self.mirror.untimed.append((newest.plan, newest.outcome))
        while self._unmeasured:
            step = self._unmeasured[0]
            if (seconds := step.device_seconds() if step.device_seconds else step.seconds) is None:
                return
            assert step.outcome is not None
            count_drafter_prefill(self.scheduler, step.plan, seconds)
            if self.scheduler.config.measures_costs:
                if self.mirror is None:
                    self._learn(step.plan, step.outcome, seconds)
                elif self.rank == 0:
                    self.mirror.seconds.append(seconds)
            del self._unmeasured[0]

    def _learn(self, plan: Plan, outcome: Outcome, seconds: float) -> None:
        self.scheduler.costs = learn_cost(self.scheduler.costs, plan, outcome, seconds)

    def _release(self, requests: Iterable[int]) -> None:
        for request in requests:
            self.executor.release(request)
