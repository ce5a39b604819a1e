"""One model follows a rank through its votes and steps, and holds each to the shipped policies."""

from collections.abc import Mapping, Sequence

from phases.contract.lockstep import SyncInfo
from phases.fuzz.outputs import Expectation
from phases.fuzz.policies import admission
from phases.fuzz.policies.cache import CacheModel
from phases.fuzz.policies.rounds import RoundModel
from phases.fuzz.policies.view import View
from phases.fuzz.properties import Breaches
from phases.plans import DraftExtendPlan, Plan


class PolicyModel:
    def __init__(self, view: View) -> None:
        self._view, self._cache, self._round = view, CacheModel(view), RoundModel(view)
        self._tables: Mapping[int, Sequence[int]] = {}
        self._slots: Mapping[int, int] = {}

    def before_vote(self) -> None:
        self._tables = dict(self._view.scheduler.ledger.held)
        self._slots = {request.id: self._view.slots(request) for request in self._view.active}

    def after_vote(
        self,
        vote: SyncInfo,
        preempted: Sequence[int],
        admitted: Sequence[Expectation],
        proposed: Mapping[int, int],
    ) -> Breaches:
        if preempted:
            yield from admission.audit_preemption(self._view, preempted, self._tables, self._slots)
        yield from self._cache.audit_evictions(freed=bool(preempted))
        for request in admitted:
            yield from self._cache.audit_admission(request)
        yield from admission.audit_admission(self._view, self._cache, admitted)
        yield from self._round.audit_vote(vote, proposed)

    def before_step(self, max_depth: int, proposed: Mapping[int, int]) -> None:
        self._round.foresee(max_depth, proposed)

    def after_step(self, plan: Plan, advanced: Sequence[Expectation], committed: Sequence[Plan]) -> Breaches:
        """`plan` was launched, and the `committed` ones took the `advanced` requests further."""
        yield from self._round.audit_plan(plan)
        caught_up = any(isinstance(each, DraftExtendPlan) for each in committed)
        yield from self._cache.audit_stores(plan, advanced, caught_up=caught_up)
        yield from self._cache.audit_evictions(plan)

    def after_abort(self) -> Breaches:
        return self._cache.audit_evictions()
