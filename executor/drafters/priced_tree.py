"""Dynamic trees grow on the host on back ends where reading a value is free.

A node is expanded, and kept, only while its chance of being accepted is worth the time that it takes.
"""

import itertools
import math
from collections.abc import Sequence

import attrs
import torch

from executor.backends.base import Backend
from executor.backends.batch import Batch
from executor.drafters.base import Drafts
from executor.drafters.dynamic_tree import SUREST
from executor.drafters.frontier import Expand, Frontier, level_batch
from executor.sampling.rows import Uncommitted
from executor.sampling.sampler import Sampler
from phases.contract.reports import Forward
from phases.host.shapes import ROOT
from phases.planner import Prices
from phases.plans import DraftPlan, Order


@attrs.define(eq=False)
class _Node:
    token: int
    chance: float  # The whole path down to this node is accepted with this chance.
    parent: "_Node | None" = None
    parent_row: int = 0  # The parent had this row in the drafter's forward.
    # Once the node is expanded, these are the scratch KV slots of its path, with its own last.
    slots: tuple[int, ...] = ()

    @property
    def is_in_place(self) -> bool:
        """Say whether its drafter KV, and its ancestors', already lie where they belong if it is accepted."""
        return bool(self.slots) and self.slots[-1] == len(self.slots) - 1


@attrs.frozen
class _Candidates:
    """The drafter ranks these tokens highest for one row of its forward."""

    row: int
    tokens: list[int]
    logprobs: list[float]


@attrs.define
class _Tree:
    """A tree holds one request's draft while it grows."""

    index: int  # The request has this place among the plan's entries.
    order: Order
    prices: Prices
    frontier: list[_Node] = attrs.field(factory=lambda: [_Node(ROOT, 1.0)])
    nodes: list[_Node] = attrs.field(factory=list)
    scratch: list[int] = attrs.field(factory=list)  # Each scratch slot holds one of these tokens.

    def add_level(self, candidates: Sequence[_Candidates], depth: int, top_k: int) -> None:
        """Add the frontier's children, at `depth`. Those that are worth expanding become the frontier."""
        children = []
        for parent, own in zip(self.frontier, candidates, strict=True):
            for token, logprob in zip(own.tokens, own.logprobs, strict=True):
                chance = min(SUREST, self.order.calibration * math.exp(logprob))
                children.append(_Node(token, parent.chance * chance, parent, own.row))
        self.nodes += children
        self.frontier = self._worth_expanding(children, depth, top_k)
        for node in self.frontier:
            assert node.parent is not None
            node.slots = (*node.parent.slots, len(self.scratch))
            self.scratch.append(node.token)

    def worth_verifying(self) -> list[_Node]:
        """Return the likeliest nodes, as many as give the most expected tokens beyond their price.

        One node is always kept: the drafter has run already, and the planner learns only from a try.
        """
        nodes = _likeliest(self.nodes, self.order.nodes)
        gains = itertools.accumulate(node.chance for node in nodes)
        profits = [gain - price for gain, price in zip(gains, self.prices.nodes, strict=False)]
        count = 1 + profits.index(max(profits))
        # `Drafts.cached` counts from the first node, so those whose KV is in place go first.
        return sorted(nodes[:count], key=lambda node: not node.is_in_place)

    def _worth_expanding(self, children: Sequence[_Node], depth: int, top_k: int) -> list[_Node]:
        if depth >= min(self.order.depth, self.order.nodes):
            return []
        # A node's descendants are worth about its own chance, and cost a forward and a row or more.
        price_of_a_row = self.prices.nodes[depth] / (depth + 1)
        price = self.prices.level + price_of_a_row
        free_slots = self.order.scratch - len(self.scratch)
        return [node for node in _likeliest(children, min(top_k, free_slots)) if node.chance > price]


def grow(plan: DraftPlan, top_k: int, frontier: Frontier, expand: Expand, sampler: Sampler) -> Drafts:
    """Grow every entry's tree a level at a time. `frontier` starts with one row for each entry's root."""
    trees = [_Tree(index, order, order.prices) for index, order in enumerate(plan.orders) if order.prices]
    growing = trees
    uncommitted = None
    forwards = []
    for depth in itertools.count(1):
        entries = [plan.entries[tree.index] for tree in growing]
        rows = [len(tree.frontier) for tree in growing]
        tokens, logprobs = sampler.rank(frontier.logits, entries, rows, uncommitted, top_k)  # [rows, top_k]
        candidates = map(_Candidates, itertools.count(), tokens.tolist(), frontier.weigh(logprobs).tolist())
        for tree, count in zip(growing, rows, strict=True):
            tree.add_level(list(itertools.islice(candidates, count)), depth, top_k)

        growing = [tree for tree in growing if tree.frontier]
        if not growing:
            break
        nodes = [node for tree in growing for node in tree.frontier]
        uncommitted = _paths(growing, nodes, sampler.backend)
        inputs = sampler.backend.upload([node.token for node in nodes])
        states = None if frontier.states is None else frontier.states[[node.parent_row for node in nodes]]
        frontier, forward = expand(_batch(plan, depth, growing), inputs, states, uncommitted.visible, None)
        forwards.append(forward)
    return _drafts([tree.worth_verifying() for tree in trees], forwards)


def _likeliest(nodes: Sequence[_Node], count: int) -> list[_Node]:
    return sorted(nodes, key=lambda node: -node.chance)[:count]


def _paths(trees: Sequence[_Tree], nodes: Sequence[_Node], backend: Backend) -> Uncommitted:
    """Upload the scratch tokens, [trees, slots], and a mask of each node's path, [nodes, slots]."""
    width = max(len(tree.scratch) for tree in trees)
    tokens = [tree.scratch + [0] * (width - len(tree.scratch)) for tree in trees]
    mask = [[slot in node.slots for slot in range(width)] for node in nodes]
    return Uncommitted(backend.upload(tokens), backend.upload(mask, torch.bool))


def _batch(plan: DraftPlan, depth: int, trees: Sequence[_Tree]) -> Batch:
    return level_batch(
        plan,
        depth,
        members=[tree.index for tree in trees],
        rows=[len(tree.frontier) for tree in trees],
        used=[len(tree.scratch) for tree in trees],
        tree=True,
    )


def _drafts(trees: Sequence[list[_Node]], forwards: Sequence[Forward]) -> Drafts:
    parents = [_parents(nodes) for nodes in trees]
    all_are_chains = all(own == list(range(ROOT, len(own) - 1)) for own in parents)
    return Drafts(
        tokens=[[node.token for node in nodes] for nodes in trees],
        parents=None if all_are_chains else parents,
        cached=[sum(node.is_in_place for node in nodes) for nodes in trees],
        expected=[sum(node.chance for node in nodes) for nodes in trees],
        forwards=forwards,
    )


def _parents(nodes: list[_Node]) -> list[int]:
    return [nodes.index(node.parent) if node.parent in nodes else ROOT for node in nodes]
