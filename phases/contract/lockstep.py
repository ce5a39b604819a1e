"""The `lockstep` rule: every rank takes the same row, on terms that all have agreed."""

import functools
import operator
from collections.abc import Callable, Sequence

import attrs

from phases.errors import Rule, RuleViolationError
from phases.guards import Facts
from phases.host.shapes import MAX_DRAFT_TOKENS


@attrs.frozen
class Load:
    """The size of a target forward."""

    requests: int = 0
    rows: int = 0
    width: int = 0  # The most rows of one request.

    @classmethod
    def of(cls, rows: Sequence[int]) -> "Load":
        """`rows` has a count for each request."""
        return cls(len(rows), sum(rows), max(rows, default=0))

    def __or__(self, other: "Load") -> "Load":
        """The smallest load that covers both."""
        return Load(
            max(self.requests, other.requests), max(self.rows, other.rows), max(self.width, other.width)
        )


@attrs.frozen
class Terms:
    """What the next step needs, whichever phase it turns out to be. No timing goes into the depth."""

    facts: Facts
    depth: int = MAX_DRAFT_TOKENS  # The deepest draft allowed.
    chunk: Load = attrs.field(factory=Load)  # For `EXTEND`.
    round: Load = attrs.field(factory=Load)  # For `DECODE` or `VERIFY`.

    def __or__(self, other: "Terms") -> "Terms":
        facts, depth = self.facts | other.facts, min(self.depth, other.depth)
        if not depth:
            facts = attrs.evolve(facts, speculating=False, drafter_behind=False)
        return Terms(facts, depth, self.chunk | other.chunk, self.round | other.round)


@attrs.frozen
class Vote:
    """What one rank tells the others before a step."""

    step: int
    phase: str
    terms: Terms


Poll = Callable[[Vote], Sequence[Vote]]  # Gives every rank's vote for this rank's own.


def agree(votes: Sequence[Vote]) -> Terms:
    first = votes[0]
    for rank, vote in enumerate(votes):
        if (vote.step, vote.phase) != (first.step, first.phase):
            detail = f"rank 0 has taken {first.step} steps; rank {rank} is in {vote.phase} after {vote.step}"
            raise RuleViolationError(Rule.LOCKSTEP, first.phase, detail)
    return first.terms if len(votes) == 1 else _merged(frozenset(vote.terms for vote in votes))


@functools.lru_cache(maxsize=1)  # Simulated ranks all ask the same question in turn.
def _merged(terms: frozenset[Terms]) -> Terms:
    return functools.reduce(operator.or_, terms)
