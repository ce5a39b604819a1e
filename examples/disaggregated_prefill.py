"""A table of your own: prompts are prefilled on another worker, and a new phase receives their KV.

    specphase check --table examples.disaggregated_prefill:DISAGGREGATED
    specphase diagram --table examples.disaggregated_prefill:DISAGGREGATED
    specphase fuzz --table examples.disaggregated_prefill:DISAGGREGATED --seconds 10

`RECEIVE` brings the KV of all of a prompt but its last token. `EXTEND` then runs that token here, which
picks the first output token.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar

import attrs

from phases import TABLE, Executor, ExtendPlan, Facts, Phase, Pick, Report, Row, Table, Trigger, guards
from phases.outcomes import Outcome
from phases.plans import Handle, Plan
from phases.requests import Request
from phases.scheduler import Scheduler
from phases.stages import Stage

RECEIVE = "RECEIVE"


def _awaiting_kv(scheduler: Scheduler) -> list[Request]:
    return [request for request in scheduler.prefilling if request.prefilled < len(request.tokens) - 1]


def kv_is_remote(scheduler: Scheduler) -> bool:
    """The new fact. Like all facts it is derived, so preemption and abort need no code here."""
    return bool(_awaiting_kv(scheduler))


def transfer_due(facts: Facts) -> bool:
    return guards.chunk_due(facts) and "kv_is_remote" in facts.extra


def last_token_due(facts: Facts) -> bool:
    return guards.chunk_due(facts) and "kv_is_remote" not in facts.extra


@attrs.frozen(kw_only=True)
class ReceivePlan(Plan):
    phase = RECEIVE
    buffers: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "tokens": ("rows",),
        "features": ("rows", "feature_size"),
    }


@attrs.frozen(kw_only=True)
class ReceiveOutcome(Outcome):
    carry: Handle  # The target's features come with the KV, for a drafter that needs them.


class Receive(Stage[ReceivePlan, ReceiveOutcome]):
    plan_type, outcome_type = ReceivePlan, ReceiveOutcome

    def plan(self, scheduler: Scheduler) -> ReceivePlan:
        entries = (
            scheduler.entry(request, request.prefilled, len(request.tokens) - 1 - request.prefilled)
            for request in _awaiting_kv(scheduler)
        )
        return ReceivePlan(entries=tuple(entries), **scheduler.sizes)

    def run(self, executor: Executor, plan: ReceivePlan) -> ReceiveOutcome:
        """The same executor plays the prefill worker. A deployment would copy pages from the network."""
        prefill = ExtendPlan(entries=plan.entries, vocab_size=plan.vocab_size, feature_size=plan.feature_size)
        sent = executor.extend(prefill)
        sent.wait()
        buffers = {name: shape for name, shape in sent.report.buffers.items() if name != "logits"}
        return ReceiveOutcome(report=Report(buffers), carry=sent.carry)

    def commit(
        self, scheduler: Scheduler, plan: ReceivePlan, outcome: ReceiveOutcome, picks: Sequence[Pick]
    ) -> None:
        scheduler.carry = outcome.carry
        for request, entry in scheduler.live(plan):
            request.prefilled = entry.end


def _split(row: Row) -> tuple[Row, ...]:
    """Wherever a chunk was due, the KV has either arrived or not."""
    if row.guard is not guards.chunk_due:
        return (row,)
    return attrs.evolve(row, target=RECEIVE, guard=transfer_due), attrs.evolve(row, guard=last_token_due)


_ROWS = [new for row in TABLE.rows for new in _split(row)]

DISAGGREGATED = Table(
    initial=Phase.IDLE,
    rows=(
        *_ROWS,
        # What may follow a chunk may follow a transfer.
        *(
            attrs.evolve(r, source=RECEIVE)
            for r in _ROWS
            if (r.source, r.trigger) == (Phase.EXTEND, Trigger.STEP)
        ),
        Row(RECEIVE, Trigger.ABORT, RECEIVE),
        Row(RECEIVE, Trigger.FAIL, RECEIVE),
    ),
    stages={RECEIVE: Receive()},
    extra_facts={"kv_is_remote": kv_is_remote},
)
