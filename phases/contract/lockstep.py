"""The `lockstep` rule has every rank take the same row, with a depth and a padding that all have agreed."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import attrs

from phases.errors import Rule, RuleViolationError
from phases.host.shapes import MAX_DRAFT_TOKENS
from phases.machine.facts import Facts


@attrs.frozen
class Load:
    """A load is the size of a target forward."""

    requests: int = 0
    rows: int = 0
    width: int = 0  # No request has more rows than this.

    @classmethod
    def of(cls, rows: Sequence[int]) -> "Load":
        """`rows` has a count for each request."""
        return cls(len(rows), sum(rows), max(rows, default=0))

    def __or__(self, other: "Load") -> "Load":
        """Return the smallest load that covers both."""
        return Load(
            max(self.requests, other.requests), max(self.rows, other.rows), max(self.width, other.width)
        )


@attrs.frozen
class SyncInfo:
    """Each rank tells the others this before a step, and `agree` merges what they have said."""

    step: int
    phase: str
    facts: Facts
    max_depth: int = MAX_DRAFT_TOKENS  # It comes from `draft_len_schedule` alone, and never from a timing.
    loads: Mapping[str, Load] = attrs.field(factory=dict)  # Each target phase that may come next has one.
    fingerprint: int | None = None  # Under tensor parallelism, it sums up the rows, which all ranks share.


Poll = Callable[[SyncInfo], Sequence[SyncInfo]]  # It takes this rank's vote, and returns every rank's.


def agree(votes: Sequence[SyncInfo]) -> SyncInfo:
    first = votes[0]
    if len(votes) == 1:
        return first
    for rank, vote in enumerate(votes):
        if (vote.step, vote.phase) != (first.step, first.phase):
            detail = f"rank 0 has taken {first.step} steps; rank {rank} is in {vote.phase} after {vote.step}"
            raise RuleViolationError(Rule.LOCKSTEP, first.phase, detail)
        if vote.fingerprint != first.fingerprint:
            detail = f"after {vote.step} steps, rank {rank} has other requests, tokens or rows than rank 0"
            raise RuleViolationError(Rule.LOCKSTEP, first.phase, detail)
    max_depth = min(vote.max_depth for vote in votes)
    facts = _merge_facts(frozenset(vote.facts for vote in votes), may_draft=max_depth > 0)
    loads: dict[str, Load] = {}
    for vote in votes:
        for phase, load in vote.loads.items():
            loads[phase] = loads[phase] | load if phase in loads else load
    return SyncInfo(first.step, first.phase, facts, max_depth, loads)


@functools.lru_cache(maxsize=4096)  # The same few combinations come up step after step.
def _merge_facts(each: frozenset[Facts], *, may_draft: bool) -> Facts:
    facts = functools.reduce(operator.or_, each)
    if may_draft:
        return facts
    return attrs.evolve(facts, speculating=False, drafter_behind=False, drafter_ready=False)
