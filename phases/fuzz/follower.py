"""A follower runs rank 0's requests by a clock of its own, and must take the very same steps."""

import random
from collections.abc import Sequence
from typing import cast

from phases.contract.lockstep import SyncInfo
from phases.errors import Rule
from phases.fuzz.cases import Setup
from phases.fuzz.clock import Clock
from phases.fuzz.failures import BrokenError
from phases.fuzz.injector import FaultInjector, InjectedInterrupt
from phases.fuzz.targets import Target
from phases.host.config import Config
from phases.loop import Step
from phases.mirror import Mirror, Orders
from phases.plans import DraftPlan, IdlePlan, Plan
from phases.protocol import Executor
from phases.scheduler import Scheduler


class Follower:
    def __init__(self, target: Target, setup: Setup, config: Config, rank: int) -> None:
        clock = Clock(setup, rank)
        self._injector = FaultInjector(target.executor(setup, config), clock.spend)
        self._loop = target.loop(cast(Executor, self._injector), config, rank)
        self._loop.mirror, self._loop.scheduler.clock = Mirror(), clock
        if setup.page_order:
            random.Random(setup.page_order).shuffle(self._loop.scheduler.ledger.free)
        self._settled: list[Step] = []
        self._loop.observers.append(self._settled.append)

    def vote(self, orders: Orders) -> SyncInfo:
        self._loop.follow(orders)
        return self._loop.vote()

    def advance(self, votes: Sequence[SyncInfo], fault: str | None, plan: Plan, leader: Scheduler) -> None:
        """Rank 0 has launched `plan`. Both have the same rows, so they meet the same faults."""
        self._injector.fault, scheduler = fault, self._loop.scheduler
        self._settled.clear()
        try:
            self._loop.advance(votes)
            own = scheduler.in_flight or self._settled[-1].plan
        except InjectedInterrupt:
            own = IdlePlan()
        for what, ours, theirs in (
            ("rows", _rows(own), _rows(plan)),
            ("tokens", _tokens(scheduler), _tokens(leader)),
            ("costs", scheduler.costs, leader.costs),
        ):
            if ours != theirs:
                detail = f"rank {self._loop.rank} has the {what} {ours}, but rank 0 has {theirs}"
                raise BrokenError(Rule.LOCKSTEP, detail)


def _rows(plan: Plan) -> object:
    orders = plan.orders if isinstance(plan, DraftPlan) else ()
    return (
        plan.phase,
        [(entry.request, entry.start, entry.rows, entry.pages) for entry in plan.entries],
        orders,
    )


def _tokens(scheduler: Scheduler) -> dict[int, list[int]]:
    return {number: request.tokens for number, request in (scheduler.active | scheduler.waiting).items()}
