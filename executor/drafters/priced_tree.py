"""Grows dynamic trees on the host, for back ends where reading a value is free.

A node is expanded, and kept, only while its chance of being accepted is worth the time that it takes.
"""

import itertools
import math
from collections.abc import Sequence

import attrs
import torch

from executor.drafters.base import Drafts
from executor.drafters.dynamic_tree import SUREST
from executor.drafters.frontier import Expand, Frontier, level_batch
from executor.sampling.rows import Uncommitted
from executor.sampling.sampler import Sampler
from phases.host.shapes import ROOT
from phases.planner import Prices
from phases.plans import DraftPlan, Order


@attrs.define(eq=False)
class _Node:
    token: int
    chance: float  # Of the whole path.
    parent: "_Node | None" = None
    parent_row: int = 0  # In the frontier above.
    slots: tuple[int, ...] = ()  # Once it is expanded, the scratch slots of its path, its own last.


@attrs.define
class _Tree:
    order: Order
    prices: Prices
    frontier: list[_Node] = attrs.field(factory=lambda: [_Node(ROOT, 1.0)])
    nodes: list[_Node] = attrs.field(factory=list)
    scratch: list[int] = attrs.field(factory=list)  # The token in each slot.

    def branch(self, children: list[_Node], depth: int, top_k: int) -> None:
        """Take the frontier's children, at `depth`, and make the next frontier of those worth expanding."""
        self.nodes += children
        self.frontier = []
        if depth >= min(self.order.depth, self.order.nodes):
            return
        # A node's descendants are worth about its own chance, and cost a forward and a row or more.
        price = self.prices.level + self.prices.nodes[depth] / (depth + 1)
        for node in _likeliest(children, min(top_k, self.order.scratch - len(self.scratch))):
            if node.chance > price and node.parent:
                node.slots = (*node.parent.slots, len(self.scratch))
                self.scratch.append(node.token)
                self.frontier.append(node)

    def kept(self) -> list[_Node]:
        """One node at least: the drafter has run already, and the planner learns only from a try."""
        nodes = _likeliest(self.nodes, self.order.nodes)
        gains = itertools.accumulate(node.chance for node in nodes)
        profits = [gain - price for gain, price in zip(gains, self.prices.nodes, strict=False)]
        return sorted(nodes[: 1 + profits.index(max(profits))], key=lambda node: not _in_place(node))


def _likeliest(nodes: Sequence[_Node], count: int) -> list[_Node]:
    return sorted(nodes, key=lambda node: -node.chance)[:count]


def _in_place(node: _Node) -> bool:
    """Whether its drafter KV, and its ancestors', lie where they belong if it is accepted."""
    return bool(node.slots) and node.slots[-1] == len(node.slots) - 1


def grow(plan: DraftPlan, top_k: int, frontier: Frontier, expand: Expand, sampler: Sampler) -> Drafts:
    trees = [_Tree(order, order.prices) for order in plan.orders if order.prices]
    upload, members, forwards = sampler.backend.upload, list(range(plan.batch)), []
    counts, uncommitted = [1] * plan.batch, None
    for depth in itertools.count(1):
        ranked = sampler.rank(frontier.logits, [plan.entries[i] for i in members], counts, uncommitted, top_k)
        rows = enumerate(zip(*(tensor.tolist() for tensor in ranked), strict=True))
        for tree in (trees[index] for index in members):
            children = [
                _Node(
                    token, parent.chance * min(SUREST, tree.order.calibration * math.exp(score)), parent, row
                )
                for parent, (row, (tokens, scores)) in zip(tree.frontier, rows, strict=False)
                for token, score in zip(tokens, scores, strict=True)
            ]
            tree.branch(children, depth, top_k)
        if not (members := [index for index in members if trees[index].frontier]):
            break

        growing = [trees[index] for index in members]
        nodes = [node for tree in growing for node in tree.frontier]
        counts, used = [len(tree.frontier) for tree in growing], [len(tree.scratch) for tree in growing]
        mask = upload([[slot in node.slots for slot in range(max(used))] for node in nodes], torch.bool)
        uncommitted = Uncommitted(
            upload([tree.scratch + [0] * (max(used) - len(tree.scratch)) for tree in growing]), mask
        )
        states = None if frontier.states is None else frontier.states[[node.parent_row for node in nodes]]
        batch = level_batch(plan, depth, members, counts, used, tree=True)
        frontier, forward = expand(batch, upload([node.token for node in nodes]), states, mask, None)
        forwards.append(forward)

    kept = [tree.kept() for tree in trees]
    parents = [[own.index(node.parent) if node.parent in own else ROOT for node in own] for own in kept]
    branches = any(own != list(range(ROOT, len(own) - 1)) for own in parents)
    return Drafts(
        tokens=[[node.token for node in own] for own in kept],
        parents=parents if branches else None,
        cached=[sum(map(_in_place, own)) for own in kept],
        expected=[sum(node.chance for node in own) for own in kept],
        forwards=forwards,
    )
