"""A dialect reads a trace's machine from its header. It defaults to specphase's, and knows SGLang's names."""

from collections.abc import Mapping

from phases.check.trace.schema import Record
from phases.machine.rows import Phase, Table
from phases.stages import plan_types
from phases.table import TABLE

_SYNONYMS = {"TARGET_VERIFY": Phase.VERIFY, "DRAFT_EXTEND_V2": Phase.DRAFT_EXTEND}
# These count as `EXTEND`, unless the trace's own table has them.
_KINDS_OF_EXTEND = frozenset({"MIXED", "SPLIT_PREFILL", "DLLM_EXTEND", "PREBUILT"})
# SGLang has no mode for drafting: it runs the drafter in the target's modes.
_ON_THE_DRAFTER: Mapping[str, str] = {
    Phase.DECODE: Phase.DRAFT,
    **dict.fromkeys((Phase.EXTEND, *_KINDS_OF_EXTEND), Phase.DRAFT_EXTEND),
}


def transitions_of(table: Table) -> dict[str, list[str]]:
    return {state: list(table.successors(state)) for state in table.states}


def buffers_of(table: Table) -> dict[str, Mapping[str, tuple[str, ...]]]:
    return {phase: plan_type.buffers for phase, plan_type in plan_types(table).items() if plan_type.buffers}


class Dialect:
    def __init__(self, header: Record) -> None:
        self.header = header
        self.sglang = header.get("engine", "").lower() == "sglang"
        transitions = header.get("transitions") or self._default_transitions()
        self._own_names = {*transitions, *(name for names in transitions.values() for name in names)}
        self._own_names -= {*_SYNONYMS}
        self.transitions: dict[str, list[str]] = {}
        for source, targets in transitions.items():
            self.transitions.setdefault(self.phase(source), []).extend(map(self.phase, targets))
        shipped = {phase: own for phase, own in buffers_of(TABLE).items() if self.phase(phase) == phase}
        buffers = header.get("buffers", shipped)
        self.buffers = {self.phase(name): declared for name, declared in buffers.items()}

    def phase(self, name: str, model: str | None = None) -> str:
        if name not in self._own_names:
            name = name.strip().upper().removeprefix("FORWARDMODE.")
            name = Phase.EXTEND if name in _KINDS_OF_EXTEND - self._own_names else _SYNONYMS.get(name, name)
        return _ON_THE_DRAFTER.get(name, name) if model == "draft" else name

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
