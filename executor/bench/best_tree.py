"""This module finds the static tree with which a drafter needs the fewest target passes over a recording.

First the drafter is led along each text, from every position, to see how it ranks the tokens that came.
Those ranks decide what any tree would have had accepted.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import attrs
from torch import Tensor

from executor.bench.replay import ReplayEngine, Replayer
from executor.bench.timing import timed_run
from executor.sampling.sampler import Sampler
from phases import Chain, DraftOutcome, DraftPlan, Proposal, SamplingParams, StaticTree
from phases.host.shapes import MAX_TOP_K, Path

HEAD_DEPTH = 10  # A head is led this deep from each position.
SWAPS = 8  # Each step of the search tries this many of the rarest leaves against as many new nodes.


@attrs.frozen
class Ranks:
    """These describe one text. Positions count from the start of its prompt."""

    first: int  # The first round drafts from this position.
    end: int
    limit: int  # The request may hold this many tokens, and a draft is cut to fit.
    paths: Mapping[int, Path]  # From each position on, the text has these ranks, until one is too low.


class _Leading:
    """This executor makes its drafter follow the text. It drops the drafts, so no position is skipped."""

    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        self.paths: dict[int, Path] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._replayer, name)

    def draft(self, plan: DraftPlan) -> DraftOutcome:
        start, choose, ranks = plan.entries[0].start, Sampler.choose, list[int]()
        coming = iter(self._replayer.text[start : start + plan.budget])

        def lead(sampler: Sampler, logits: Tensor, entries: Any, counts: Any, path: Any, _: int) -> Tensor:
            (best,) = choose(sampler, logits, entries, counts, path, min(MAX_TOP_K, plan.vocab_size)).tolist()
            token = next(coming, -1)
            ranks.append(best.index(token) if token in best else -1)
            return sampler.backend.upload([[max(token, 0)]])

        with mock.patch.object(Sampler, "choose", lead):
            outcome = self._replayer.draft(plan)
        self.paths[start] = tuple(itertools.takewhile(lambda rank: rank >= 0, ranks))
        return attrs.evolve(outcome, proposal=Proposal({}))


def ranks_of(engine: ReplayEngine, prompt: Sequence[int], params: SamplingParams, nodes: int) -> Ranks:
    """A head's ranks depend on where its draft began. Other drafters' depend on the text alone."""
    is_head = engine.loop.scheduler.feature_size > 0
    with engine.with_shape(Chain(min(nodes, HEAD_DEPTH) if is_head else 1)):
        replayer = engine.loop.executor
        assert isinstance(replayer, Replayer)
        engine.loop.executor = leading = _Leading(replayer)
        timed_run(engine, [prompt], params)
        context = engine.loop.scheduler.draft_context
    paths = leading.paths
    for start in () if is_head else sorted(paths, reverse=True):
        paths[start] = paths[start] and (paths[start] + paths.get(start + 1, ()))[:nodes]
    limit = min(context, len(prompt) + (params.max_tokens or context))
    return Ranks(len(prompt) + 1, len(replayer.text), limit, paths)


def best_tree(texts: Sequence[Ranks], nodes: int) -> StaticTree | None:
    """Return None if the drafter ranked no token of the texts.

    The commonest paths give the longest mean over all positions. But rounds start only where the one before
    ended, so leaves are then swapped for as long as that saves passes.
    """
    counts = collections.Counter(
        path[:depth] for text in texts for path in text.paths.values() for depth in range(1, len(path) + 1)
    )
    if not counts:
        return None
    commonest = sorted(counts, key=lambda path: (-counts[path], len(path), path))
    chain = frozenset(Chain(nodes).paths)
    tree = min(frozenset(commonest[:nodes]), chain, key=lambda own: passes(texts, own))
    while (better := min([tree, *_swaps(tree, commonest, counts)], key=lambda t: passes(texts, t))) != tree:
        tree = better
    return StaticTree(sorted(tree))


def passes(texts: Iterable[Ranks], tree: Iterable[Path]) -> int:
    """Count the target's passes after prefill. Near its limit, a request drafts only a tree's first nodes."""
    numbers = {path: number for number, path in enumerate(sorted(tree, key=lambda own: (len(own), own)))}
    count = 0
    for text in texts:
        start = text.first
        while start < text.end:
            path, room, depth = text.paths.get(start, ()), text.limit - start - 1, 0
            while depth < len(path) and numbers.get(path[: depth + 1], room) < room:
                depth += 1
            start, count = start + depth + 1, count + 1
    return count


def _swaps(
    tree: frozenset[Path], commonest: Sequence[Path], counts: Mapping[Path, int]
) -> Iterator[frozenset[Path]]:
    leaves = sorted(tree - {path[:-1] for path in tree}, key=lambda path: (counts[path], path))
    new = (path for path in commonest if path not in tree and (len(path) == 1 or path[:-1] in tree))
    for leaf, node in itertools.product(leaves[:SWAPS], itertools.islice(new, SWAPS)):
        if node[:-1] != leaf:
            yield tree - {leaf} | {node}
