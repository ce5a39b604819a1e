"""Few engines count the tokens in a recurrent state, so the checker counts them from the slots' history."""

from collections import OrderedDict
from typing import Any, NamedTuple

from phases.check.trace.dialect import Dialect
from phases.check.trace.rules import Check, Verdicts, draft_lens, per_request
from phases.check.trace.schema import Record
from phases.errors import Rule
from phases.machine.rows import Phase

KNOWN_SLOTS = 4096  # Only this many of a rank's slots are remembered.
STATE_SLOTS = Check(Rule.STATE_COMMIT, "slots", "requests, starts, rows and state_slots, in two steps")


class _State(NamedTuple):
    request: Any  # This request's tokens made it.
    length: int


class Slots:
    def __init__(self) -> None:
        # Target and drafter number their slots apart, so the key also says whether it is the drafter's.
        self._states: OrderedDict[tuple[bool, int], _State] = OrderedDict()

    def add(self, step: Record, dialect: Dialect) -> Verdicts:
        if "state_slots" not in step or "requests" not in step:
            return
        role = dialect.role(step)
        drafts, ends = role in (Phase.DRAFT, Phase.DRAFT_EXTEND), _ends(step, dialect)
        for request, start, use in per_request(step, "starts", "state_slots"):
            source = use.get("load", use["slot"])
            state = self._states.get((drafts, source)) if start else _State(request, 0)
            if start and state:
                if state.request != request and "load" not in use:
                    yield f"request {request} continues slot {source}, which holds request {state.request}"
                elif state.length != start:
                    yield f"request {request} starts at {start}, but slot {source} has {state.length} tokens"
                else:
                    yield None
            if "save" in use:
                self._write((drafts, use["save"]), None if "error" in step else state)
            self._write((drafts, use["slot"]), _State(request, ends[request]) if request in ends else None)

    def _write(self, slot: tuple[bool, int], state: _State | None) -> None:
        """None stands for a state that the trace does not tell."""
        self._states.pop(slot, None)
        if state:
            self._states[slot] = state
        if len(self._states) > KNOWN_SLOTS:
            self._states.popitem(last=False)


def _ends(step: Record, dialect: Dialect) -> dict[Any, int]:
    """Return the tokens that each request's state covers after the step, where the line tells."""
    if "error" in step:
        return {}
    if dialect.role(step) == Phase.DRAFT:  # A draft runs on a scratch copy.
        return dict(per_request(step, "starts"))
    nodes = dict(draft_lens(step, dialect))
    spans, picks = per_request(step, "starts", "rows"), per_request(step, "starts", "picked")
    # A verify advances a state by its root and its accepted path, which are as many tokens as it picks.
    ends = {request: start + rows for request, start, rows in spans if not nodes.get(request)}
    return ends | {request: start + picked for request, start, picked in picks if nodes.get(request)}
