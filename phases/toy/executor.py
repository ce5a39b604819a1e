"""The toy's host side reports a step at launch, and runs it only when it or a later one is waited for."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal

import attrs

from phases.contract.buckets import Buckets
from phases.contract.kernels import GATE_UP, Kernel, choose_kernel
from phases.contract.lockstep import Load
from phases.contract.reports import Attention, Forward, Report, SeedKey, Shape
from phases.kv.pool import RESERVED_PAGE
from phases.machine.rows import Phase
from phases.outcomes import (
    DecodeOutcome,
    DraftExtendOutcome,
    DraftOutcome,
    ExtendOutcome,
    IdleOutcome,
    MixedOutcome,
    Pick,
    VerifyOutcome,
)
from phases.plans import (
    DecodePlan,
    DraftExtendPlan,
    DraftPlan,
    Entry,
    ExtendPlan,
    IdlePlan,
    MixedPlan,
    Plan,
    Proposal,
    VerifyPlan,
)
from phases.protocol import Capabilities
from phases.toy.device import Job, ToyDevice
from phases.toy.faults import InjectedFaultError
from phases.toy.model import VOCAB_SIZE

KERNELS = (
    Kernel("toy-prefill", frozenset({Phase.EXTEND, Phase.DRAFT_EXTEND})),
    Kernel("toy-decode", frozenset({Phase.DECODE})),
    Kernel("toy-tree", frozenset({Phase.DRAFT, Phase.VERIFY})),
    Kernel("toy-general"),
)


@attrs.frozen(kw_only=True)
class Script:
    """A script makes choices by request, for the next step alone. What does not fit its phase is ignored."""

    # In `DRAFT`, the accepted path will end at this node. With -1, every node is rejected.
    accept: Mapping[int, int] = attrs.field(factory=dict)
    silent: frozenset[int] = frozenset()  # In `DRAFT`, nothing is proposed for these.
    # EOS comes this many tokens after the step's first pick. Given to `DRAFT`, it can fall inside a run.
    end: Mapping[int, int] = attrs.field(factory=dict)
    fault: Literal["launch", "wait"] | None = None


@attrs.define
class ToyExecutor(ToyDevice):
    """Build it as `ToyExecutor(config, drafter, model, batch_sizes)`. All its state is plain data."""

    batch_sizes: tuple[int, ...] = ()  # Batches are padded to these sizes.
    script: Script = attrs.field(init=False, factory=Script)
    # Each request's scripted EOS comes at this position.
    endings: dict[int, int] = attrs.field(init=False, factory=dict)
    queue: list[Job | int] = attrs.field(init=False, factory=list)  # It holds steps, and requests to release.

    @property
    def capabilities(self) -> Capabilities:
        drafter = self.drafter.capabilities if self.drafter else None
        return Capabilities(
            vocab_size=VOCAB_SIZE,
            drafter=drafter,
            kernels=KERNELS,
            supports_overlap=True,
            supports_mixed=True,
            recurrent=self.model.recurrent,
            windows=self.model.windows,
            buckets=self.buckets(),
        )

    def idle(self, plan: IdlePlan) -> IdleOutcome:
        self.drain(self.launch(plan))
        return IdleOutcome()

    def extend(self, plan: ExtendPlan) -> ExtendOutcome:
        wait = self.launch_target(plan)
        return ExtendOutcome(report=wait.job.report, wait=wait, carry=wait.job.results)

    def decode(self, plan: DecodePlan) -> DecodeOutcome:
        wait = self.launch_target(plan)
        return DecodeOutcome(report=wait.job.report, wait=wait, carry=wait.job.results)

    def verify(self, plan: VerifyPlan) -> VerifyOutcome:
        wait = self.launch_target(plan)
        return VerifyOutcome(report=wait.job.report, wait=wait, carry=wait.job.results)

    def mixed(self, plan: MixedPlan) -> MixedOutcome:
        wait = self.launch_target(plan)
        return MixedOutcome(report=wait.job.report, wait=wait, carry=wait.job.results)

    def draft(self, plan: DraftPlan) -> DraftOutcome:
        job = self.launch(plan)
        assert self.drafter is not None or not plan.entries
        cached = {
            request: self.drafter.cached(plan.shape.first(nodes))
            for request, nodes in job.counts.items()
            if nodes and self.drafter
        }
        free = frozenset(e.request for e, o in zip(plan.entries, plan.orders, strict=True) if not o.nodes)
        return DraftOutcome(report=job.report, proposal=Proposal(job.counts, job.results, cached, free=free))

    def draft_extend(self, plan: DraftExtendPlan) -> DraftExtendOutcome:
        return DraftExtendOutcome(report=self.launch(plan).report)

    def release(self, request: int) -> None:
        if self.queue:
            self.queue.append(request)
        else:
            self.run_release(request)

    def fingerprint(self) -> Hashable:
        """Return the memory, scripted endings and queued work, for telling states apart."""
        queue = tuple(
            work if isinstance(work, int) else (work.plan.phase, _spans(work.plan), *_choices(work))
            for work in self.queue
        )
        tables: list[Mapping[Any, Hashable]] = [self.tables, self.endings]
        for memory in (self.kv, self.draft_kv):
            tables += memory.cells, memory.window_cells, memory.states
        return queue, tuple(frozenset(table.items()) for table in tables)

    def launch_target(self, plan: Plan) -> "Wait":
        fails = self.script.fault == "wait"
        return Wait(self, self.launch(plan), fails)

    def launch(self, plan: Plan) -> Job:
        script, self.script = self.script, Script()
        if script.fault == "launch":
            raise InjectedFaultError("at launch")
        self.check_drafter_context(plan)
        drafting = plan.entries if isinstance(plan, DraftPlan) else ()
        keys = tuple(self.seed_key(part, entry) for part in plan.parts for entry in drafting or part.picking)
        for key in keys:
            if key.request in script.end:
                self.endings.setdefault(key.request, key.position + script.end[key.request])
        counts = {e.request: 0 if e.request in script.silent else self.count(e) for e in drafting}
        report = Report(self.buffers(plan), self.forwards(plan, counts), keys) if plan.entries else Report()
        job = Job(plan, report, counts, script.accept if drafting else {}, dict(self.endings))
        self.queue.append(job)
        return job

    def drain(self, last: Job) -> None:
        """Run the queue through `last`, and the releases right behind it."""
        while any(work is last for work in self.queue) or (self.queue and isinstance(self.queue[0], int)):
            work = self.queue.pop(0)
            if isinstance(work, int):
                self.run_release(work)
            else:
                self.run(work)

    def open_states(self, plan: Plan) -> dict[int, int]:
        """Return the tokens that each request's slot covers, which is known once earlier work has run."""
        entries = [entry for entry in plan.entries if entry.state]
        if entries and (earlier := [work for work in self.queue if isinstance(work, Job)]):
            self.drain(earlier[-1])
        return {entry.request: self.memory(plan).open_state(self.model, entry) for entry in entries}

    def read(self, job: Job) -> Sequence[Pick]:
        self.drain(job)
        return list(job.results.picks.values())

    def count(self, entry: Entry) -> int:
        assert self.drafter is not None
        return self.drafter.count(entry)

    def check_drafter_context(self, plan: Plan) -> None:
        limit = self.drafter and self.drafter.max_context
        for entry in plan.entries if isinstance(plan, DraftPlan | DraftExtendPlan) else ():
            if limit and entry.end > limit:
                raise IndexError(f"position {entry.end - 1} is past the drafter's context of {limit}")

    def seed_key(self, plan: Plan, entry: Entry) -> SeedKey:
        if isinstance(plan, DraftPlan):
            return SeedKey(entry.request, entry.seed, entry.start)
        return SeedKey(
            entry.request, entry.seed, entry.start + 1 if isinstance(plan, VerifyPlan) else entry.end
        )

    def buffers(self, plan: Plan) -> dict[str, Shape]:
        """Work the shapes out from the rows that will run, and not from the plan's declaration."""
        rows = [entry.rows for entry in plan.entries]
        batch, widest = len(rows), max(rows)
        if isinstance(plan, DraftPlan):
            return {"draft_tokens": (batch, widest), "parents": (batch, widest)}
        buffers: dict[str, Shape] = {"tokens": (sum(rows),)}
        if self.drafter and (feature_size := self.drafter.capabilities.feature_size):
            buffers["features"] = (sum(rows), feature_size)
        if isinstance(plan, VerifyPlan):
            buffers |= {"draft_tokens": (batch, widest - 1), "tree_mask": (batch, widest, widest)}
            buffers["logits"] = (sum(rows), VOCAB_SIZE)
        elif isinstance(plan, MixedPlan):
            counts = rows[: plan.round.batch] + [1 for e in plan.chunk.entries if e.end == len(e.tokens)]
            picks, width = len(counts), max(counts, default=1)
            buffers |= {"draft_tokens": (picks, width - 1), "tree_mask": (picks, width, width)}
            buffers["logits"] = (sum(counts), VOCAB_SIZE)
        elif not isinstance(plan, DraftExtendPlan):
            buffers["logits"] = (sum(entry.end >= len(entry.tokens) for entry in plan.entries), VOCAB_SIZE)
        return buffers

    def forwards(self, plan: Plan, counts: Mapping[int, int]) -> tuple[Forward, ...]:
        drafts = isinstance(plan, DraftPlan | DraftExtendPlan)
        if drafts and not (self.drafter and self.drafter.capabilities.keeps_state):
            return ()
        shift = 1 if drafts and plan.feature_size else 0
        lengths = self.open_states(plan)
        if not isinstance(plan, DraftPlan):
            return (self.forward(plan, {e.request: (e.rows, e.end - shift) for e in plan.entries}, lengths),)
        if self.drafter and self.drafter.capabilities.block_rows:
            orders = zip(plan.entries, plan.orders, strict=True)
            blocks = {e.request: (1 + o.scratch, e.start + o.scratch) for e, o in orders if o.nodes}
            return (self.forward(plan, blocks, lengths),) if blocks else ()
        levels: dict[int, dict[int, tuple[int, int]]] = {}
        for entry in plan.entries:
            nodes = counts[entry.request]
            for depth, frontier in enumerate(plan.shape.first(nodes).frontiers if nodes else ()):
                span = len(frontier), entry.start + frontier[-1] + 1 - shift
                levels.setdefault(depth, {})[entry.request] = span
        return tuple(self.forward(plan, spans, lengths) for spans in levels.values())

    def forward(
        self, plan: Plan, spans: Mapping[int, tuple[int, int]], lengths: Mapping[int, int]
    ) -> Forward:
        """Describe one pass over each request's (rows, KV length), padded to a bucket if one fits."""
        rows, kv_lens = zip(*spans.values(), strict=True)
        real = ran = Attention(rows, kv_lens, (self.model.attention,))
        if bucket := self.buckets().fit(plan.mode, plan.padding or Load.of(rows)):
            fillers = (bucket.width,) * (bucket.requests - len(rows))
            ran = attrs.evolve(real, rows=(bucket.width,) * bucket.requests, kv_lens=kv_lens + fillers)
        filler_rows = sum(ran.rows) - sum(rows)
        pages = frozenset({self.filler_page(plan)} if filler_rows else ())
        planned, state_lens = self.plan_attention(plan, real, ran), (lengths[r] for r in spans if lengths)
        return Forward(self.kernel(plan), planned, ran, filler_rows, pages, state_lens=tuple(state_lens))

    def buckets(self) -> Buckets:
        shape = self.drafter.capabilities.drafted_shape(self.config.shape) if self.drafter else None
        return Buckets.covering(self.batch_sizes, shape)

    def plan_attention(self, plan: Plan, unpadded: Attention, padded: Attention) -> Attention | None:
        return padded

    def filler_page(self, plan: Plan) -> int:
        return RESERVED_PAGE

    def kernel(self, plan: Plan) -> str:
        return choose_kernel(KERNELS, plan.mode, GATE_UP).name


@attrs.frozen
class Wait:
    executor: ToyExecutor = attrs.field(eq=False, repr=False)
    job: Job
    fails: bool

    def __call__(self) -> Sequence[Pick]:
        picks = self.executor.read(self.job)
        if self.fails:
            raise InjectedFaultError("at wait")
        return picks


def _spans(plan: Plan) -> Hashable:
    return tuple((entry.request, entry.start, entry.rows, entry.pages) for entry in plan.entries)


def _choices(job: Job) -> tuple[Hashable, ...]:
    return tuple(frozenset(choice.items()) for choice in (job.counts, job.accept, job.endings))
