"""Two machines are compared by what they do. A guard that is renamed or rewritten to mean the same is equal."""

from collections.abc import Iterator, Mapping

import attrs

from phases.diagram.drawing import Change
from phases.machine.logic import Condition, Logic, spelt
from phases.machine.rows import Row, Trigger
from phases.machine.spec import MachineSpec

MAX_EXAMPLES = 50
Move = tuple[str, str, str]  # A move is a phase, an event and the next phase, by whichever rows.


def move_of(row: Row) -> Move:
    return row.source, row.trigger, row.target


@attrs.frozen
class Differences:
    moves: Mapping[Move, Change]
    notes: tuple[str, ...]  # They say what a marked edge cannot.


def compare(new: MachineSpec, old: MachineSpec) -> Differences:
    logic = Logic((*new.facts, *old.facts))
    now, before = _conditions(logic, new), _conditions(logic, old)
    changes = {move: Change.ADDED for move in now if move not in before}
    changes |= {move: Change.REMOVED for move in before if move not in now}
    examples: dict[tuple[str, str, str], list[str]] = {}
    for move in (move for move in now if move in before):
        source, event, target = move
        assumed = logic.any_of(_assumed(logic, machine, source) for machine in (new, old))
        for verb, has, lacks in (("now", now[move], before[move]), ("no longer", before[move], now[move])):
            if logic.possible(assumed, has, -lacks):
                changes[move] = Change.CHANGED
                if len(examples) < MAX_EXAMPLES:
                    facts = spelt(logic.witness(logic.all_of([has, -lacks]), assumed))
                    way = target if event == Trigger.STEP else f"{target} on {event}"
                    examples.setdefault((way, verb, facts), []).append(source)
    notes = [
        f"{Change.CHANGED} {', '.join(sources)} to {way}: {verb} taken {facts}"
        for (way, verb, facts), sources in examples.items()
    ]
    notes += _settings(new, old)
    notes += _assumptions(logic, new, old, Change.ADDED)
    notes += _assumptions(logic, old, new, Change.REMOVED)
    return Differences(changes, tuple(notes))


def _conditions(logic: Logic, machine: MachineSpec) -> dict[Move, Condition]:
    """Say when each move is made, with the order of rows counted in where the first one wins."""
    ways: dict[Move, list[Condition]] = {}
    for indices in machine.leaving.values():
        any_above = logic.any_of([])
        for row in (machine.rows[index] for index in indices):
            guard = logic.of(row.guard)
            ways.setdefault(move_of(row), []).append(logic.all_of([guard, -any_above]))
            if machine.first_row_wins:
                any_above = logic.any_of([any_above, guard])
    return {move: logic.any_of(conditions) for move, conditions in ways.items()}


def _assumed(logic: Logic, machine: MachineSpec, phase: str) -> Condition:
    return logic.all_of(map(logic.of, machine.assumptions(phase)))


def _settings(new: MachineSpec, old: MachineSpec) -> Iterator[str]:
    if new.initial != old.initial:
        yield f"{Change.CHANGED} the initial phase is {new.initial}, and was {old.initial}"
    for name, now, before in (
        ("final", new.final, old.final),
        ("optional", new.optional_events, old.optional_events),
    ):
        yield from (f"{Change.ADDED} {item} is {name}" for item in now if item not in before)
        yield from (f"{Change.REMOVED} {item} is {name}" for item in before if item not in now)


def _assumptions(logic: Logic, one: MachineSpec, other: MachineSpec, change: Change) -> Iterator[str]:
    """Name the assumptions of one machine that do not follow from the other's, in the phases that both have."""
    unshared: dict[str, list[str]] = {}
    shared = [phase for phase in one.states if phase in other.states]
    for phase in shared:
        for assumption in one.assumptions(phase):
            if logic.possible(_assumed(logic, other, phase), -logic.of(assumption)):
                unshared.setdefault(str(assumption), []).append(phase)
    for text, phases in unshared.items():
        yield f"{change} assumed{'' if phases == shared else ' in ' + ', '.join(phases)}: {text}"
