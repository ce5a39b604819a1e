"""What a trace's header says of its machine, with specphase's own as the default, and SGLang's names."""

from collections.abc import Mapping

from phases.check.trace.schema import Record
from phases.machine.rows import Phase, Table
from phases.stages import plan_types
from phases.table import TABLE

_FORWARD_MODES = {
    "TARGET_VERIFY": Phase.VERIFY,
    "DRAFT_EXTEND_V2": Phase.DRAFT_EXTEND,
    **dict.fromkeys(("MIXED", "SPLIT_PREFILL", "DLLM_EXTEND", "PREBUILT"), Phase.EXTEND),
}
# SGLang has no mode for drafting: it runs the drafter in the target's modes.
_ON_THE_DRAFTER: Mapping[str, str] = {Phase.DECODE: Phase.DRAFT, Phase.EXTEND: Phase.DRAFT_EXTEND}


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
        self._own_names -= {*_FORWARD_MODES}
        self.transitions: dict[str, list[str]] = {}
        for source, targets in transitions.items():
            self.transitions.setdefault(self.phase(source), []).extend(map(self.phase, targets))
        buffers = header.get("buffers", buffers_of(TABLE))
        self.buffers = {self.phase(name): declared for name, declared in buffers.items()}

    def phase(self, name: str, model: str | None = None) -> str:
        if name not in self._own_names:
            name = name.strip().upper().removeprefix("FORWARDMODE.")
            name = _FORWARD_MODES.get(name, name)
        return _ON_THE_DRAFTER.get(name, name) if model == "draft" else name

    def _default_transitions(self) -> dict[str, list[str]]:
        transitions = transitions_of(TABLE)
        if self.sglang:
            # A draft of depth 1 takes no forward of its own, and an idle rank's IDLE stands for any phase.
            transitions[Phase.DRAFT_EXTEND].append(Phase.VERIFY)
            transitions[Phase.IDLE] = list(Phase)
        return transitions
