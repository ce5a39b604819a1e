"""A counterexample tells the moves that lead to a failure, by making them again on fresh loops."""

import itertools
from collections.abc import Callable, Sequence
from typing import TextIO

import attrs

from phases.check.properties import BrokenError
from phases.check.rank import Rank, Setup
from phases.check.space import HostMove, Move, StepMove
from phases.contract.lockstep import agree
from phases.loop import Loop, Step
from phases.machine.rows import Trigger
from phases.outcomes import DraftOutcome
from phases.toy.faults import hushed_failures


@attrs.frozen
class Counterexample:
    _setup: Setup
    broken: BrokenError
    moves: tuple[Move, ...]

    def __str__(self) -> str:
        heading = f"Shortest counterexample ({self._setup.scenario}):"
        return "\n".join((heading, *self._replay(lambda loop: None), str(self.broken)))

    def write_trace(self, file: TextIO) -> None:
        from phases.check.trace import TraceWriter

        self._replay(TraceWriter(file, include_tokens=True).attach)

    def _replay(self, attach: Callable[[Loop], None]) -> list[str]:
        ranks = [Rank.start(self._setup, place) for place in range(self._setup.scenario.bounds.ranks)]
        for rank in ranks:
            attach(rank.loop)
        lines: list[str] = []
        for count, move in enumerate(self.moves, 1):
            told: list[str] = []
            try:
                with hushed_failures():
                    _make(move, ranks, told)
            except Exception:
                if count < len(self.moves):
                    raise
            labels = itertools.chain([f"{count:>3}."], itertools.repeat(" " * 4))
            lines += (f"{label} {line}" for label, line in zip(labels, told or ["step"], strict=False))
        return lines


def _make(move: Move, ranks: Sequence[Rank], told: list[str]) -> None:
    if isinstance(move, HostMove):
        told.append(str(move))
        move.make(ranks[move.rank])
    else:
        _step(move, ranks, told)


def _step(move: StepMove, ranks: Sequence[Rank], told: list[str]) -> None:
    were_active = [set(rank.loop.scheduler.active) for rank in ranks]
    votes = [rank.vote() for rank in ranks]
    rows = ranks[0].loop.machine.enabled(votes[0].phase, Trigger.STEP, agree(votes).facts)
    told.append(str(rows[0]) if len(rows) == 1 else f"{votes[0].phase} --step--> ?")
    for rank, active, choices in zip(ranks, were_active, move.choices, strict=False):
        names = {request: f"request {client.number}" for request, client in rank.clients.items()}
        notes = [f"{names[request]} is preempted" for request in active - rank.loop.scheduler.active.keys()]
        settled: list[Step] = []
        closing: list[str] = []
        rank.loop.observers.append(settled.append)
        rank.setup.chooser.begin(choices)
        try:
            events = rank.advance(votes)
            closing += (f"{job.plan.phase} stays in flight" for job in rank.executor.in_flight)
            closing += (f"{names[e.request_id]} ends: {e.result.finish_reason}" for e in events if e.result)
        finally:
            notes += (note for step in settled for note in _notes(step, names))
            told += (f"  rank {rank.loop.rank}: {note}" for note in (*notes, *closing))
        rank.loop.observers.pop()


def _notes(step: Step, names: dict[int, str]) -> list[str]:
    picks = dict(zip((entry.request for entry in step.plan.picking), step.picks, strict=False))
    notes = []
    for entry in step.plan.entries:
        name = names.get(entry.request, "an ended request")
        note = f"{step.row.target} {name}, {entry.rows} row(s) from position {entry.start}"
        if isinstance(step.outcome, DraftOutcome):
            note += f", proposes {step.outcome.proposal.counts.get(entry.request, 0)} node(s)"
        if pick := picks.get(entry.request):
            note += f", accepts nodes {list(pick.path)}" if pick.path else ""
            note += f", picks {list(pick.tokens)}"
        notes.append(note + (f", fails ({step.error})" if step.error else ""))
    return notes
