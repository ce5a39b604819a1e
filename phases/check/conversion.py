"""A table that the loop runs becomes a machine's spec, and a spec becomes such a table if it can."""

import attrs

from phases import guards
from phases.errors import InvalidInputError
from phases.machine.expressions import Fact, parts_of
from phases.machine.facts import FACT_NAMES
from phases.machine.rows import Phase, Table, Trigger
from phases.machine.spec import MachineSpec
from phases.machine.writer import to_toml
from phases.table import TABLE

_settled = ~(guards.decode_in_flight | guards.verify_in_flight)
# The shipped table has no rows for facts that its loop never shows. The model checker proves each of these.
_NEVER_OTHERWISE = {
    Phase.IDLE: (_settled, ~guards.running, ~guards.features_waiting),
    Phase.EXTEND: (_settled, guards.chunk_ran),
    Phase.DRAFT_EXTEND: (_settled, ~guards.features_waiting),
    Phase.DECODE: (~guards.verify_in_flight,),
    Phase.VERIFY: (~guards.decode_in_flight,),
    Phase.MIXED: (_settled,),
}


def described(table: Table | MachineSpec) -> MachineSpec:
    """Only the shipped table gets assumptions: other rows may lead to other facts."""
    machine = MachineSpec.of(table)
    return attrs.evolve(machine, assume_in=_NEVER_OTHERWISE) if table is TABLE else machine


def export_table(table: Table | MachineSpec = TABLE) -> str:
    """Return the text of a machine file."""
    return to_toml(described(table))


def runnable(machine: Table | MachineSpec) -> Table:
    """A file brings no code, so the loop can run it only if it keeps to the loop's phases, events and facts."""
    if isinstance(machine, Table):
        return machine
    assumed = (assumption for phase in machine.states for assumption in machine.assumptions(phase))
    parts = parts_of((*(row.guard for row in machine.rows), *assumed))
    lacking = {
        "stage for the phase": [phase for phase in machine.states if phase not in list(Phase)],
        "fact": [part.name for part in parts if isinstance(part, Fact) and part.name not in FACT_NAMES],
        "event": [row.trigger for row in machine.rows if row.trigger not in list(Trigger)],
    }
    if causes := [f"no {kind} {names[0]}" for kind, names in lacking.items() if names]:
        raise InvalidInputError(
            f"specphase's loop cannot run {machine.places.path}: it has {', and '.join(causes)}. "
            f"To check the machine by itself, run: specphase check {machine.places.path}"
        )
    return Table(machine.initial, machine.exclusive_rows())
