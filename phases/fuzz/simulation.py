"""A simulation plays actions on several ranks that step in lockstep."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import attrs

from phases.errors import InvalidInputError, Rule, RuleViolationError
from phases.fuzz import audits
from phases.fuzz.cases import Abort, Action, Advance, Case, Fail, Setup, Submit
from phases.fuzz.failures import BrokenError, FuzzFailureError
from phases.fuzz.properties import Property
from phases.fuzz.rank import CountingMachine, Rank
from phases.fuzz.targets import Target
from phases.machine.rows import Row, Table
from phases.plans import Plan
from phases.requests import LIFECYCLE
from phases.toy.faults import hushed_failures
from phases.toy.situations import Situation

# This many transitions in a row may have no rows on any rank. After an abort, a round runs out empty.
_MAX_EMPTY = 4


class Tally:
    """A tally counts what a number of simulations have covered."""

    def __init__(self, table: Table) -> None:
        self.examples = 0
        self.transitions = 0
        self.taken: Counter[Row] = Counter()
        self.met: Counter[Situation] = Counter()
        self.rows = (*table.rows, *LIFECYCLE.rows)
        self.machines = CountingMachine(table, self.taken), CountingMachine(LIFECYCLE, self.taken)

    @property
    def missed(self) -> list[Row]:
        """List the rows of the phase table and of the lifecycle that were never taken."""
        return [row for row in self.rows if not self.taken[row]]


class Simulation:
    def __init__(self, target: Target, setup: Setup, tally: Tally) -> None:
        tally.examples += 1
        self.case = Case(setup, ())
        self._tally = tally
        self._trail: list[list[Plan]] = []  # Each transition has a plan for each rank.
        self._empty = 0
        with self._reporting():
            self._ranks = [Rank(target, setup, n, *tally.machines, tally.met) for n in range(setup.ranks)]

    @property
    def busy(self) -> bool:
        return any(rank.loop.busy for rank in self._ranks)

    def apply(self, action: Action) -> None:
        self.case = attrs.evolve(self.case, actions=(*self.case.actions, action))
        ranks = self._ranks
        with self._reporting():
            match action:
                case Submit():
                    ranks[action.rank % len(ranks)].submit(action)
                case Advance():
                    for _ in range(action.transitions):
                        self._transition()
                case Fail():
                    # An interrupted rank would leave the others waiting, so among several it only fails.
                    at = "launch" if action.at == "interrupt" and ranks[1:] else action.at
                    ranks[action.rank % len(ranks)].injector.fault = at
                    self._empty = 0
                case Abort():
                    if unfinished := [(rank, request) for rank in ranks for request in rank.unfinished]:
                        rank, request = unfinished[action.request % len(unfinished)]
                        rank.abort(request)
                        self._empty = 0

    def drain(self) -> None:
        with self._reporting():
            while self.busy:
                self._transition()

    def _transition(self) -> None:
        busy, plans = self.busy, list[Plan]()
        self._trail.append(plans)
        self._tally.transitions += 1
        # At worst a round lies between any two chunks, and a drafter catches up on each request by the token.
        patience = self.case.setup.max_context * (6 + sum(len(rank.requests) for rank in self._ranks))
        votes = [rank.vote() for rank in self._ranks]
        batch = max(len(rank.loop.scheduler.running) for rank in self._ranks)
        for rank in self._ranks:
            plans.append(rank.advance(votes, patience))
        if len(set(phases := [rank.loop.phase for rank in self._ranks])) > 1:
            raise BrokenError(Rule.LOCKSTEP, f"the ranks are in {', '.join(phases)}")
        if plans[1:]:
            audits.audit_agreement(plans, batch, dict(self.case.setup.schedule))
        self._empty = self._empty + 1 if busy and not any(plan.entries for plan in plans) else 0
        if self._empty > _MAX_EMPTY:
            raise BrokenError(
                Property.PROGRESS, f"there is work, but {self._empty} steps in a row were empty"
            )

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            with hushed_failures():
                yield
        except BrokenError as broken:
            raise self._failure(broken.name, str(broken)) from broken.__cause__
        except RuleViolationError as violation:
            raise self._failure(violation.rule, f"in {violation.phase}, {violation.detail}") from None
        except InvalidInputError:
            raise
        except Exception as error:
            raise self._failure(Property.NO_CRASH, f"{type(error).__name__}: {error}") from error

    def _failure(self, name: Rule | Property, detail: str) -> FuzzFailureError:
        trail = [" | ".join(map(_describe, plans)) or "(the step that failed)" for plans in self._trail]
        return FuzzFailureError(name, detail, self.case, trail)


def _describe(plan: Plan) -> str:
    return " ".join([plan.phase, *(f"{e.request}:[{e.start},{e.end})" for e in plan.entries)])


def replay(target: Target, case: Case, tally: Tally | None = None) -> None:
    """Play a case to its end. Raise `FuzzFailureError` if it breaks anything."""
    simulation = Simulation(target, case.setup, tally or Tally(target.table))
    for action in case.actions:
        simulation.apply(action)
    simulation.drain()
