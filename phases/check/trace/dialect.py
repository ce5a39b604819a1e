"""A dialect is a trace's machine: the table that was given, or the header's, or else specphase's."""

from collections.abc import Mapping, Sequence

from phases.check.trace.schema import Record
from phases.machine.expressions import label
from phases.machine.rows import Phase, Row, Table, Trigger
from phases.machine.spec import MachineSpec
from phases.stages import plan_types
from phases.table import TABLE

Guards = dict[str, dict[str, list[str]]]  # They are keyed by source, and then by target.

# SGLang's forward modes stand for our phases, unless the trace's machine has phases of those names.
_SYNONYMS = {"TARGET_VERIFY": Phase.VERIFY, "DRAFT_EXTEND_V2": Phase.DRAFT_EXTEND}
_KINDS_OF_EXTEND = dict.fromkeys(("MIXED", "SPLIT_PREFILL", "DLLM_EXTEND", "PREBUILT"), Phase.EXTEND)
# SGLang has no mode for drafting: it runs the drafter in the target's modes.
_ON_THE_DRAFTER: Mapping[str, str] = {
    Phase.DECODE: Phase.DRAFT,
    **dict.fromkeys((Phase.EXTEND, *_KINDS_OF_EXTEND), Phase.DRAFT_EXTEND),
}

# The first release's headers do not list their guards. Its table had these.
_FIRST_NEXT_WORK = {
    "EXTEND": ["chunk_due"],
    "DRAFT_EXTEND": ["drafter_behind"],
    "DRAFT": ["drafter_ready"],
    "DECODE": ["not_speculating"],
    "IDLE": ["no_work"],
}
_FIRST_AFTER_TARGET = _FIRST_NEXT_WORK | {"DRAFT_EXTEND": ["features_waiting", "drafter_behind"]}
_FIRST_GUARDS: Guards = {
    "IDLE": {"EXTEND": ["chunk_due"], "IDLE": ["no_work"]},
    "DRAFT": {"VERIFY": ["proposed"], "DECODE": ["nothing_proposed"]},
    "DRAFT_EXTEND": _FIRST_NEXT_WORK,
    **dict.fromkeys(("EXTEND", "DECODE", "VERIFY"), _FIRST_AFTER_TARGET),
}


def makes_a_line(row: Row) -> bool:
    """An event such as an abort, which leaves the phase as it is, is no step of a trace."""
    return row.trigger == Trigger.STEP or row.source != row.target


def guards_of(table: Table | MachineSpec) -> Guards:
    guards: Guards = {state: {} for state in table.states}
    for row in filter(makes_a_line, table.rows):
        guards[row.source].setdefault(row.target, []).append(label(row.guard))
    return guards


def transitions_of(table: Table | MachineSpec) -> dict[str, list[str]]:
    return {source: list(targets) for source, targets in guards_of(table).items()}


def buffers_of(table: Table) -> dict[str, Mapping[str, tuple[str, ...]]]:
    return {phase: plan_type.buffers for phase, plan_type in plan_types(table).items() if plan_type.buffers}


class Dialect:
    def __init__(self, header: Record, table: Table | MachineSpec | None = None) -> None:
        self.header = header
        self.machine = None if table is None else MachineSpec.of(table)
        self.sglang = header.get("engine", "").lower() == "sglang"
        own = header.get("transitions") if table is None else transitions_of(table)
        self.is_default = not own
        given = own or self._default_transitions()
        phases = (phase for names in (given, *given.values()) for phase in names)
        self.transitions: dict[str, list[str]] = {phase: given.get(phase, []) for phase in phases}
        self._by_spelling = {_spelling(phase): phase for phase in reversed(self.transitions)}
        self.guards = self._header_guards() if table is None else None
        self._buffers = {self.phase(name): own for name, own in header.get("buffers", {}).items()}
        self._shipped_buffers = {} if "buffers" in header else buffers_of(TABLE)

    def phase(self, name: str, model: str | None = None) -> str:
        """Return the machine's name for a step's phase. A name that the machine brought is kept."""
        spelling = _spelling(name)
        known = name if name in self.transitions else self._by_spelling.get(spelling)
        if known is not None and not self.is_default:
            return known
        ours = known or _SYNONYMS.get(spelling) or _KINDS_OF_EXTEND.get(spelling, spelling)
        ours = _ON_THE_DRAFTER.get(ours, ours) if model == "draft" else ours
        return ours if self.is_default or ours in self.transitions else name

    def role(self, step: Record) -> str:
        """Return the phase of ours whose rules a step is held to, or else its own name."""
        phase: str = _SYNONYMS.get(step["phase"], step["phase"])
        return _ON_THE_DRAFTER.get(phase, phase) if step.get("model") == "draft" else phase

    def buffers(self, step: Record) -> Mapping[str, Sequence[str]]:
        """Return the dimensions that are declared for each of a step's buffers."""
        declared: Mapping[str, Sequence[str]] | None = self._buffers.get(step["phase"])
        return declared or self._shipped_buffers.get(self.role(step), {})

    def _default_transitions(self) -> dict[str, list[str]]:
        transitions = transitions_of(TABLE)
        if self.header.get("engine") != "specphase":  # Another engine's `MIXED` need not follow our rows.
            del transitions[Phase.MIXED]
            transitions = {
                source: [t for t in own if t in transitions] for source, own in transitions.items()
            }
        if self.sglang:
            # A draft of depth 1 takes no forward of its own, and an idle rank's IDLE stands for any phase.
            transitions[Phase.DRAFT_EXTEND].append(Phase.VERIFY)
            transitions[Phase.IDLE] = list(transitions)
        return transitions

    def _header_guards(self) -> Guards | None:
        """Return the guards that the header lists, or specphase's if the machine is specphase's."""
        if "guards" in self.header:
            tables = [self.header["guards"]]
        else:
            tables = [guards_of(TABLE), _FIRST_GUARDS]
            if self.sglang or not (self.is_default or _edges(self.transitions) in map(_edges, tables)):
                return None
        guards: Guards = {}
        for table in tables:
            for source, targets in table.items():
                for target, labels in targets.items():
                    guards.setdefault(self.phase(source), {}).setdefault(self.phase(target), []).extend(
                        labels
                    )
        return guards


def _spelling(name: str) -> str:
    return name.strip().upper().removeprefix("FORWARDMODE.")


def _edges(successors: Guards | dict[str, list[str]]) -> set[tuple[str, str]]:
    return {(source, target) for source, targets in successors.items() for target in targets}
