"""Under tensor parallelism all ranks run the same requests. Rank 0 takes them, and tells the others.

A loop's next plan follows from its requests and its measured costs. So before each step rank 0 sends out
what its host has done, and its own timings, which every rank learns in place of its own.
"""

import zlib
from collections.abc import Sequence

import attrs

from phases.host.params import SamplingParams
from phases.outcomes import Outcome
from phases.plans import Plan
from phases.scheduler import Scheduler


@attrs.frozen
class Change:
    """The host has submitted this request, or else, without options, has aborted it."""

    request: int
    prompt: tuple[int, ...] = ()
    params: SamplingParams | None = None  # They have the seed that rank 0 drew.


@attrs.frozen
class Orders:
    changes: tuple[Change, ...] = ()
    seconds: tuple[float, ...] = ()  # The oldest steps that no rank has learnt from yet took this long.


@attrs.define
class Mirror:
    # Only rank 0 adds to these two.
    changes: list[Change] = attrs.field(factory=list)
    seconds: list[float] = attrs.field(factory=list)
    untimed: list[tuple[Plan, Outcome]] = attrs.field(factory=list)  # These steps wait for rank 0's timings.

    def take_orders(self) -> Orders:
        orders = Orders(tuple(self.changes), tuple(self.seconds))
        self.changes, self.seconds = [], []
        return orders


def fingerprint(scheduler: Scheduler, plans: Sequence[Plan]) -> int:
    """Sum up the requests, the round so far, and the rows of each target forward that may come next."""
    active = [
        (request.id, request.seed, len(request.tokens), request.tokens[-1], request.drafter_len)
        for request in scheduler.active.values()
    ]
    failed = [request.id for request in scheduler.active.values() if request.drafter_failed]
    depths = scheduler.choice and sorted(scheduler.choice.depths.items())
    rows = [[(entry.request, entry.start, entry.rows) for entry in plan.entries] for plan in plans]
    return zlib.crc32(repr((len(scheduler.waiting), active, failed, depths, rows)).encode())
