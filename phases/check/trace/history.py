"""These rules span lines. What they remember does not grow with the length of the trace."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import attrs

from phases.check.trace.dialect import Dialect
from phases.check.trace.rules import Check, per_request
from phases.check.trace.schema import Record
from phases.check.trace.states import STATE_SLOTS, Slots
from phases.errors import Rule
from phases.machine.rows import Phase

LOCKSTEP_WINDOW = 4096  # One rank's lines may run this many steps ahead of another's.
OPEN_PROMPTS = 4096  # A trace does not tell of an abort, so only this many unfinished prompts are remembered.

TYPES = Check(Rule.PHASE_TYPE, "", "plan_type or outcome_type")
LOCKSTEP = Check(Rule.LOCKSTEP, "", "two ranks")
SEEDS = Check(Rule.SEED_STREAM, "seeds", "seed in the seed_keys of two rounds")
GROWTH = Check(
    Rule.ONE_COMMIT, "growth", "requests and starts, with picked in two rounds or rows in two chunks"
)
HISTORY_CHECKS = (TYPES, LOCKSTEP, SEEDS, GROWTH, STATE_SLOTS)

_DRAFTING = (Phase.DRAFT, Phase.DRAFT_EXTEND)

Verdicts = Iterator[tuple[Check, str | None]]


@attrs.define
class _Rank:
    steps: int = 0
    phase: str | None = None
    line: int = 0
    in_step: bool = True  # Once a rank is out of step, every later line would say so again.
    # These are keyed by request, and date from the last round.
    lengths: dict[Any, int] = attrs.field(factory=dict)
    seeds: dict[Any, int] = attrs.field(factory=dict)
    # This says where the last chunk of each unfinished prompt ended.
    prompts: OrderedDict[Any, int] = attrs.field(factory=OrderedDict)
    slots: Slots = attrs.field(factory=Slots)


@attrs.frozen
class _Lead:
    """A lead is the first line that reached a step number."""

    work: str
    rank: int
    line: int
    padding: Record | None


class History:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self.ranks = {rank: _Rank() for rank in range(dialect.header.get("ranks", 0))}
        self.too_far_apart = 0
        self._leads: dict[int, _Lead] = {}
        self._longest = 0
        self._types: dict[str, dict[str, tuple[str, int]]] = {"plan_type": {}, "outcome_type": {}}

    def last_phase(self, number: int) -> str | None:
        return self.ranks[number].phase if number in self.ranks else None

    def add(self, line: int, step: Record) -> Verdicts:
        number = step.get("rank", 0)
        rank = self.ranks.get(number) or self.ranks.setdefault(number, _Rank())
        yield from self._phase_types(line, step)
        yield from self._lockstep(line, step, rank)
        yield from self._chunks(step, rank)
        yield from self._rounds(step, rank)
        yield from ((STATE_SLOTS, problem) for problem in rank.slots.add(step, self._dialect))
        rank.steps, rank.phase, rank.line = rank.steps + 1, step["phase"], line

    def stragglers(self, *, killed: bool) -> Iterator[tuple[int, str]]:
        """Yield each rank that stopped before the others, and what to say of it, once the trace has ended."""
        # A step in flight is not written yet, and a kill can fall between two ranks' lines for one step.
        unwritten = self._dialect.header.get("overlap", False) + killed
        for number, rank in sorted(self.ranks.items()):
            if rank.in_step and rank.steps + (unwritten if rank.steps else 0) < self._longest:
                yield number, f"rank {number} stopped after {rank.steps} of {self._longest} steps"

    def _phase_types(self, line: int, step: Record) -> Verdicts:
        phase = step["phase"]
        if phase not in self._dialect.transitions or (self._dialect.sglang and phase == Phase.IDLE):
            return
        for field, types in self._types.items():
            if (name := step.get(field)) is None:
                continue
            problem = None
            for other, (known, since) in types.items():
                if (other == phase) != (known == name):
                    problem = f"its {field} is {name!r}, but that of {other} is {known!r} (line {since})"
            if problem is None:
                types.setdefault(phase, (name, line))
            yield TYPES, problem

    def _lockstep(self, line: int, step: Record, rank: _Rank) -> Verdicts:
        work = step["phase"]
        if self._dialect.sglang:
            # Its ranks may be in different modes, IDLE included, so long as they run the same model.
            model = step.get("model", "draft" if self._dialect.role(step) in _DRAFTING else "target")
            work = f"the {model} model"
        if rank.steps == self._longest:
            self._leads[rank.steps] = _Lead(work, step.get("rank", 0), line, step.get("padding"))
            self._leads.pop(rank.steps - LOCKSTEP_WINDOW, None)
            self._longest += 1
        elif (lead := self._leads.get(rank.steps)) is None:
            self.too_far_apart += 1
        elif rank.in_step:
            rank.in_step = lead.work == work
            detail = (
                f"ran {work} as step {rank.steps}, but rank {lead.rank} ran {lead.work} (line {lead.line})"
            )
            yield LOCKSTEP, None if rank.in_step else detail
            if rank.in_step and lead.padding and step.get("padding", lead.padding) != lead.padding:
                theirs = f"rank {lead.rank} to {lead.padding} (line {lead.line})"
                yield LOCKSTEP, f"padded step {rank.steps} to {step['padding']}, but {theirs}"

    def _chunks(self, step: Record, rank: _Rank) -> Verdicts:
        """A chunk may go back, as after a preemption, but must not leave tokens without KV."""
        if (role := self._dialect.role(step)) in _DRAFTING:
            return
        if "requests" not in step:
            if role not in (Phase.DECODE, Phase.VERIFY):
                rank.prompts.clear()  # This step may have filled any prompt.
            return
        ends = {request: rank.prompts.pop(request) for request in step["requests"] if request in rank.prompts}
        if role not in (Phase.EXTEND, Phase.MIXED):
            return
        restarted, picked = set(step.get("restarted", ())), dict(per_request(step, "picked"))
        for request, start in per_request(step, "starts"):
            if request in ends and request not in restarted:
                hole = (
                    f"request {request} has a chunk at {start}, but its last chunk ended at {ends[request]}"
                )
                yield GROWTH, None if start <= ends[request] else hole
        for request, start, rows in per_request(step, "starts", "rows"):
            if not picked.get(request) and "error" not in step:
                rank.prompts[request] = start + rows
        while len(rank.prompts) > OPEN_PROMPTS:
            rank.prompts.popitem(last=False)

    def _rounds(self, step: Record, rank: _Rank) -> Verdicts:
        if (role := self._dialect.role(step)) in _DRAFTING:
            return
        if role not in (Phase.DECODE, Phase.VERIFY):
            # A preempted request starts again here, and so does a new one with an old id.
            for request in step.get("requests", [*rank.lengths, *rank.seeds]):
                rank.lengths.pop(request, None)
                rank.seeds.pop(request, None)
            return
        seeds = {key["request"]: key["seed"] for key in step.get("seed_keys", ()) if "seed" in key}
        for request, seed in seeds.items():
            if (before := rank.seeds.get(request)) is not None:
                yield SEEDS, None if seed == before else f"request {request} had seed {before}, now {seed}"
        rank.seeds = seeds
        if "requests" in step:
            for request, start in per_request(step, "starts"):
                if (due := rank.lengths.get(request)) is not None:
                    detail = f"request {request} starts at {start}, but its last round ended at {due}"
                    yield GROWTH, None if start == due else detail
        rank.lengths = {request: at + picked for request, at, picked in per_request(step, "starts", "picked")}
