"""The production loop's steps are written as a trace."""

import json
from typing import TextIO

import attrs

from phases.check.trace.dialect import buffers_of, guards_of, transitions_of
from phases.check.trace.drafts import drafted, token_text
from phases.check.trace.rules import derived_sizes
from phases.check.trace.schema import VERSION, VERSION_FIELD, Record
from phases.contract.kernels import Kernel
from phases.contract.reports import Report
from phases.host.shapes import DynamicTree
from phases.host.text import Decode
from phases.kv.pool import RESERVED_PAGE
from phases.loop import Loop, Step
from phases.machine.expressions import label
from phases.machine.rows import Table
from phases.outcomes import DraftOutcome
from phases.plans import DraftPlan, ExtendPlan, VerifyPlan
from phases.requests import Request
from phases.scheduler import Scheduler
from phases.stages import STAGES, plan_types


class TraceWriter:
    """A writer observes one loop, or one for each rank. Token ids stay out unless `include_tokens` is set.

    With the ids goes their text, if there is a `decode`.
    `attach` adds the loop's settings, table and pages to the trace. A plain observer writes the steps alone.
    With a file for each rank, give the number of `ranks`, so that a missing file is noticed.
    """

    def __init__(
        self, file: TextIO, *, include_tokens: bool = False, decode: Decode | None = None, ranks: int = 1
    ) -> None:
        self._file, self._ranks = file, ranks
        self._include_tokens, self._decode = include_tokens, decode
        self._header: Record | None = None
        self._schedulers: dict[int, Scheduler] = {}
        # Each rank's unfinished prompts are here, with their preemptions as of their last chunks.
        self._prompts: dict[int, dict[int, tuple[Request, int]]] = {}

    def attach(self, loop: Loop) -> None:
        self._begin(_settings(loop))
        self._schedulers[loop.rank] = loop.scheduler
        loop.observers.append(self)

    def __call__(self, step: Step) -> None:
        header = self._begin({})
        record = _planned(step)
        known = header.get("sizes", {}) | derived_sizes(record)
        dimensions = (name for names in step.plan.buffers.values() for name in names)
        if sizes := {n: getattr(step.plan, n) for n in dimensions if known.get(n) != getattr(step.plan, n)}:
            record["sizes"] = sizes
        if step.outcome is not None:
            if not _borrows_its_outcome_type(step):
                record["outcome_type"] = type(step.outcome).__name__
            record |= _reported(step.outcome.report, with_seeds=self._include_tokens)
        if isinstance(step.outcome, DraftOutcome):
            record["draft_lens"] = [step.outcome.proposal.counts.get(r, 0) for r in record["requests"]]
        if scheduler := self._schedulers.get(step.rank):
            record |= _scheduled(step, scheduler) | self._restarts(step, scheduler)
        record |= drafted(step.plan, with_tokens=self._include_tokens) | self._picks(step)
        if self._include_tokens and isinstance(step.plan.parts[-1], ExtendPlan):
            record["inputs"] = [list(entry.tokens[entry.start : entry.end]) for entry in step.plan.entries]
        if self._decode and (text := token_text(record, self._decode)):
            record["token_text"] = text
        if step.error is not None:
            # After the exception's type comes a message, which may quote a prompt.
            record["error"] = step.error if self._include_tokens else step.error.partition(":")[0]
        if step.violation is not None:
            record["violation"] = {"rule": step.violation.rule, "detail": step.violation.detail}
        self._write(record)

    def _restarts(self, step: Step, scheduler: Scheduler) -> Record:
        """A prompt that was preempted halfway may find more of itself in the prefix cache than it had."""
        if not isinstance(chunk := step.plan.parts[-1], ExtendPlan):
            return {}
        prompts, restarted = self._prompts.get(step.rank, {}), []
        for entry in chunk.entries:
            request, preemptions = prompts.pop(entry.request, (None, 0))
            if request and request.preemptions != preemptions:
                restarted.append(entry.request)
        prompts |= {r.id: (r, r.preemptions) for r, _ in scheduler.live(chunk) if not r.running}
        self._prompts[step.rank] = {
            key: own for key, own in prompts.items() if key in scheduler.active or key in scheduler.waiting
        }
        return {"restarted": restarted} if restarted else {}

    def _picks(self, step: Step) -> Record:
        if not step.picks:
            return {}
        by_request = {e.request: pick for e, pick in zip(step.plan.picking, step.picks, strict=True)}
        picks = [by_request.get(entry.request) for entry in step.plan.entries]
        record: Record = {"picked": [len(pick.tokens) if pick else 0 for pick in picks]}
        if isinstance(step.plan.parts[0], VerifyPlan):
            record["accepted"] = [pick.path if pick else () for pick in picks]
        if self._include_tokens:
            record["tokens"] = [pick.tokens if pick else () for pick in picks]
        return record

    def _begin(self, settings: Record) -> Record:
        if self._header is None:
            self._header = {VERSION_FIELD: VERSION, "engine": "specphase", **settings}
            self._header |= {"ranks": self._ranks} if self._ranks > 1 else {}
            self._write(self._header)
        return self._header

    def _write(self, record: Record) -> None:
        self._file.write(json.dumps(record, separators=(",", ":"), default=sorted) + "\n")
        self._file.flush()  # The last steps before a crash or a hang matter most.


def _settings(loop: Loop) -> Record:
    scheduler, table = loop.scheduler, loop.machine.table
    config, capabilities = scheduler.config, scheduler.capabilities
    settings: Record = {
        "overlap": config.overlap,
        "transitions": transitions_of(table),
        "guards": guards_of(table),
        "buffers": buffers_of(table),
        "sizes": {"vocab_size": capabilities.vocab_size, "feature_size": scheduler.feature_size},
        "max_context": config.max_context,
        "pages": config.pages,
        "reserved_page": RESERVED_PAGE,
        "kernels": {k.name: {"phases": _served(k, table), "layout": k.layout} for k in capabilities.kernels},
        "weight_layout": capabilities.weight_layout,
    }
    if capabilities.drafter:
        settings |= {
            "max_draft_len": config.shape.max_draft_len,
            "max_total_draft_tokens": config.shape.max_total_draft_tokens,
            "supports_trees": capabilities.drafter.supports_trees,
        }
        if not isinstance(scheduler.shape, DynamicTree):
            settings["parents"] = scheduler.shape.parents
    return settings


def _served(kernel: Kernel, table: Table) -> list[str]:
    return [phase for phase, kind in plan_types(table).items() if kind.is_served_by(kernel, kernel.layout)]


def _planned(step: Step) -> Record:
    plan = step.plan
    record: Record = {
        "rank": step.rank,
        "phase": step.row.target,
        "guard": label(step.row.guard),
        "time": round(step.started, 6),
        "seconds": round(step.seconds, 6),
        "requests": [entry.request for entry in plan.entries],
        "starts": [entry.start for entry in plan.entries],
        "rows": [entry.rows for entry in plan.entries],
        "runtime_draft_len": plan.runtime_draft_len,
        "plan_type": type(plan).__name__,
    }
    if uses := [entry.state for entry in plan.entries if entry.state]:
        record["state_slots"] = [attrs.asdict(use, filter=lambda _, slot: slot is not None) for use in uses]
    if plan.padding:
        record["padding"] = attrs.asdict(plan.padding)
    if isinstance(verify := plan.parts[0], VerifyPlan):
        record["draft_lens"] = verify.draft_lens + (0,) * (plan.batch - verify.batch)
    if isinstance(plan, DraftPlan):
        record["tree"] = not plan.shape.is_chain
    return record


def _borrows_its_outcome_type(step: Step) -> bool:
    """A table's own phase may return what its forward mode does, which a trace would take for a mix-up."""
    mode = step.plan.mode
    return mode != step.plan.phase and mode in STAGES and type(step.outcome) is STAGES[mode].outcome_type


def _is_unusual(field: "attrs.Attribute[object]", value: object) -> bool:
    """Few models need these fields of a forward, so their defaults are left out."""
    return field.name not in ("state_lens", "causal") or value != field.default


def _reported(report: Report, *, with_seeds: bool) -> Record:
    """A request's seed is a hash of its prompt, so it would confirm a guess at that."""
    hidden = attrs.filters.exclude(*[] if with_seeds else ["seed"])
    fields = {
        "buffers": dict(report.buffers),
        "forwards": [attrs.asdict(forward, filter=_is_unusual) for forward in report.forwards],
        "seed_keys": [attrs.asdict(key, filter=hidden) for key in report.seed_keys],
    }
    return {name: value for name, value in fields.items() if value}


def _scheduled(step: Step, scheduler: Scheduler) -> Record:
    ledger, drafter = scheduler.ledger, scheduler.capabilities.drafter
    record: Record = {"pages": attrs.asdict(ledger.use)}
    if (
        isinstance(step.plan, DraftPlan)
        and drafter
        and (drafter.keeps_state or drafter.needs_target_features)
    ):
        drafter_lens = [request.drafter_len for request, _ in scheduler.live(step.plan)]
        if len(drafter_lens) == step.plan.batch:
            record["drafter_lens"] = drafter_lens
    return record
