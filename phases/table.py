"""The phase table: every transition that the engine can take."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Any

import attrs

from phases import guards
from phases.guards import Facts

if TYPE_CHECKING:
    from phases.scheduler import Scheduler
    from phases.stages import Stage


class Phase(StrEnum):
    IDLE = "IDLE"
    EXTEND = "EXTEND"
    DECODE = "DECODE"
    DRAFT = "DRAFT"
    VERIFY = "VERIFY"
    DRAFT_EXTEND = "DRAFT_EXTEND"


class Trigger(StrEnum):
    STEP = "step"
    ABORT = "abort"
    FAIL = "fail"


@attrs.frozen
class Row:
    source: str
    trigger: str
    target: str
    guard: Callable[[Facts], bool] = guards.always

    def __str__(self) -> str:
        guard = "" if self.guard is guards.always else f" [{self.guard.__name__}]"
        return f"{self.source} --{self.trigger}{guard}--> {self.target}"


@attrs.frozen(eq=False)
class Table:
    """A state machine. A phase table may bring stages for phases of its own, and facts for their guards."""

    initial: str
    rows: tuple[Row, ...] = attrs.field(converter=tuple[Row, ...])
    stages: Mapping[str, "Stage[Any, Any]"] = attrs.field(factory=dict)
    extra_facts: Mapping[str, Callable[["Scheduler"], bool]] = attrs.field(factory=dict)

    @property
    def states(self) -> tuple[str, ...]:
        ends = (state for row in self.rows for state in (row.source, row.target))
        return tuple(dict.fromkeys((self.initial, *ends)))


def _next_work(source: Phase) -> tuple[Row, ...]:
    """In order of priority, which the guards spell out: no two of them hold at once."""
    return (
        Row(source, Trigger.STEP, Phase.EXTEND, guards.chunk_due),
        Row(source, Trigger.STEP, Phase.DRAFT_EXTEND, guards.drafter_behind),
        Row(source, Trigger.STEP, Phase.DRAFT, guards.drafter_ready),
        Row(source, Trigger.STEP, Phase.DECODE, guards.not_speculating),
        Row(source, Trigger.STEP, Phase.IDLE, guards.no_work),
    )


def _after_target(source: Phase) -> tuple[Row, ...]:
    return (Row(source, Trigger.STEP, Phase.DRAFT_EXTEND, guards.features_waiting), *_next_work(source))


TABLE = Table(
    initial=Phase.IDLE,
    rows=(
        Row(Phase.IDLE, Trigger.STEP, Phase.EXTEND, guards.chunk_due),
        Row(Phase.IDLE, Trigger.STEP, Phase.IDLE, guards.no_work),
        *_after_target(Phase.EXTEND),
        *_after_target(Phase.DECODE),
        Row(Phase.DRAFT, Trigger.STEP, Phase.VERIFY, guards.proposed),
        Row(Phase.DRAFT, Trigger.STEP, Phase.DECODE, guards.nothing_proposed),
        *_after_target(Phase.VERIFY),
        *_next_work(Phase.DRAFT_EXTEND),
        # One rank alone sees an abort or a failure, so neither may move the phase that all ranks share.
        *(Row(phase, Trigger.ABORT, phase) for phase in Phase),
        *(Row(phase, Trigger.FAIL, phase) for phase in Phase if phase is not Phase.IDLE),
    ),
)
