"""A spec describes any engine's machine. Unlike a `Table`, it has facts of its own choice and no stages."""

import functools
from collections.abc import Iterable, Mapping

import attrs

from phases.machine.expressions import All, Expression, Fact, Guard, always
from phases.machine.facts import FACT_NAMES, Facts
from phases.machine.places import Places
from phases.machine.rows import Row, Table, Trigger


@attrs.frozen(kw_only=True)
class MachineSpec:
    """`read_machine(path)` gives a file's spec, and `MachineSpec.of(table)` a table's.

    To ask which rows hold, name the phase, the event and the facts that are true; all others are false:

        machine.enabled("IDLE", "step", {"prompt_waiting"})

    A sound machine answers with exactly one `Row`, unless `broken_assumptions` rules those facts out.
    A row has one `source`, its event as `trigger`, a `target` and a `guard`, whose text is `label(row.guard)`.
    """

    initial: str
    rows: tuple[Row, ...]
    facts: tuple[str, ...] = ()
    named_guards: tuple[Guard, ...] = ()  # Each comes after those that its definition uses.
    assume: tuple[Expression, ...] = ()
    assume_in: Mapping[str, tuple[Expression, ...]] = attrs.field(factory=dict, hash=False)
    final: tuple[str, ...] = ()  # Every phase must lead to one of these, or to `initial` if there are none.
    optional_events: tuple[str, ...] = ()  # For these, it is no fault if no row holds.
    first_row_wins: bool = False
    title: str = attrs.field(default="", eq=False)
    declared_phases: tuple[str, ...] = attrs.field(default=(), eq=False)
    places: Places = attrs.field(factory=Places, eq=False, repr=False)

    @classmethod
    def of(cls, table: "Table | MachineSpec") -> "MachineSpec":
        """A spec is returned as it is. A table's guards stay what they are, plain functions too."""
        if isinstance(table, MachineSpec):
            return table
        # The loop reports all its facts, whichever the guards ask for.
        shipped = [name for name in attrs.fields_dict(Facts) if name in FACT_NAMES]
        triggers = {row.trigger for row in table.rows}
        return cls(
            initial=table.initial,
            rows=table.rows,
            facts=(*shipped, *table.extra_facts),
            named_guards=table.named_guards,
            optional_events=(Trigger.OVERLAP,) if Trigger.OVERLAP in triggers else (),
        )

    @functools.cached_property
    def states(self) -> tuple[str, ...]:
        ends = (state for row in self.rows for state in (row.source, row.target))
        return tuple(dict.fromkeys((self.initial, *self.declared_phases, *ends)))

    @functools.cached_property
    def leaving(self) -> Mapping[tuple[str, str], list[int]]:
        """Map each phase and event to the indices of its rows, in order."""
        indices: dict[tuple[str, str], list[int]] = {}
        for index, row in enumerate(self.rows):
            indices.setdefault((row.source, row.trigger), []).append(index)
        return indices

    def rows_from(self, phase: str, event: str = Trigger.STEP) -> list[Row]:
        return [self.rows[index] for index in self.leaving.get((phase, event), ())]

    def successors(self, phase: str) -> tuple[str, ...]:
        """Return the phases that are one step away."""
        return tuple(dict.fromkeys(row.target for row in self.rows_from(phase)))

    def enabled(self, phase: str, event: str, holding: Iterable[str]) -> list[Row]:
        """Return the rows whose guards hold, or only the first of them where the first row wins."""
        facts = Facts.of(frozenset(holding))
        rows = [row for row in self.rows_from(phase, event) if row.guard(facts)]
        return rows[:1] if self.first_row_wins else rows

    def exclusive_rows(self) -> tuple[Row, ...]:
        """Return the rows with guards that need no order: where the first row wins, each denies those above."""
        if not self.first_row_wins:
            return self.rows
        rows = list(self.rows)
        for indices in self.leaving.values():
            denials: list[Expression] = []
            for index in indices:
                guard = rows[index].guard
                assert isinstance(guard, Expression)  # Only a file can ask for the first row to win.
                if denials:
                    terms = denials if guard is always else [guard, *denials]
                    rows[index] = attrs.evolve(rows[index], guard=All(tuple(terms)))
                denials.append(~guard)
        return tuple(rows)

    def assumptions(self, phase: str) -> tuple[Expression, ...]:
        """Return all that holds whenever the machine is in this phase and chooses a row."""
        return (*self.assume, *self.assume_in.get(phase, ()))

    def broken_assumptions(self, phase: str, holding: Iterable[str]) -> list[Expression]:
        facts = Facts.of(frozenset(holding))
        return [assumption for assumption in self.assumptions(phase) if not assumption(facts)]

    @property
    def names(self) -> dict[str, Expression]:
        """Return what `parse` needs to read a guard of this machine."""
        guards = {guard.name: guard for guard in (always, *self.named_guards)}
        return {**{name: Fact(name) for name in self.facts}, **guards}
