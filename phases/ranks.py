"""The `lockstep` rule: every rank takes the same row, from facts that all have agreed."""

import functools
import operator
from collections.abc import Sequence

import attrs

from phases.errors import Rule, RuleViolationError
from phases.guards import Facts


@attrs.frozen
class Vote:
    """What one rank tells the others before a step."""

    step: int
    phase: str
    facts: Facts


def agree(votes: Sequence[Vote]) -> Facts:
    first = votes[0]
    for rank, vote in enumerate(votes):
        if (vote.step, vote.phase) != (first.step, first.phase):
            detail = f"rank 0 has taken {first.step} steps; rank {rank} is in {vote.phase} after {vote.step}"
            raise RuleViolationError(Rule.LOCKSTEP, first.phase, detail)
    return functools.reduce(operator.or_, (vote.facts for vote in votes))
