"""A machine file's report has a line for each finding, which starts as a compiler's does: `file:line:`."""

from enum import StrEnum

import attrs

from phases.machine.logic import Witness
from phases.machine.spec import MachineSpec


class Flaw(StrEnum):
    OVERLAP = "overlap"
    GAP = "gap"
    NEVER_TAKEN = "never-taken"
    UNREACHABLE = "unreachable"
    DEAD_END = "dead-end"
    CONTRADICTION = "contradiction"


@attrs.frozen
class MachineFinding:
    flaw: Flaw
    line: int | None
    phases: tuple[str, ...]  # Phases that share their rows share a finding too.
    detail: str
    facts: Witness | None = None


@attrs.frozen
class MachineReport:
    machine: MachineSpec = attrs.field(repr=False)
    findings: tuple[MachineFinding, ...]
    notes: tuple[MachineFinding, ...] = ()  # These rows can be taken, but not from all of their phases.
    complete: bool = True  # The search stops after many findings.

    @property
    def ok(self) -> bool:
        return not self.findings

    def __str__(self) -> str:
        machine = self.machine
        lines = [
            f"{machine.places.at(found.line)}: {kind or found.flaw}: in {', '.join(found.phases)}, {found.detail}"
            for kind, some in ((None, self.findings), ("note", self.notes))
            for found in some
        ]
        counts = {
            "phase": len(machine.states),
            "row": len(set(machine.places.entries)) or len(machine.rows),
            "fact": len(machine.facts),
            "assumption": len(machine.assume) + sum(map(len, machine.assume_in.values())),
        }
        sizes = ", ".join(_counted(count, noun) for noun, count in counts.items())
        lines.append(
            f"Checked {machine.places.path}: {sizes}" + "; the first row wins" * machine.first_row_wins
        )
        failed = f"FAILED with {_counted(len(self.findings), 'finding')}"
        return "\n".join(
            (*lines, "OK" if self.ok else failed + "; the rest is unchecked" * (not self.complete))
        )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
