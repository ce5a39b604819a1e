"""A rank pairs one production loop with what an outsider has seen of it. Every move is checked at once."""

import functools
from collections import Counter
from collections.abc import Sequence

import attrs

from phases.check.bounds import Scenario
from phases.check.choices import Chooser, OpenExecutor
from phases.check.properties import BrokenError, Property, most_urgent, must_overlap
from phases.contract.lockstep import SyncInfo, agree
from phases.errors import Rule
from phases.host.results import Event
from phases.loop import Loop, Step
from phases.machine.rows import Phase, Trigger
from phases.machine.runtime import Machine
from phases.mirror import Mirror
from phases.plans import Entry
from phases.requests import Request, State
from phases.toy import InjectedFaultError, Output, plain_output, situations
from phases.toy.situations import Situation


@attrs.frozen(eq=False)
class Setup:
    """All ranks of a scenario share one set-up."""

    scenario: Scenario
    phases: Machine
    lifecycle: Machine
    priority: bool
    chooser: Chooser = attrs.field(factory=Chooser)
    met: Counter[Situation] = attrs.field(factory=Counter)


@attrs.define
class Client:
    """A client stands for a request whose result has not been reported."""

    number: int  # The requests of all ranks share one numbering.
    tiny: bool
    received: int = 0  # It has received this many tokens.
    state: State = State.WAITING  # It follows from where the scheduler keeps it, and what it has emitted.


@attrs.define
class Rank:
    setup: Setup
    loop: Loop
    clients: dict[int, Client] = attrs.field(factory=dict)  # The key is the loop's request id.
    after_chunk: bool = False
    follower: "Rank | None" = None  # It has no clients, and is held to whatever this rank does.

    @classmethod
    def start(cls, setup: Setup, rank: int = 0) -> "Rank":
        first = cls._alone(setup, rank)
        if setup.scenario.mirrored:
            first.follower = cls._alone(setup, rank + 1)
            first.loop.mirror, first.follower.loop.mirror = Mirror(), Mirror()
        return first

    @classmethod
    def _alone(cls, setup: Setup, rank: int) -> "Rank":
        config, drafter, model = setup.scenario.config, setup.scenario.toy_drafter, setup.scenario.model
        executor = OpenExecutor(config, drafter, model, batch_sizes=(2,), chooser=setup.chooser)
        loop = Loop(executor, config, setup.phases.table, rank=rank)
        loop.machine = setup.phases
        return cls(setup, loop)

    @property
    def executor(self) -> OpenExecutor:
        assert isinstance(self.loop.executor, OpenExecutor)
        return self.loop.executor

    @property
    def requests(self) -> dict[int, Request]:
        scheduler = self.loop.scheduler
        return scheduler.active | scheduler.waiting

    @property
    def abortable(self) -> list[int]:
        return [client.number for client in self.clients.values() if client.state is not State.FINISHED]

    @property
    def at_rest(self) -> bool:
        return not self.clients and not self.loop.busy

    def submit(self, number: int, tiny: bool) -> None:
        request_id = self.loop.submit(*self.setup.scenario.request(number, tiny))
        self.requests[request_id].lifecycle = self.setup.lifecycle
        self.clients[request_id] = Client(number, tiny)
        self._check(self.requests)

    def abort(self, number: int) -> None:
        requests, phase = self.requests, self.loop.phase
        request_id = next(key for key, client in self.clients.items() if client.number == number)
        self.setup.met.update(situations.in_abort(self.loop.scheduler, request_id))
        self.loop.abort(request_id)
        self.clients[request_id].state = State.FINISHED
        self._check_phase(phase, "an abort")
        self._check(requests)

    def vote(self) -> SyncInfo:
        requests = self.requests
        preemptions = {request_id: request.preemptions for request_id, request in requests.items()}
        vote = self.loop.vote()
        if self.follower and self.loop.mirror:
            self.follower.loop.follow(self.loop.mirror.take_orders())
            agree([vote, self.follower.loop.vote()])
        for request_id, client in self.clients.items():
            if request_id in self.loop.scheduler.active:
                # With the cache, one that was preempted may come straight back on another's pages.
                if (
                    client.state is not State.RUNNING
                    or requests[request_id].preemptions > preemptions[request_id]
                ):
                    client.state = State.PREFILLING
            elif client.state in (State.PREFILLING, State.RUNNING):
                client.state = State.PREEMPTED
        self._check(requests)
        return vote

    def advance(self, votes: Sequence[SyncInfo]) -> list[Event]:
        loop, requests, facts = self.loop, self.requests, agree(votes).facts
        previous = loop.phase
        settled: list[Step] = []
        rows = loop.machine.enabled(previous, Trigger.STEP, facts)
        loop.observers.append(settled.append)
        events = loop.advance(votes)
        loop.observers.pop()
        self._check_phase(phase := rows[0].target, "a failure")

        expected, reason = most_urgent(previous, facts, after_chunk=self.after_chunk)
        # A phase of the table's own may come at any time.
        if self.setup.priority and phase != expected and phase in Phase.__members__:
            raise BrokenError(Property.PRIORITY, f"{expected} must come next, as {reason}; took {rows[0]}")
        plan = loop.scheduler.in_flight or settled[-1].plan
        if (mode := plan.parts[0].mode) in (Phase.EXTEND, Phase.DECODE, Phase.VERIFY):
            self.after_chunk = mode == Phase.EXTEND

        for step in settled:
            if self.setup.scenario.hybrid:
                self.setup.met.update(situations.in_step(step, requests, loop.scheduler))
            if not isinstance(step.exception, InjectedFaultError | None):
                raise BrokenError(Property.NO_CRASH, f"{step.row.target} raised {step.error}")
        # Steps settle in order, so only the latest can still be in flight.
        in_flight = not any(step.number == votes[0].step for step in settled)
        waited = not in_flight and settled[-1].went_well and must_overlap(phase, facts)
        if (
            self.setup.priority
            and waited
            and any(r.trigger == Trigger.OVERLAP for r in loop.machine.table.rows)
        ):
            raise BrokenError(Property.PRIORITY, f"{phase} must stay in flight, as overlap is on")
        self.executor.in_flight = self.executor.in_flight[-1:] if in_flight else []
        for event in events:
            self._receive(event)
        self._check(requests)
        if self.follower:
            self._advance_follower(self.follower, votes, events)
        return events

    def _advance_follower(self, follower: "Rank", votes: Sequence[SyncInfo], events: Sequence[Event]) -> None:
        """Its executor has the same rows and logits, and so gets the same answers from the chooser."""
        chooser, flying = self.setup.chooser, len(self.executor.in_flight)
        chooser.begin(made := chooser.made)
        theirs = follower.loop.advance(votes)
        follower.executor.in_flight = follower.executor.in_flight[-1:] if flying else []
        if (theirs, chooser.made, follower.loop.phase) != (events, made, self.loop.phase):
            raise BrokenError(Rule.LOCKSTEP, "the follower has taken another step, or has other tokens")
        follower._check_pages()

    def _receive(self, event: Event) -> None:
        if (client := self.clients.get(event.request_id)) is None:
            raise BrokenError(Property.ENDS_ONCE, f"a request that has ended emitted {event}")
        chooser, result = self.setup.chooser, event.result
        plain = _plain(self.setup.scenario, client.number, client.tiny, chooser.endings.get(event.request_id))
        start, client.received = client.received, client.received + len(event.token_ids)
        if list(event.token_ids) != (expected := plain.token_ids[start : client.received]):
            detail = f"request {client.number} emitted {list(event.token_ids)}; plain decoding has {expected}"
            raise BrokenError(Property.SAME_OUTPUT, detail)

        reasons: set[str | None] = {None, "error"} if event.request_id in chooser.failed else {None}
        if client.state is State.FINISHED:
            reasons = {"abort"}
        elif client.received == len(plain.token_ids):
            reasons = {plain.finish_reason}
        if (reason := result.finish_reason if result else None) not in reasons:
            detail = f"request {client.number} has finish reason {reason} after {client.received} token(s)"
            raise BrokenError(Property.ENDS_ONCE, detail)
        if result is None:
            client.state = State.RUNNING
        elif result.token_ids != plain.token_ids[: client.received]:
            raise BrokenError(Rule.ONE_COMMIT, f"request {client.number}'s result differs from its events")
        else:
            del self.clients[event.request_id]

    def _check_phase(self, expected: str, cause: str) -> None:
        if self.loop.phase != expected:
            detail = f"{cause}, which one rank alone sees, moved it from {expected} to {self.loop.phase}"
            raise BrokenError(Rule.LOCKSTEP, detail)

    def _check(self, requests: dict[int, Request]) -> None:
        """`requests` are those from before the move, so that the ones it ended are among them."""
        present = self.requests
        for request_id, request in (requests | present).items():
            client = self.clients.get(request_id)
            expected = client.state if client else State.FINISHED
            if request.state != expected:
                raise BrokenError(
                    Property.LIFECYCLE, f"a request is {expected}, but its row led to {request.state}"
                )
            if (request_id in present) == (expected is State.FINISHED):
                detail = "was dropped without a result" if client else "has ended, but is still scheduled"
                raise BrokenError(Property.ENDS_ONCE, f"a request {detail}")
        self._check_pages()

    def _check_pages(self) -> None:
        ledger, executor = self.loop.scheduler.ledger, self.executor
        if fault := ledger.partition_fault(shared=self.setup.scenario.prefix_cache):
            raise BrokenError(Rule.PAGE_LEDGER, fault)
        flying = {entry.request: entry for job in executor.in_flight for entry in job.plan.entries}
        for request_id, entry in flying.items():
            if (held := ledger.pages(request_id))[: len(entry.pages)] != entry.pages:
                detail = f"a step in flight uses pages {entry.pages}, but its request now holds {held}"
                raise BrokenError(Property.FREED_AFTER_FLIGHT, detail)
        if stale := ledger.held.keys() - self.loop.scheduler.active.keys() - flying.keys():
            raise BrokenError(Rule.PAGE_LEDGER, f"{len(stale)} request(s) hold pages without being active")
        if executor.tables.keys() - ledger.held.keys():
            raise BrokenError(Rule.PAGE_LEDGER, "a request lost its pages, and the executor was not told")
        for entry in flying.values():
            self._check_state_and_windows(entry)

    def _check_state_and_windows(self, in_flight: Entry) -> None:
        ledger = self.loop.scheduler.ledger
        lost: set[int | None] = set()
        if in_flight.state and ledger.target.states:
            holding = ledger.target.states.held[in_flight.request]
            lost |= set(attrs.astuple(in_flight.state)) - {None, holding.slot, *holding.saved}
        for window, table in in_flight.window_pages.items():
            seen = table[max(0, in_flight.start - window + 1) // ledger.page_size :]
            lost |= set(seen) - set(ledger.target.windows[window].held[in_flight.request])
        if lost:
            detail = f"a step in flight has lost the state slots or window pages {lost}"
            raise BrokenError(Property.FREED_AFTER_FLIGHT, detail)


@functools.lru_cache(maxsize=1024)
def _plain(scenario: Scenario, number: int, tiny: bool, end_at: int | None) -> Output:
    return plain_output(scenario.model, scenario.config, *scenario.request(number, tiny), end_at)
