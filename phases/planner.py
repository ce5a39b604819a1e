"""The planner chooses the drafts that give the most tokens per second, from measurements alone."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from phases.estimates.costs import Costs

MAX_TRIES = 16  # The cost of a round is worked out for at most this many numbers of draft tokens.
MARGIN = 1.02  # Speculation must promise this much more than plain decoding.
HORIZON = 64  # Catching up must pay for itself within this many tokens.


@attrs.frozen
class Candidate:
    """A candidate is a running request that could draft."""

    chance: float  # A draft token is accepted this often, given that its parent was.
    max_depth: int
    backlog: int = 0  # The drafter must take this many tokens before it can draft.
    remaining: int = HORIZON  # The request may still produce this many tokens.
    is_free: bool = False  # Its last draft came from a member of a list that runs no forward, as lookup does.


@attrs.frozen
class Choice:
    depths: Mapping[int, int]  # It is keyed by request. One that is left out decodes plainly.
    tokens_per_second: float


class _DraftToken(NamedTuple):
    chance: float  # It and all its ancestors are accepted with this chance.
    depth: int
    request: int


class _Round:
    """A trial round adds up its yield and its cost, as draft tokens are added to it one by one."""

    def __init__(self, batch: int, candidates: int, costs: Costs) -> None:
        self._batch, self._candidates, self._costs = batch, candidates, costs
        self._target_rows = batch
        self._expected_tokens = float(batch)
        self._drafting = 0
        self._paid_depths: dict[int, int] = {}  # The key is a request whose draft takes forwards.
        self._backlog = 0
        self._horizon = HORIZON

    def add(self, token: _DraftToken, candidate: Candidate) -> None:
        self._target_rows += 1
        self._expected_tokens += token.chance
        if not candidate.is_free:
            self._paid_depths[token.request] = token.depth
        if token.depth == 1:
            self._drafting += 1
            self._backlog += candidate.backlog
            self._horizon = min(self._horizon, candidate.remaining)

    @property
    def tokens_per_second(self) -> float:
        verifying = self._costs.target(self._target_rows)
        drafting = self._costs.drafting(list(self._paid_depths.values()))
        return self._expected_tokens / (verifying + drafting + self._catch_up_seconds)

    @property
    def _catch_up_seconds(self) -> float:
        drafter = self._costs.drafter
        if self._costs.kind.follows_target:  # It takes each new token, even after a plain decode.
            return drafter(self._candidates + self._expected_tokens - self._batch)
        # A backlog is paid for once, so each of the rounds within the horizon bears a share of it.
        share = min(1.0, self._expected_tokens / self._batch / self._horizon)
        return drafter(self._drafting) + share * drafter(self._backlog)


def choose(candidates: Mapping[int, Candidate], batch: int, costs: Costs) -> Choice:
    """Add draft tokens, likeliest first, and stop where the round's rate is highest.

    `batch` counts every running request, since each has a row in the target's forward.
    """
    if not costs.target(batch):
        return Choice({}, 0.0)  # Decoding once gives a first measurement.

    tokens = [
        _DraftToken(candidate.chance**depth, depth, request)
        for request, candidate in candidates.items()
        for depth in range(1, candidate.max_depth + 1)
    ]
    tokens.sort(key=lambda token: (-token.chance, token.depth))
    stride = math.ceil(len(tokens) / MAX_TRIES)

    trial = _Round(batch, len(candidates), costs)
    best_count, best_rate = 0, MARGIN * trial.tokens_per_second
    for count, token in enumerate(tokens, 1):
        trial.add(token, candidates[token.request])
        if (count % stride == 0 or count == len(tokens)) and (rate := trial.tokens_per_second) > best_rate:
            best_count, best_rate = count, rate
    return Choice(dict(Counter(token.request for token in tokens[:best_count])), best_rate)


@attrs.frozen
class Prices:
    """A price is the tokens that the round could have made in the time that a piece of draft takes."""

    nodes: tuple[float, ...]  # Verifying 1, 2, ... nodes has these prices.
    level: float  # One more forward of the drafter has this price.
    plain: float = 1.0  # A round with no drafts has this price, and gives `batch` tokens.
    batch: int = 1


def prices(choice: Choice, own_depth: int, max_nodes: int, batch: int, costs: Costs) -> Prices:
    """Price the draft of one request, given that the others draft as chosen."""
    rate = choice.tokens_per_second
    other_rows = batch + sum(choice.depths.values()) - own_depth
    without = costs.target(other_rows)
    extra_seconds = (costs.target(other_rows + nodes) - without for nodes in range(1, max_nodes + 1))
    # The requests that draft share each of the drafter's forwards.
    drafting = max(1, len(choice.depths))
    level_seconds = costs.level(drafting) / drafting
    plain_seconds = costs.target(batch) + (costs.drafter(batch) if costs.kind.follows_target else 0)
    nodes = tuple(rate * seconds for seconds in extra_seconds)
    return Prices(nodes, rate * level_seconds, rate * plain_seconds, batch)
