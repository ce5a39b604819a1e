"""Chooses the drafts that give the most tokens per second. Pure functions of measurements."""

import functools
from collections import Counter
from collections.abc import Sequence

import attrs

from phases.estimates.costs import Costs

MAX_CANDIDATES = 16  # Totals of nodes whose cost is worked out.
MARGIN = 1.02  # What speculation must promise over plain decoding.
HORIZON = 64  # The most tokens over which catching up is expected to pay for itself.


@attrs.frozen
class Candidate:
    """A request that could draft."""

    chance: float  # That a draft token is accepted, given that its parent was.
    max_depth: int
    backlog: int = 0  # Tokens that the drafter must take before it can draft.
    remaining: int = HORIZON  # Tokens that the request may still produce.


@attrs.frozen
class Choice:
    depths: tuple[int, ...]  # For each candidate; 0 is plain decoding.
    tokens_per_second: float


def choose(candidates: Sequence[Candidate], batch: int, costs: Costs) -> Choice:
    """Add draft tokens, likeliest first, and stop where the round's rate is highest.

    `batch` counts every running request, since each has a row in the target's forward.
    """
    plain = costs.target(batch)
    if not plain:
        return Choice((0,) * len(candidates), 0.0)  # Decoding once gives a first measurement.
    nodes = sorted(
        (-(candidate.chance**depth), depth, index)
        for index, candidate in enumerate(candidates)
        for depth in range(1, candidate.max_depth + 1)
    )
    level_seconds = functools.cache(costs.drafter.__call__)
    stride = -(-len(nodes) // MAX_CANDIDATES)
    best_rate, best_count = MARGIN * batch / plain, 0
    tokens, backlog, horizon = float(batch), 0, HORIZON
    levels: Counter[int] = Counter()  # Rows by depth; depth 1 stands for the catch-up after the round.
    for count, (chance, depth, index) in enumerate(nodes, 1):
        tokens -= chance
        levels[depth] += 1
        if depth == 1:
            backlog, horizon = backlog + candidates[index].backlog, min(horizon, candidates[index].remaining)
        if count % stride == 0 or count == len(nodes):
            seconds = costs.target(batch + count) + sum(map(level_seconds, levels.values()))
            seconds += costs.drafter(backlog) * min(1.0, tokens / batch / horizon)
            if tokens / seconds > best_rate:
                best_rate, best_count = tokens / seconds, count
    depths = Counter(index for _, _, index in nodes[:best_count])
    return Choice(tuple(depths[index] for index in range(len(candidates))), best_rate)


@attrs.frozen
class Prices:
    """The tokens that a round could have made in the time that a piece of draft takes."""

    nodes: tuple[float, ...]  # For verifying 1, 2, ... nodes.
    level: float  # For one more forward of the drafter.


def prices(choice: Choice, own_depth: int, nodes: int, batch: int, costs: Costs) -> Prices:
    """For one request, if the others draft as chosen."""
    rate, others = choice.tokens_per_second, batch + sum(choice.depths) - own_depth
    base, drafting = costs.target(others), sum(depth > 0 for depth in choice.depths)
    return Prices(
        nodes=tuple(rate * (costs.target(others + count) - base) for count in range(1, nodes + 1)),
        level=rate * costs.drafter(drafting) / drafting,
    )
