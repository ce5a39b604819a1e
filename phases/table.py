"""The phase table lists every transition that the engine can take."""

from phases import guards
from phases.machine.rows import Phase, Row, Table, Trigger


def _next_work(source: Phase) -> tuple[Row, ...]:
    """The rows are in order of priority, which the guards spell out."""
    return (
        Row(source, Trigger.STEP, Phase.EXTEND, guards.chunk_due),
        Row(source, Trigger.STEP, Phase.DRAFT_EXTEND, guards.catch_up_due),
        Row(source, Trigger.STEP, Phase.DRAFT, guards.draft_due),
        Row(source, Trigger.STEP, Phase.DECODE, guards.decode_due),
        Row(source, Trigger.STEP, Phase.IDLE, guards.no_work),
    )


def _after_target(source: Phase) -> tuple[Row, ...]:
    return (Row(source, Trigger.STEP, Phase.DRAFT_EXTEND, guards.features_due), *_next_work(source))


TABLE = Table(
    initial=Phase.IDLE,
    rows=(
        Row(Phase.IDLE, Trigger.STEP, Phase.EXTEND, guards.chunk_due),
        Row(Phase.IDLE, Trigger.STEP, Phase.IDLE, guards.no_work),
        *_after_target(Phase.EXTEND),
        *_after_target(Phase.DECODE),
        Row(Phase.DRAFT, Trigger.STEP, Phase.VERIFY, guards.proposed & ~guards.chunk_rides),
        Row(Phase.DRAFT, Trigger.STEP, Phase.DECODE, ~guards.proposed & ~guards.chunk_rides),
        *_after_target(Phase.VERIFY),
        *_next_work(Phase.DRAFT_EXTEND),
        # A round can take a chunk along in its forward, unless a chunk has just run alone.
        Row(Phase.DRAFT, Trigger.STEP, Phase.MIXED, guards.chunk_rides),
        *(
            Row(source, Trigger.STEP, Phase.MIXED, guards.mixed_due)
            for source in (Phase.DECODE, Phase.VERIFY, Phase.DRAFT_EXTEND, Phase.MIXED)
        ),
        *_after_target(Phase.MIXED),
        # With overlap, a step stays in flight, and the next is launched before the host reads its picks.
        Row(Phase.DECODE, Trigger.OVERLAP, Phase.DECODE, guards.decode_overlaps),
        Row(Phase.DECODE, Trigger.STEP, Phase.DECODE, guards.decode_ahead),
        Row(Phase.VERIFY, Trigger.OVERLAP, Phase.VERIFY, guards.verify_overlaps),
        Row(Phase.VERIFY, Trigger.STEP, Phase.DRAFT_EXTEND, guards.verify_in_flight),
        # One rank alone sees an abort or a failure, so neither may move the phase that all ranks share.
        *(Row(phase, Trigger.ABORT, phase) for phase in Phase),
        *(Row(phase, Trigger.FAIL, phase) for phase in Phase if phase is not Phase.IDLE),
    ),
)
