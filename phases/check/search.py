"""One breadth-first search covers all scenarios, so that the first failure found is a shortest one."""

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence

from phases.check.counterexample import Counterexample
from phases.check.properties import BrokenError, Property
from phases.check.space import Move, Space, StuckError, World
from phases.errors import InvalidInputError, RuleViolationError

# Arrivals record how each state was first reached, in the order of discovery.
_Arrivals = dict[Hashable, tuple[World, Move] | None]


class Search:
    def __init__(self, spaces: Sequence[Space], max_states: int) -> None:
        self.moves = 0
        self.worlds = [space.start for space in spaces]  # The nearest come first.
        self._max_states = max_states
        self._arrivals: _Arrivals = {world.key: None for world in self.worlds}
        self._steps: dict[Hashable, set[Hashable]] = {}  # Only states with work left have an entry.

    def run(self) -> Counterexample | None:
        for world in self.worlds:  # It grows meanwhile.
            try:
                self._expand(world)
            except StuckError as stuck:
                moves = (*_path(self._arrivals, world), stuck.move)
                return Counterexample(world.space.setup, _broken(stuck.__cause__), moves)
        return self._livelock()

    def _expand(self, world: World) -> None:
        steps = list(world.space.steps(world))
        if not world.at_rest:
            self._steps[world.key] = {after.key for _, after in steps}
        for move, after in (*steps, *world.space.host_moves(world)):
            self.moves += 1
            if (key := after.key) not in self._arrivals:
                self._arrivals[key] = world, move
                self.worlds.append(after)
            if len(self.worlds) > self._max_states:
                raise InvalidInputError(
                    f"no verdict within {self._max_states:,} states: narrow the bounds or raise max_states"
                )

    def _livelock(self) -> Counterexample | None:
        """States are finite, so work always drains unless steps alone can go round in a circle."""
        undrained = self._undrained()
        for world in self.worlds:
            if world.key in undrained and (cycle := _cycle(world, undrained)):
                broken = BrokenError(Property.DRAINS, f"the last {len(cycle)} step(s) can repeat for ever")
                return Counterexample(world.space.setup, broken, (*_path(self._arrivals, world), *cycle))
        return None

    def _undrained(self) -> set[Hashable]:
        """Peel off each state whose every step leads to rest, or to one that is peeled off already."""
        sources: dict[Hashable, list[Hashable]] = defaultdict(list)
        open_steps = {key: len(targets) for key, targets in self._steps.items()}
        for key, targets in self._steps.items():
            for target in targets:
                sources[target].append(key)
        drained = [key for key in self._arrivals if key not in self._steps]
        for target in drained:
            for key in sources[target]:
                open_steps[key] -= 1
                if not open_steps[key]:
                    drained.append(key)
        return {key for key, count in open_steps.items() if count}


def _cycle(start: World, within: set[Hashable]) -> tuple[Move, ...]:
    arrivals: _Arrivals = {start.key: None}
    queue = deque([start])
    while queue:
        world = queue.popleft()
        for move, after in world.space.steps(world):
            if after.key == start.key:
                return (*_path(arrivals, world), move)
            if after.key in within and after.key not in arrivals:
                arrivals[after.key] = world, move
                queue.append(after)
    return ()


def _path(arrivals: _Arrivals, world: World) -> list[Move]:
    moves = []
    while arrival := arrivals[world.key]:
        world, move = arrival
        moves.append(move)
    return moves[::-1]


def _broken(error: BaseException | None) -> BrokenError:
    if isinstance(error, BrokenError):
        return error
    if isinstance(error, RuleViolationError):
        return BrokenError(error.rule, f"in {error.phase}, {error.detail}")
    return BrokenError(Property.NO_CRASH, f"{type(error).__name__}: {error}")
