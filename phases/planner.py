"""The planner chooses the drafts that give the most tokens per second, from measurements alone."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import attrs

from phases.contract.lockstep import Load
from phases.estimates.costs import Costs
from phases.machine.rows import Phase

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
        self._target_rows, self._width = batch, 1
        self._expected_tokens = float(batch)
        self._drafting = 0
        self._paid_depths: dict[int, int] = {}  # The key is a request whose draft takes forwards.
        self._backlog = 0
        self._horizon = HORIZON

    def add(self, token: _DraftToken, candidate: Candidate) -> None:
        self._target_rows += 1
        self._width = max(self._width, 1 + token.depth)
        self._expected_tokens += token.chance
        if not candidate.is_free:
            self._paid_depths[token.request] = token.depth
        if token.depth == 1:
            self._drafting += 1
            self._backlog += candidate.backlog
            self._horizon = min(self._horizon, candidate.remaining)

    @property
    def tokens_per_second(self) -> float:
        phase = Phase.VERIFY if self._drafting else Phase.DECODE
        load = Load(self._batch, self._target_rows, self._width)
        verifying = self._costs.forward(self._costs.target, phase, load)
        drafting = self._costs.drafting(list(self._paid_depths.values()))
        return self._expected_tokens / (verifying + drafting + self._catch_up_seconds)

    @property
    def _catch_up_seconds(self) -> float:
        if self._costs.kind.follows_target:  # It takes each new token, even after a plain decode.
            return self._draft_extend(
                self._candidates, self._candidates + self._expected_tokens - self._batch
            )
        # A backlog is paid for once, so each of the rounds within the horizon bears a share of it.
        share = min(1.0, self._expected_tokens / self._batch / self._horizon)
        return self._draft_extend(self._drafting, self._drafting) + share * self._costs.drafter(self._backlog)

    def _draft_extend(self, requests: int, rows: float) -> float:
        """A graph is launched before the host knows what was accepted, so it is as wide as the verify."""
        bucket = self._costs.buckets.fit(Phase.DRAFT_EXTEND, Load(requests, requests, self._width))
        return self._costs.drafter.of_graph(bucket.rows) if bucket else self._costs.drafter(rows)


def choose(candidates: Mapping[int, Candidate], batch: int, costs: Costs) -> Choice:
    """Add draft tokens a few at a time, and stop where the round's rate is highest.

    `batch` counts every running request, since each has a row in the target's forward.
    """
    if not costs.target(batch):
        return Choice({}, 0.0)  # Decoding once gives a first measurement.

    tokens = [
        _DraftToken(candidate.chance**depth, depth, request)
        for request, candidate in candidates.items()
        for depth in range(1, candidate.max_depth + 1)
    ]
    trial, added = _Round(batch, len(candidates), costs), list[_DraftToken]()
    best_count, best_rate = 0, MARGIN * trial.tokens_per_second
    for more in _level_by_level(tokens) if costs.buckets.batch_size(batch) else _likeliest_first(tokens):
        for token in more:
            trial.add(token, candidates[token.request])
        added += more
        if (rate := trial.tokens_per_second) > best_rate:
            best_count, best_rate = len(added), rate
    return Choice(dict(Counter(token.request for token in added[:best_count])), best_rate)


def _likeliest_first(tokens: list[_DraftToken]) -> list[list[_DraftToken]]:
    ordered = sorted(tokens, key=lambda token: (-token.chance, token.depth))
    stride = math.ceil(len(tokens) / MAX_TRIES) or 1
    return [ordered[first : first + stride] for first in range(0, len(tokens), stride)]


def _level_by_level(tokens: list[_DraftToken]) -> list[list[_DraftToken]]:
    """A graph gives every request the rows of the deepest draft, so a depth is taken for all or for none."""
    ordered = sorted(tokens, key=lambda token: token.depth)
    return [list(level) for _, level in itertools.groupby(ordered, lambda token: token.depth)]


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
