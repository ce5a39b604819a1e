"""A table is checked as a graph, and a watched machine notes which of its rows a run takes."""

from collections.abc import Iterable, Iterator

from phases.check.properties import BrokenError, Property
from phases.errors import Rule
from phases.machine.expressions import Expression
from phases.machine.facts import Facts
from phases.machine.rows import Row, Table, Trigger
from phases.machine.runtime import Machine
from phases.machine.spec import MachineSpec
from phases.requests import State
from phases.stages import plan_types


def flaws_in_phases(table: Table) -> Iterator[BrokenError]:
    yield from _flaws(table, home=table.initial)
    for phase in table.states:
        if phase not in plan_types(table):
            yield BrokenError(Rule.PHASE_TYPE, f"the table has no stage for {phase}")


def flaws_in_lifecycle(table: Table) -> Iterator[BrokenError]:
    return _flaws(table, home=State.FINISHED)


def _flaws(table: Table, home: str) -> Iterator[BrokenError]:
    reached = closure([table.initial], {(row.source, row.target) for row in table.rows})
    returning = closure([home], {(row.target, row.source) for row in table.rows})
    for state in table.states:
        if state not in reached:
            yield BrokenError(Property.REACHABLE, f"no rows lead from {table.initial} to {state}")
        elif state not in returning:
            yield BrokenError(Property.NO_DEAD_END, f"no rows lead from {state} to {home}")


def closure(starts: Iterable[str], edges: set[tuple[str, str]]) -> set[str]:
    found = set(starts)
    while new := {target for source, target in edges if source in found} - found:
        found |= new
    return found


class WatchedMachine(Machine):
    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self.cases: dict[tuple[str, str, Facts], list[Row]] = {}  # It keeps every question and its answer.

    def enabled(self, state: str, trigger: str, facts: Facts) -> list[Row]:
        rows = self.cases[state, trigger, facts] = super().enabled(state, trigger, facts)
        return rows

    def flaws_in_assumptions(self, machine: MachineSpec) -> Iterator[BrokenError]:
        """Name each assumption that the facts of a run have belied, once."""
        belied: dict[Expression, BrokenError] = {}
        for (phase, trigger, facts), rows in self.cases.items():
            if trigger == Trigger.STEP or (trigger == Trigger.OVERLAP and rows):  # No other event has facts.
                for assumption in machine.broken_assumptions(phase, facts.holding):
                    detail = f"'{assumption}' does not hold in {phase} with {facts}"
                    belied.setdefault(assumption, BrokenError(Property.ASSUMPTION, detail))
        yield from belied.values()

    @property
    def untaken(self) -> list[Row]:
        taken = {row for rows in self.cases.values() for row in rows}
        return [row for row in self.table.rows if row not in taken]
