"""A machine is drawn by itself, or with marks where it differs from another."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import attrs

from phases.check.conversion import described
from phases.diagram.choices import Exit, with_choices
from phases.diagram.differences import Move, compare, move_of
from phases.diagram.drawing import CHANGE_COLOURS, COLOURS, PLAIN, SPARE_COLOURS, Change, Drawing, Node
from phases.errors import InvalidInputError
from phases.machine.expressions import Guard, always, label, parts_of
from phases.machine.rows import Row, Table, Trigger
from phases.machine.spec import MachineSpec

MAX_PHASES = 64
_LONGEST_LABEL = 36  # A longer formula goes in the legend.


class _Arrow(NamedTuple):
    row: Row
    text: str
    change: Change | None = None


class _Labels:
    """Labels are kept short, and the legend that explains them grows along the way."""

    def __init__(self) -> None:
        self._tags: dict[str, str] = {}

    def arrows(self, machine: MachineSpec) -> list[_Arrow]:
        arrows = []
        for index, row in enumerate(machine.rows):
            rivals = machine.first_row_wins and len(machine.leaving[row.source, row.trigger]) > 1
            guard = label(row.guard)
            if len(guard) > _LONGEST_LABEL and not isinstance(row.guard, Guard):
                guard = self._tags.setdefault(guard, f"#{len(self._tags) + 1}")
            if row.guard is always:
                text = "else" if rivals and row.trigger == Trigger.STEP else row.trigger
            else:
                text = guard if row.trigger == Trigger.STEP else f"{row.trigger} [{guard}]"
            arrows.append(_Arrow(row, f"{machine.places.entry(index) + 1}. {text}" if rivals else text))
        return arrows

    def legend(self, machine: MachineSpec) -> list[tuple[str, str]]:
        return [*_definitions(machine).items(), *((tag, formula) for formula, tag in self._tags.items())]


def draw_table(table: Table | MachineSpec, title: str | None = None) -> Drawing:
    """Every row is an edge, a path through a choice node, or a note. The legend defines the guards."""
    machine, labels = MachineSpec.of(table), _Labels()
    spare = itertools.cycle(SPARE_COLOURS)
    nodes = [
        attrs.evolve(node, colours=COLOURS.get(node.label) or next(spare))
        for node in _nodes(machine, machine.states)
    ]
    drawing = _drawing(title or machine.title or "Phases", nodes, labels.arrows(machine))
    notes = (*drawing.notes, *_order_note(machine))
    return attrs.evolve(drawing, notes=notes, legend=(*labels.legend(machine), *_assumptions(machine)))


def draw_comparison(
    table: Table | MachineSpec, against: Table | MachineSpec, names: tuple[str, str] = ("this", "the other")
) -> Drawing:
    """Draw `table` in grey, and in colour what it adds to `against`, removes from it or changes."""
    new, old, labels = described(table), described(against), _Labels()
    differences = compare(new, old)
    nodes = []
    for node in _nodes(new, list(dict.fromkeys((*new.states, *old.states)))):
        is_new, is_old = node.label in new.states, node.label in old.states
        change = None if is_new and is_old else Change.ADDED if is_new else Change.REMOVED
        nodes.append(attrs.evolve(node, change=change, colours=CHANGE_COLOURS[change] if change else PLAIN))

    arrows = _marked(labels.arrows(new), labels.arrows(old), differences.moves, nodes)
    drawing = _drawing(f"{names[0]} against {names[1]}", nodes, arrows)
    if not (differences.moves or differences.notes or any(node.change for node in nodes)):
        notes = (*drawing.notes, *_order_note(new), "The two machines do the same.")
        return attrs.evolve(drawing, notes=notes, legend=tuple(labels.legend(new)))
    key = f"{Change.ADDED} only in {names[0]}; {Change.REMOVED} only in {names[1]}; {Change.CHANGED} in both, but differently"
    defined = _definitions(new)
    earlier = [(f"{name} was", text) for name, text in _definitions(old).items() if defined.get(name) != text]
    notes = (*drawing.notes, *(_order_note(new) or _order_note(old)), key, *differences.notes)
    return attrs.evolve(drawing, notes=notes, legend=(*labels.legend(new), *earlier))


def _marked(
    new: Sequence[_Arrow], old: Sequence[_Arrow], changes: Mapping[Move, Change], nodes: Sequence[Node]
) -> list[_Arrow]:
    kept = {(move_of(row), text) for row, text, _ in new}
    gone = [
        arrow
        for arrow in old
        if move_of(arrow.row) in changes and (move_of(arrow.row), arrow.text) not in kept
    ]
    marked = []
    for index, (row, text, _) in enumerate((*new, *gone)):
        change = changes.get(move_of(row))
        sign = "was:" if index >= len(new) and change is Change.CHANGED else change
        marked.append((text, _Arrow(row, f"{sign} {text}" if sign else text, change)))
    # A phase that only one machine has is marked itself. Its rows look as they do from the other phases,
    # so that it can share their choice node.
    unpaired = {node.label for node in nodes if node.change}
    usual = {(text, way.row.target): way for text, way in reversed(marked) if way.row.source not in unpaired}
    return [
        usual.get((text, way.row.target), way)._replace(row=way.row) if way.row.source in unpaired else way
        for text, way in marked
    ]


def _nodes(machine: MachineSpec, states: Sequence[str]) -> list[Node]:
    if len(states) > MAX_PHASES:
        raise InvalidInputError(f"a diagram holds up to {MAX_PHASES} phases, and this has {len(states)}")
    return [Node(state, initial=state == machine.initial, final=state in machine.final) for state in states]


def _drawing(title: str, phases: Sequence[Node], arrows: Sequence[_Arrow]) -> Drawing:
    states = [node.label for node in phases]
    exits: list[list[Exit]] = [[] for _ in states]
    notes = []
    for trigger in dict.fromkeys(arrow.row.trigger for arrow in arrows):
        some = [arrow for arrow in arrows if arrow.row.trigger == trigger]
        if len(some) > 1 and all(row.source == row.target and text == trigger for row, text, _ in some):
            notes.append(f"{trigger}: stays in {_among([arrow.row.source for arrow in some], states)}")
            continue
        for row, text, change in some:
            exits[states.index(row.source)].append(Exit(text, states.index(row.target), change))
    nodes, edges = with_choices(phases, exits)
    return Drawing(title, tuple(nodes), tuple(edges), tuple(notes))


def _definitions(machine: MachineSpec) -> dict[str, str]:
    """Define each named guard that is in use, after those that it uses."""
    assumed = itertools.chain(machine.assume, *machine.assume_in.values())
    parts = parts_of((*(row.guard for row in machine.rows), *assumed))
    return {
        part.name: str(part.definition) for part in parts if isinstance(part, Guard) and part is not always
    }


def _assumptions(machine: MachineSpec) -> Iterator[tuple[str, str]]:
    yield from (("assumed", str(assumption)) for assumption in machine.assume)
    for phase, assumptions in machine.assume_in.items():
        yield f"assumed in {phase}", "; ".join(map(str, assumptions)) or "nothing"


def _order_note(machine: MachineSpec) -> tuple[str, ...]:
    return ("Of the rows that hold, the one with the lowest number is taken.",) * machine.first_row_wins


def _among(some: Sequence[str], states: Sequence[str]) -> str:
    others = [state for state in states if state not in some]
    if len(others) >= len(some):
        return ", ".join(some)
    return "any state" + (f" but {', '.join(others)}" if others else "")
