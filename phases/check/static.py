"""A machine is checked by its text alone, for every set of facts that its assumptions allow."""

from collections.abc import Iterator

import attrs

from phases.check.conversion import described
from phases.check.findings import Flaw, MachineFinding, MachineReport
from phases.check.tables import closure
from phases.errors import InvalidInputError
from phases.machine.expressions import Expression, label
from phases.machine.logic import Condition, Logic, spelt
from phases.machine.rows import Table, Trigger
from phases.machine.spec import MachineSpec

MAX_FINDINGS = 100


def check_machine(machine: MachineSpec | Table) -> MachineReport:
    machine = described(machine)
    for row in machine.rows:
        if not isinstance(row.guard, Expression):
            raise InvalidInputError(
                f"the guard {label(row.guard)} is a function, which only check_table can ask"
            )
    checker = _Checker(machine)
    findings, complete = _merged(checker.findings())
    notes, _ = _merged(checker.untaken_rows(wholly=False)) if complete else ((), False)
    return MachineReport(machine, findings, notes, complete)


def _merged(findings: Iterator[MachineFinding]) -> tuple[tuple[MachineFinding, ...], bool]:
    """Join findings that differ only in their phase, in the order of the file. Also say if they are all."""
    merged: dict[object, MachineFinding] = {}
    complete = True
    for found in findings:
        if earlier := merged.get(key := (found.flaw, found.line, found.detail)):
            found = attrs.evolve(found, phases=(*earlier.phases, *found.phases))
        elif len(merged) == MAX_FINDINGS:
            complete = False
            break
        merged[key] = found
    return tuple(sorted(merged.values(), key=lambda found: found.line or 0)), complete


class _Checker:
    def __init__(self, machine: MachineSpec) -> None:
        self._machine, self._places = machine, machine.places
        self._logic = logic = Logic(machine.facts)
        self._guards = [logic.of(row.guard) for row in machine.rows]
        self._assumed = {p: logic.all_of(map(logic.of, machine.assumptions(p))) for p in machine.states}
        self._untaken: set[int] = set()

    def findings(self) -> Iterator[MachineFinding]:
        machine = self._machine
        events = dict.fromkeys(row.trigger for row in machine.rows)
        for phase in machine.states:
            if not self._logic.possible(self._assumed[phase]):
                # Everything would be true of such a phase, so its rows are not judged.
                culprits, line = self._assumptions_against(phase, [])
                yield MachineFinding(Flaw.CONTRADICTION, line, (phase,), f"no facts satisfy {culprits}")
                continue
            for event in events:
                must_step = event == Trigger.STEP and phase not in machine.final
                if must_step or (phase, event) in machine.leaving:
                    yield from self._choice(phase, event)
        yield from self.untaken_rows(wholly=True)
        yield from self._paths()

    def _choice(self, phase: str, event: str) -> Iterator[MachineFinding]:
        """Hold the rows of one phase and event to this: exactly one of them is taken."""
        machine, logic, assumed = self._machine, self._logic, self._assumed[phase]
        indices = machine.leaving.get((phase, event), [])
        guards = [self._guards[index] for index in indices]
        any_above = logic.any_of([])
        for index, guard in zip(indices, guards, strict=True):
            if not logic.possible(assumed, guard, *[-any_above] * machine.first_row_wins):
                self._untaken.add(index)
            elif not machine.first_row_wins and logic.possible(assumed, guard, any_above):
                some = logic.witness(logic.all_of([guard, any_above]), assumed)
                other = indices[logic.first_holding(some, guards)]
                facts = logic.witness(logic.all_of([guard, self._guards[other]]), assumed)
                detail = f"{self._this_row(index)} and {self._other_row(other)} both hold {spelt(facts)}"
                yield MachineFinding(Flaw.OVERLAP, self._line(index), (phase,), detail, facts)
            any_above = logic.any_of([any_above, guard])
        if event not in machine.optional_events and logic.possible(assumed, -any_above):
            facts = logic.witness(-any_above, assumed)
            line = self._line(indices[0]) if indices else self._line_of_phase(phase)
            yield MachineFinding(Flaw.GAP, line, (phase,), f"no row for {event} holds {spelt(facts)}", facts)

    def untaken_rows(self, *, wholly: bool) -> Iterator[MachineFinding]:
        """A row of the file is wholly untaken if that is so in every phase of its `from`."""
        indices = range(len(self._machine.rows))
        taken = {self._places.entry(index) for index in indices if index not in self._untaken}
        for index in sorted(self._untaken):
            if (self._places.entry(index) not in taken) == wholly:
                yield self._why_untaken(index)

    def _why_untaken(self, index: int) -> MachineFinding:
        logic, row, guard, facts = self._logic, self._machine.rows[index], self._guards[index], None
        assumed = self._assumed[row.source]
        if not logic.possible(guard):
            cause = f"no facts satisfy '{label(row.guard):.200}'"
        elif not logic.possible(assumed, guard):
            cause = f"its guard cannot hold with {self._assumptions_against(row.source, [guard])[0]}"
        else:
            indices = self._machine.leaving[row.source, row.trigger]
            above = {-self._guards[other]: other for other in reversed(indices) if other < index}
            winners = sorted(above[denial] for denial in logic.obstacles([assumed, guard], list(above)[::-1]))
            facts = logic.witness(guard, assumed)
            cause = f"{' or '.join(map(self._other_row, winners))} always wins, as {spelt(facts)}"
        detail = f"{self._this_row(index)} is never taken: {cause}"
        return MachineFinding(Flaw.NEVER_TAKEN, self._line(index), (row.source,), detail, facts)

    def _assumptions_against(self, phase: str, given: list[Condition]) -> tuple[str, int | None]:
        """Name the assumptions that rule `given` out. Also return the line of the last."""
        machine, known = self._machine, {}
        for key, some in (
            (("assume",), machine.assume),
            (("assume_in", phase), machine.assume_in.get(phase, ())),
        ):
            for index, assumption in enumerate(some):
                known[self._logic.of(assumption)] = assumption, self._places.line(*key, index)
        culprits = [known[condition] for condition in self._logic.obstacles(given, list(known))]
        texts = [f"'{assumption!s:.200}'{_at(line)}" for assumption, line in culprits]
        return f"the assumption{'s' * (len(texts) > 1)} {' and '.join(texts)}", culprits[-1][1]

    def _paths(self) -> Iterator[MachineFinding]:
        machine = self._machine
        edges = {(row.source, row.target) for n, row in enumerate(machine.rows) if n not in self._untaken}
        homes = machine.final or (machine.initial,)
        reached = closure([machine.initial], edges)
        returning = closure(homes, {(target, source) for source, target in edges})
        for phase in machine.states:
            if phase not in reached:
                flaw, way = Flaw.UNREACHABLE, f"from {machine.initial} to {phase}"
            elif phase not in returning:
                flaw, way = Flaw.DEAD_END, f"from {phase} to {' or '.join(homes)}"
            else:
                continue
            yield MachineFinding(
                flaw, self._line_of_phase(phase), (phase,), f"no rows that can be taken lead {way}"
            )

    def _line(self, index: int) -> int | None:
        return self._places.line("rows", self._places.entry(index))

    def _line_of_phase(self, phase: str) -> int | None:
        """Return where a row first names the phase, or else where it is declared."""
        for index, row in enumerate(self._machine.rows):
            if phase in (row.source, row.target):
                return self._places.line(
                    "rows", self._places.entry(index), "to" if phase == row.target else "from"
                )
        return self._places.line("phases", self._machine.declared_phases.index(phase))

    def _this_row(self, index: int) -> str:
        row = self._machine.rows[index]
        return f"the row to {row.target}" + ("" if row.trigger == Trigger.STEP else f" on {row.trigger}")

    def _other_row(self, index: int) -> str:
        return f"the row to {self._machine.rows[index].target}{_at(self._line(index))}"


def _at(line: int | None) -> str:
    return "" if line is None else f" (line {line})"
