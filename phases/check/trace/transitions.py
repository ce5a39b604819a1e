"""Each step must have been reached by a row of the machine, with the guard and the facts that it states."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

from phases.check.trace.dialect import Dialect, makes_a_line
from phases.check.trace.rules import Check
from phases.check.trace.schema import Record
from phases.errors import InvalidInputError, Rule
from phases.machine.expressions import All, AnyOf, Expression, Fact, Not, label, parts_of
from phases.machine.facts import Facts
from phases.machine.parsing import parse, suggestion, words_in
from phases.machine.rows import Phase, Row
from phases.machine.spec import MachineSpec

PHASES = Check(Rule.LEGAL_TRANSITION, "phases", "a step")
TRANSITION = Check(Rule.LEGAL_TRANSITION, "", "two steps on one rank")
GUARDS = Check(Rule.LEGAL_TRANSITION, "guards", "guard in steps, and --table or the header's guards")
FACTS = Check(Rule.LEGAL_TRANSITION, "facts", "facts that decide a guard, and --table")

Verdicts = Iterator[tuple[Check, str | None]]
Values = tuple[tuple[str, bool], ...]


class Transitions:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        # A long run takes the same few rows over and over.
        self._by_rows = functools.lru_cache(1024)(lambda *stated: list(self._rows(*stated)))

    def add(self, source: str | None, step: Record) -> Verdicts:
        """A trace may start in any phase, so with no `source` any row into the step's phase will do."""
        dialect, target = self._dialect, step["phase"]
        if target not in dialect.transitions:
            yield PHASES, self._no_such_phase(target)
            return
        yield PHASES, None
        source = source if source in dialect.transitions else None
        if source is not None:
            targets = dialect.transitions[source]
            if (
                source == target == Phase.DRAFT
                and "model" in step
                and source not in targets
                and not dialect.machine
            ):
                yield TRANSITION, None  # With a line per forward, one draft spans several lines.
                return
            if target not in targets:
                allowed = ", ".join(dict.fromkeys(targets)) or "nothing"
                yield TRANSITION, f"{source} leads to {allowed}, not to {target}"
                return
            yield TRANSITION, None
        if dialect.machine is not None:
            values = _values(step.get("facts"), dialect.machine)
            yield from self._by_rows(source, target, step.get("event"), step.get("guard"), values)
        elif dialect.guards is not None and "guard" in step:
            sources = dialect.guards if source is None else [source]
            labels = [own for name in sources for own in dialect.guards.get(name, {}).get(target, ())]
            guard = step["guard"]
            is_known = guard in labels or words_in(guard) in map(words_in, labels)
            advice = "" if "guards" in dialect.header else "; for a machine of your own, give --table"
            yield GUARDS, None if is_known else _no_such_guard(source, target, guard, labels) + advice

    def _no_such_phase(self, name: str) -> str:
        dialect = self._dialect
        if dialect.machine is not None:
            owner, advice = "the table", suggestion(name, dialect.transitions)
        elif dialect.is_default:
            owner, advice = (
                "specphase's table",
                '; list your own as "transitions" in the header, or give --table',
            )
        else:
            owner, advice = "the header", '; add it to "transitions"'
        return f"no such phase{advice} ({owner} has {', '.join(dialect.transitions)})"

    def _rows(
        self, source: str | None, target: str, event: str | None, guard: str | None, values: Values | None
    ) -> Verdicts:
        machine = self._dialect.machine
        assert machine is not None
        rows = [
            row
            for row in machine.rows
            if row.target == target
            and source in (None, row.source)
            and (makes_a_line(row) if event is None else row.trigger == event)
        ]
        if not rows:
            if event is not None:
                yield TRANSITION, f"no row leads {_between(source, target)} on the event {event!r}"
            return  # A first step may be in an initial phase that nothing leads to.
        if guard is not None:
            labels = [label(row.guard) for row in rows]
            rows = [row for row in rows if _is_guard_of(row, guard, machine)]
            yield GUARDS, None if rows else _no_such_guard(source, target, guard, labels)
        if values is not None and rows:
            yield from _facts(machine, rows, dict(values))


def _between(source: str | None, target: str) -> str:
    return f"to {target}" if source is None else f"from {source} to {target}"


def _no_such_guard(source: str | None, target: str, guard: str, labels: Sequence[str]) -> str:
    known = " or ".join(map(repr, dict.fromkeys(labels))) or "no guard"
    return f"the guard is {guard!r}, but the machine leads {_between(source, target)} by {known}"


def _is_guard_of(row: Row, text: str, machine: MachineSpec) -> bool:
    with contextlib.suppress(InvalidInputError):
        if parse(text, machine.names) == row.guard:
            return True
    return text == label(row.guard)


def _values(facts: Sequence[str] | Mapping[str, bool] | None, machine: MachineSpec) -> Values | None:
    """A list names all the facts that hold, while an object says nothing of those that it leaves out."""
    if isinstance(facts, Sequence):
        facts = dict.fromkeys(machine.facts, False) | dict.fromkeys(facts, True)
    return None if facts is None else tuple(facts.items())


def _facts(machine: MachineSpec, rows: Sequence[Row], values: Mapping[str, bool]) -> Verdicts:
    """The facts must let the machine take one of the rows."""
    if unknown := values.keys() - set(machine.facts):
        yield FACTS, f"{min(unknown)!r} is not a fact of the table{suggestion(min(unknown), machine.facts)}"
        return
    objections = [_objection(machine, row, values) for row in rows]
    if all(objections):
        held = ", ".join(name for name, holds in values.items() if holds)
        yield FACTS, f"{objections[0]}, with the facts [{held}]"
    elif any(_holds(row.guard, values, machine) for row in rows):
        yield FACTS, None


def _objection(machine: MachineSpec, row: Row, values: Mapping[str, bool]) -> str | None:
    for assumption in machine.assumptions(row.source):
        if _holds(assumption, values, machine) is False:
            return f"the assumption '{assumption}' does not hold in {row.source}"
    rivals = machine.rows_from(row.source, row.trigger)
    holding = [rival for rival in rivals if rival is not row and _holds(rival.guard, values, machine)]
    if _holds(row.guard, values, machine) is False:
        return f"the guard of {row} does not hold" + (f", but that of {holding[0]} does" if holding else "")
    if holding and not machine.first_row_wins:
        return f"the guard of {holding[0]} holds too"
    if holding and rivals.index(holding[0]) < rivals.index(row):
        return f"the guard of {holding[0]} holds, and that row comes first"
    return None


def _holds(guard: Callable[[Facts], bool], values: Mapping[str, bool], machine: MachineSpec) -> bool | None:
    """Return None if the answer depends on a fact that has no value."""
    if not isinstance(guard, Expression):  # A plain function may ask about any fact.
        holding = frozenset(name for name, holds in values.items() if holds)
        return guard(Facts.of(holding)) if len(values) == len(machine.facts) else None
    answers: dict[Expression, bool | None] = {}
    for part in parts_of([guard]):
        operands = [answers[operand] for operand in part.operands]
        if isinstance(part, Fact):
            answers[part] = values.get(part.name)
        elif isinstance(part, All | AnyOf):
            decisive = isinstance(part, AnyOf)
            answers[part] = decisive if decisive in operands else None if None in operands else not decisive
        else:
            answers[part] = None if operands[0] is None else operands[0] != isinstance(part, Not)
    return answers[guard]
