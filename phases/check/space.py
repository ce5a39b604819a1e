"""A space holds the states of a scenario, and the moves between them.

Ranks affect each other through their votes alone. So each move is run once for each state of one rank, and
a state of the whole system is a tuple of those. Ranks are alike, so their order does not matter.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple

import attrs

from phases.check.choices import Choices
from phases.check.rank import Rank, Setup
from phases.check.snapshots import clone, key
from phases.contract.lockstep import SyncInfo, agree
from phases.machine.facts import Facts


class HostMove(NamedTuple):
    action: Literal["submit", "abort"]
    rank: int
    request: int
    tiny: bool = False

    def make(self, rank: Rank) -> None:
        if self.action == "submit":
            rank.submit(self.request, self.tiny)
        else:
            rank.abort(self.request)

    def __str__(self) -> str:
        return f"{self.action} {'tiny ' if self.tiny else ''}request {self.request} on rank {self.rank}"


class StepMove(NamedTuple):
    choices: tuple[Choices, ...]  # Each rank has its own.


Move = HostMove | StepMove


@attrs.define(eq=False)
class Node:
    """A node is one rank's state, and where its moves lead. Moves are made on copies of `rank`."""

    number: int
    rank: Rank
    moves: dict[HostMove, "Node"] = attrs.field(factory=dict)
    steps: dict[tuple[Facts, int], dict["Node", Choices]] = attrs.field(factory=dict)

    @functools.cached_property
    def voted(self) -> tuple[Rank, SyncInfo]:
        rank = clone(self.rank)
        return rank, rank.vote()

    @functools.cached_property
    def vote(self) -> SyncInfo:
        """A node stands for runs of any length, so step numbers mean nothing here."""
        return attrs.evolve(self.voted[1], step=0)


class World(NamedTuple):
    space: "Space"
    submitted: int
    nodes: tuple[Node, ...]

    @property
    def key(self) -> Hashable:
        return self.space, self.submitted, *sorted(node.number for node in self.nodes)

    @property
    def at_rest(self) -> bool:
        return all(node.rank.at_rest for node in self.nodes)


class StuckError(Exception):
    """A move went wrong. The cause says how."""

    def __init__(self, move: Move) -> None:
        super().__init__(move)
        self.move = move


class Space:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.loop_steps = 0
        self._nodes: dict[Hashable, Node] = {}
        self.start = World(self, 0, (self._node(Rank.start(setup)),) * setup.scenario.bounds.ranks)

    def host_moves(self, world: World) -> Iterator[tuple[Move, World]]:
        for place, node in enumerate(world.nodes):
            moves = [HostMove("abort", place, number) for number in node.rank.abortable]
            if world.submitted < self.setup.scenario.bounds.requests:
                moves += (HostMove("submit", place, world.submitted, tiny) for tiny in (False, True))
            for move in moves:
                if (after := node.moves.get(name := move._replace(rank=0))) is None:
                    rank = clone(node.rank)
                    try:
                        move.make(rank)
                    except Exception as error:
                        raise StuckError(move) from error
                    after = node.moves[name] = self._node(rank)
                nodes = (*world.nodes[:place], after, *world.nodes[place + 1 :])
                yield move, World(self, world.submitted + (move.action == "submit"), nodes)

    def steps(self, world: World) -> Iterator[tuple[Move, World]]:
        outcomes: list[dict[Node, Choices]] = []
        self.setup.chooser.begin(())
        try:
            votes = [node.vote for node in world.nodes]
            agreed = agree(votes)
            for node in world.nodes:
                outcomes.append(self._advance(node, votes, (agreed.facts, agreed.max_depth)))
        except Exception as error:
            choices = (*((),) * len(outcomes), self.setup.chooser.made)
            raise StuckError(StepMove(choices)) from error
        for combination in itertools.product(*(outcome.items() for outcome in outcomes)):
            nodes, choices = zip(*combination, strict=True)
            yield StepMove(choices), World(self, world.submitted, nodes)

    def _advance(self, node: Node, votes: list[SyncInfo], agreed: tuple[Facts, int]) -> dict[Node, Choices]:
        if agreed not in node.steps:
            voted, own = node.voted
            # Others can only enlarge the padding, so a plan that fits this rank's own fits any agreement.
            votes = [attrs.evolve(vote, step=own.step, loads=own.loads) for vote in votes]
            outcomes: dict[Node, Choices] = {}
            for _ in self.setup.chooser.every_way():
                rank = clone(voted)
                rank.advance(votes)
                outcomes.setdefault(self._node(rank), self.setup.chooser.made)
                self.loop_steps += 1
            node.steps[agreed] = outcomes
        return node.steps[agreed]

    def _node(self, rank: Rank) -> Node:
        return self._nodes.setdefault(key(rank), Node(len(self._nodes), rank))
