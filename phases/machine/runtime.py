"""A table is compiled to a `transitions.Machine`. Nothing but `Machine.fire` changes a state."""

from collections import defaultdict

import attrs
import transitions

from phases.errors import Rule, RuleViolationError
from phases.machine.facts import Facts
from phases.machine.rows import Row, Table

_NO_FACTS = Facts()


@attrs.define
class Cursor:
    """A cursor is a place in a table. A machine registers no models, so it serves any number of cursors."""

    state: str


class Machine:
    def __init__(self, table: Table) -> None:
        self.table = table
        self._rows: dict[tuple[str, str], list[Row]] = defaultdict(list)
        self._machine = transitions.Machine(
            model=None, states=list(table.states), initial=None, auto_transitions=False
        )
        for row in table.rows:
            self._rows[row.source, row.trigger].append(row)
            self._machine.add_transition(row.trigger, row.source, row.target, conditions=row.guard)

    def enabled(self, state: str, trigger: str, facts: Facts) -> list[Row]:
        return [row for row in self._rows.get((state, trigger), ()) if row.guard(facts)]

    def fire(self, cursor: Cursor, trigger: str, facts: Facts = _NO_FACTS) -> Row:
        # `transitions` would silently take the first of two enabled rows.
        rows = self.enabled(cursor.state, trigger, facts)
        if len(rows) != 1:
            detail = f"{len(rows)} rows are enabled for '{trigger}' with {facts}: {list(map(str, rows))}"
            raise RuleViolationError(Rule.LEGAL_TRANSITION, cursor.state, detail)
        if not self._machine.events[trigger].trigger(cursor, facts):
            detail = f"the guard of {rows[0]} must be pure and return a bool"
            raise RuleViolationError(Rule.LEGAL_TRANSITION, cursor.state, detail)
        return rows[0]
