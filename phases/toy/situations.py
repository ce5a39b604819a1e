"""A rule is proved only where it is tested, so the checker and the fuzzer count what states have met."""

import itertools
from collections.abc import Iterator, Mapping
from enum import StrEnum

from phases.kv.pool import RESERVED_PAGE
from phases.loop import Step
from phases.plans import DraftExtendPlan, DraftPlan, Entry, ExtendPlan, VerifyPlan
from phases.requests import Request
from phases.scheduler import Scheduler


class Situation(StrEnum):
    REJECTION = "rejection"
    PLAIN_ROUND = "plain round after an accepted draft"
    ABORT = "abort"
    FAILURE = "failure"
    PREEMPTION = "preemption"
    DECODE_OVERLAP = "overlapped decode"
    VERIFY_OVERLAP = "overlapped verify"
    MIXED = "mixed step"
    SAVE = "save"
    CACHE_HIT = "cache hit"
    DRAFT = "draft from a state"
    DRAFTER_HIT = "drafter's cache hit"
    FREED_WINDOW = "row past a freed page"


def in_abort(scheduler: Scheduler, request: int) -> Iterator[Situation]:
    if scheduler.capabilities.recurrent and request in scheduler.active:
        yield Situation.ABORT


def in_step(step: Step, requests: Mapping[int, Request], scheduler: Scheduler) -> Iterator[Situation]:
    """Yield what each request met in a settled step. `requests` are those that were active before it."""
    plan, recurrent = step.plan, scheduler.capabilities.recurrent
    if recurrent and step.exception is not None:
        yield from (Situation.FAILURE for _ in plan.entries)
    if not step.went_well:
        return
    if recurrent and len(plan.parts) > 1 and all(part.entries for part in plan.parts):
        yield Situation.MIXED
    for part, picks in plan.split(step.picks):
        drafts = isinstance(part, DraftPlan | DraftExtendPlan)
        for index, entry in enumerate(part.entries):
            if any(RESERVED_PAGE in table[:1] for table in entry.window_pages.values()):
                yield Situation.FREED_WINDOW
            if recurrent and entry.tokens_in_flight and not isinstance(part, DraftPlan):
                yield Situation.VERIFY_OVERLAP if drafts else Situation.DECODE_OVERLAP
            if entry.state is None or (request := requests.get(entry.request)) is None:
                continue
            if entry.state.save is not None:
                yield Situation.SAVE
            if entry.state.load is not None:
                yield Situation.DRAFTER_HIT if drafts else Situation.CACHE_HIT
            if isinstance(part, DraftPlan):
                yield Situation.DRAFT
            elif isinstance(part, ExtendPlan):
                if request.preemptions and entry.end == len(entry.tokens):
                    yield Situation.PREEMPTION
            elif isinstance(part, VerifyPlan) and len(picks[index].path) < entry.rows - 1:
                yield Situation.REJECTION
            elif not drafts and entry.rows == 1 and _follows_accepted_draft(request, entry):
                yield Situation.PLAIN_ROUND


def _follows_accepted_draft(request: Request, entry: Entry) -> bool:
    ends = itertools.accumulate(1 + accepted for accepted in request.runs)
    output = entry.start + 1 - request.prompt_len
    return any(accepted and end == output for accepted, end in zip(request.runs, ends, strict=True))


def describe(met: Mapping[Situation, int]) -> str:
    counts = (f"  {situation:<42}{met.get(situation, 0):>9,}" for situation in Situation)
    return "\n".join(("States and windows met:", *counts))
