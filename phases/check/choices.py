"""This toy executor leaves every outcome open: failure, acceptance and ending are choices."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import attrs

from phases.errors import Rule, RuleViolationError
from phases.host.shapes import ROOT, lineage
from phases.outcomes import Pick
from phases.plans import DecodePlan, DraftPlan, Plan, VerifyPlan
from phases.toy import EOS, InjectedFaultError, Script, ToyExecutor
from phases.toy.device import Job
from phases.toy.executor import Wait

T = TypeVar("T")
Choices = tuple[int, ...]


class Chooser:
    """A chooser answers one step's questions from a list, and with the first option once that runs out."""

    def __init__(self) -> None:
        self.begin(())

    def begin(self, choices: Choices) -> None:
        self._given = choices
        self.made: Choices = ()
        self._widths: list[int] = []
        # These record what the choices came to, by request.
        self.endings: dict[int, int] = {}  # Each value is the position of EOS.
        self.failed: set[int] = set()

    def choose(self, options: Sequence[T]) -> T:
        index = self._given[len(self.made)] if len(self.made) < len(self._given) else 0
        self.made += (index,)
        self._widths.append(len(options))
        return options[index]

    def every_way(self) -> Iterator[None]:
        """Pause once for each way to answer, while the caller runs the same step from the same state."""
        pending: list[Choices] = [()]
        while pending:
            self.begin(given := pending.pop())
            yield
            for place in range(len(given), len(self.made)):
                pending += ((*self.made[:place], index) for index in range(self._widths[place] - 1, 0, -1))

    def maybe_fail(self, plan: Plan, moment: str) -> None:
        if plan.batch > 0 and self.choose((False, True)):
            self.failed.update(entry.request for entry in plan.entries)
            raise InjectedFaultError(moment)


@attrs.frozen
class OpenWait(Wait):
    """An ending is put in as the picks are read, so that no earlier state has to remember it."""

    chooser: Chooser

    def __call__(self) -> Sequence[Pick]:
        self.chooser.maybe_fail(self.job.plan, "while waiting")
        picks = []
        for entry in self.job.plan.picking:
            pick = self.job.results.picks[entry.request]
            if (index := self.chooser.choose((None, *range(len(pick.tokens))))) is not None:
                self.chooser.endings.setdefault(entry.request, self.job.plan.first_pick(entry) + index)
                pick = attrs.evolve(pick, tokens=(*pick.tokens[:index], EOS, *pick.tokens[index + 1 :]))
            picks.append(pick)
        return picks


@attrs.define
class OpenExecutor(ToyExecutor):
    """Work runs at launch. It runs in order, so a later time would give the same results."""

    chooser: Chooser = attrs.field(kw_only=True)
    # Each request's draft is right along this path, which is kept until it is verified.
    paths: dict[int, tuple[int, ...]] = attrs.field(init=False, factory=dict)
    in_flight: list[Job] = attrs.field(init=False, factory=list)  # `Rank` takes them off as they settle.

    def launch(self, plan: Plan) -> Job:
        paths, first = self.paths, plan.parts[0]
        if isinstance(first, DecodePlan | VerifyPlan):
            self.paths = {}
        self.chooser.maybe_fail(plan, "at launch")
        if isinstance(plan, DraftPlan):
            self.script = self._choose_drafts(plan)
        job = super().launch(plan)
        self.drain(job)
        drafted = first.proposal.counts if isinstance(first, VerifyPlan) else {}
        for request, pick in job.results.picks.items():
            if drafted.get(request) and pick.path != paths[request]:
                detail = f"a copy of the target drafted {paths[request]}, but {pick.path} was accepted"
                raise RuleViolationError(Rule.CAUGHT_UP, plan.phase, detail)
        return job

    def launch_target(self, plan: Plan) -> Wait:
        self.in_flight.append(job := self.launch(plan))
        return OpenWait(self, job, False, self.chooser)

    def release(self, request: int) -> None:
        self.paths.pop(request, None)
        super().release(request)

    def _choose_drafts(self, plan: DraftPlan) -> Script:
        """Choose for each request the last node that is right, the root if none is, or no draft at all."""
        ends = {e.request: self.chooser.choose((*range(ROOT, e.rows), None)) for e in plan.entries}
        accept = {request: node for request, node in ends.items() if node is not None}
        self.paths = {request: lineage(plan.shape.parents, node) for request, node in accept.items()}
        return Script(accept=accept, silent=frozenset(ends.keys() - accept.keys()))
