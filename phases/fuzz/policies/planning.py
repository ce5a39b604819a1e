"""The planner's choice is held against the rate of each round that it could have chosen instead."""

import math
from collections.abc import Mapping, Sequence

from phases.estimates.costs import CostCurve
from phases.fuzz.policies.view import View
from phases.fuzz.properties import Breaches, Property
from phases.machine.rows import Phase
from phases.planner import HORIZON, MARGIN, MAX_TRIES, Choice


def audit_choice(view: View, choice: Choice, deepest: Mapping[int, int]) -> Breaches:
    """`deepest` has the depth to which each request could draft."""
    if not view.scheduler.costs.target(len(view.running)):
        if choice.depths:
            yield Property.BEST_DRAFT, f"the planner chose {choice.depths} with nothing measured"
        return
    earned = 2 + int(3 * view.scheduler.acceptance.hits)
    deepest = {number: min(depth, earned) for number, depth in deepest.items()}
    prior = view.scheduler.acceptance.chance()
    chances = {number: view.scheduler.active[number].acceptance.chance(prior) for number in deepest}
    has_graph = _padded(view, len(view.running)) is not None
    # Each round has one draft token more than the one before it: the likeliest that is left. In a graph,
    # each request has one more.
    rounds: list[dict[int, int]] = [{}]
    while left := [number for number in deepest if rounds[-1].get(number, 0) < deepest[number]]:
        following = {number: rounds[-1].get(number, 0) + 1 for number in left}
        _, depth, number = min((-(chances[n] ** depth), depth, n) for n, depth in following.items())
        rounds.append(rounds[-1] | (following if has_graph else {number: depth}))
    if choice.depths not in rounds:
        yield Property.BEST_DRAFT, f"{choice.depths} are not the likeliest tokens within {deepest}"
        return
    rates = [_rate(view, chances, depths) for depths in rounds]
    rates[0] *= MARGIN
    rate = rates[rounds.index(dict(choice.depths))]
    if not math.isclose(rate, choice.tokens_per_second):
        yield Property.BEST_DRAFT, f"{choice} gives {rate} tokens a second"
    # With more rounds than tries, the planner may pass over some, but never over a whole run of better ones.
    run = 1 if has_graph else math.ceil((len(rounds) - 1) / MAX_TRIES)
    rivals = (min(rates[first : first + run]) for first in range(1, len(rates)))
    if (best := max(rates[0], *rivals)) > rate * (1 + 1e-9):
        yield Property.BEST_DRAFT, f"{choice.depths} give {rate:.4g} tokens a second, and others {best:.4g}"


def _padded(view: View, requests: int) -> int | None:
    sizes = view.capabilities.buckets.batch_sizes
    return min((size for size in sizes if 0 < requests <= size), default=None)


def _forward(view: View, curve: CostCurve, phase: str, requests: int, width: int, rows: float) -> float:
    """The smallest graph that holds a forward sets its cost. Without one, its own rows do."""
    size = _padded(view, requests)
    widths = [own for own in view.capabilities.buckets.widths.get(phase, ()) if own >= width]
    return curve.of_graph(size * min(widths)) if size and widths else curve(rows)


def _level(view: View, requests: int) -> float:
    costs = view.scheduler.costs.hopeful
    curve = costs.draft if view.drafter.reads_target_kv else costs.drafter
    return _forward(view, curve, Phase.DRAFT, requests, 1, requests)


def _rate(view: View, chances: Mapping[int, float], depths: Mapping[int, int]) -> float:
    costs, batch = view.scheduler.costs.hopeful, len(view.running)
    drafting = [view.requests[number] for number in depths]
    tokens = batch + sum(chances[n] ** (level + 1) for n, depth in depths.items() for level in range(depth))
    phase, width = Phase.VERIFY if depths else Phase.DECODE, 1 + max(depths.values(), default=0)
    seconds = _forward(view, costs.target, phase, batch, width, batch + sum(depths.values()))
    paid = [depth for number, depth in depths.items() if not view.scheduler.active[number].drafted_for_free]
    seconds += _drafting_seconds(view, paid)
    if view.drafter.feature_size:  # A head takes each token of every request that could draft.
        rows = len(chances) + tokens - batch
        return tokens / (
            seconds + _forward(view, costs.drafter, Phase.DRAFT_EXTEND, len(chances), width, rows)
        )
    seconds += _forward(view, costs.drafter, Phase.DRAFT_EXTEND, len(depths), width, len(depths))
    horizon = min([HORIZON, *(view.limit(request) - request.length for request in drafting)])
    rounds_left = max(1.0, horizon * batch / tokens)
    return tokens / (seconds + costs.drafter(sum(map(view.backlog, drafting))) / rounds_left)


def _drafting_seconds(view: View, depths: Sequence[int]) -> float:
    costs, drafter = view.scheduler.costs.hopeful, view.drafter
    if drafter.block_rows:
        return costs.draft(drafter.block_rows * (_padded(view, len(depths)) or len(depths)) + sum(depths))
    levels = [_level(view, sum(depth > level for depth in depths)) for level in range(max(depths, default=0))]
    if drafter.reads_target_kv:
        return sum(levels)
    # Catching up has given the first level. A step with no forward has a cost too.
    return max(sum(levels[1:]), costs.draft(len(depths)))


def prices(view: View, choice: Choice, request: int) -> list[float]:
    """Return the tokens that the round would make in the time of 1, 2, ... nodes, a level and no draft."""
    costs, drafting = view.scheduler.costs.hopeful, len(choice.depths) or 1
    rows = len(view.running) + sum(depth for number, depth in choice.depths.items() if number != request)
    seconds = [costs.target(rows + node + 1) - costs.target(rows) for node in range(len(view.shape.paths))]
    batch = len(view.running)
    plain = costs.target(batch) + (costs.drafter(batch) if view.drafter.feature_size else 0)
    level = 0.0 if view.drafter.block_rows else _level(view, drafting) / drafting
    return [choice.tokens_per_second * each for each in (*seconds, level, plain)]
