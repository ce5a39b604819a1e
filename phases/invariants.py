"""These rules are checked on every step, each at a cost linear in the batch.

`machine/runtime.py` checks `legal-transition`, and `contract/lockstep.py` the first half of `lockstep`.
"""

from collections.abc import Mapping, Sequence

from phases.contract.kernels import unserved
from phases.contract.lockstep import Load
from phases.contract.noise import noise_key
from phases.contract.reports import Forward, SeedKey, Shape
from phases.errors import Rule, RuleViolationError
from phases.kv.pool import RESERVED_PAGE
from phases.machine.rows import Phase, Table
from phases.outcomes import DraftOutcome, Outcome, Pick, TargetOutcome
from phases.plans import DraftExtendPlan, DraftPlan, Entry, Plan, Proposal, VerifyPlan
from phases.protocol import Capabilities
from phases.scheduler import Scheduler
from phases.stages import plan_types, stage_of


def check_start_up(capabilities: Capabilities, table: Table) -> None:
    """Each target phase that this executor can be led to needs a kernel."""
    if not capabilities.kernels:
        return
    unused: dict[str, bool] = {
        Phase.VERIFY: not capabilities.drafter,
        Phase.MIXED: not capabilities.supports_mixed,
    }
    for phase, plan_type in plan_types(table).items():
        if unused.get(phase) or not issubclass(stage_of(table, phase).outcome_type, TargetOutcome):
            continue
        if not any(
            plan_type.is_served_by(kernel, capabilities.weight_layout) for kernel in capabilities.kernels
        ):
            raise unserved(capabilities.kernels, phase, capabilities.weight_layout)


def check_type(phase: str, value: object, expected: type) -> None:
    if type(value) is not expected:
        detail = f"expected {expected.__name__}, got {type(value).__name__}"
        raise RuleViolationError(Rule.PHASE_TYPE, phase, detail)


def check_plan(plan: Plan, scheduler: Scheduler) -> None:
    _check_pages(plan, scheduler)
    _check_windows_and_slots(plan, scheduler)
    if agreed := plan.padding:
        own = Load.of([entry.rows for entry in plan.entries])
        if (own | agreed) != agreed:
            raise RuleViolationError(Rule.LOCKSTEP, plan.phase, f"the ranks agreed on {agreed}, not {own}")
    if isinstance(plan, DraftPlan):
        _check_draft_lens(plan, [entry.rows for entry in plan.entries], scheduler)
        for request, _ in scheduler.live(plan):
            if scheduler.is_behind(request):
                detail = f"the drafter has seen {request.drafter_len} of {len(request.tokens)} tokens"
                raise RuleViolationError(Rule.CAUGHT_UP, plan.phase, f"request {request.id}: {detail}")
    for verify in (part for part in plan.parts if isinstance(part, VerifyPlan)):
        _check_draft_lens(verify, verify.draft_lens, scheduler)
        for entry, nodes in zip(verify.entries, verify.draft_lens, strict=True):
            if entry.rows != 1 + nodes:
                detail = f"request {entry.request} has {entry.rows} rows for {nodes} draft nodes"
                raise RuleViolationError(Rule.DRAFT_LEN, plan.phase, detail)


def check_outcome(plan: Plan, outcome: Outcome, capabilities: Capabilities) -> None:
    report = outcome.report
    check_buffers(plan.phase, plan.buffer_shapes, report.buffers)
    for forward in report.forwards:
        check_planned(plan.phase, forward)
        check_filler_pages(plan.phase, forward)
        if capabilities.kernels:
            layout = forward.layout or capabilities.weight_layout
            used = [kernel for kernel in capabilities.kernels if kernel.name == forward.kernel]
            if not any(plan.is_served_by(kernel, layout) for kernel in used):
                raise RuleViolationError(Rule.KERNEL_PHASE, plan.phase, f"{forward.kernel} does not serve it")
        # A draft's forwards cover its frontiers, which are the drafter's own business.
        if not isinstance(plan, DraftPlan):
            _check_covers(plan, forward)
        _check_states(plan, forward)
    if isinstance(outcome, TargetOutcome) and plan.entries and len(report.forwards) != 1:
        detail = f"{len(report.forwards)} forwards were reported for one batch"
        raise RuleViolationError(Rule.PLAN_BEFORE_RUN, plan.phase, detail)
    if isinstance(outcome, DraftOutcome):
        _check_proposal(plan, outcome.proposal)
    _check_seed_keys(plan, report.seed_keys)


def check_scores(plan: Plan, outcome: TargetOutcome) -> None:
    for entry in (entry for entry in plan.entries if entry.scored_rows):
        scored = [record.token_id for record in outcome.prompt_logprobs.get(entry.request, ())]
        if scored != list(entry.tokens[entry.start + 1 : entry.start + 1 + entry.scored_rows]):
            detail = f"request {entry.request} scored other tokens than the {entry.scored_rows} of its chunk"
            raise RuleViolationError(Rule.ONE_COMMIT, plan.phase, detail)


def check_picks(plan: Plan, picks: Sequence[Pick]) -> None:
    entries = plan.picking
    if len(picks) != len(entries):
        raise RuleViolationError(Rule.PADDING, plan.phase, f"{len(picks)} picks for {len(entries)} requests")
    depths = [p.max_draft_len if isinstance(p, VerifyPlan) else 0 for p in plan.parts for _ in p.picking]
    for entry, pick, depth in zip(entries, picks, depths, strict=True):
        nodes = entry.rows - 1 if depth else 0
        logprobs = None if pick.logprobs is None else len(pick.logprobs)
        if len(pick.path) > min(depth, nodes):
            rule, detail = Rule.DRAFT_LEN, f"accepted {len(pick.path)} of {nodes} nodes, at most {depth} deep"
        elif not all(0 <= node < nodes for node in pick.path):
            rule, detail = Rule.PADDING, f"accepted {list(pick.path)}, but has only {nodes} nodes"
        elif invalid := [token for token in pick.tokens if not 0 <= token < plan.vocab_size]:
            rule, detail = Rule.PADDING, f"picked {invalid}, outside the {plan.vocab_size} tokens"
        elif len(pick.tokens) != len(pick.path) + 1:
            rule, detail = Rule.ONE_COMMIT, f"has {len(pick.tokens)} tokens for {len(pick.path)} nodes"
        elif logprobs != (None if entry.params.logprobs is None else len(pick.tokens)):
            rule, detail = Rule.ONE_COMMIT, f"has {logprobs} logprobs for {len(pick.tokens)} tokens"
        elif pick.noise_keys and (position := _drawn_with_other_noise(plan, entry, pick.noise_keys)):
            rule, detail = Rule.SEED_STREAM, f"drew token {position} with noise that is not its own"
        else:
            continue
        raise RuleViolationError(rule, plan.phase, f"request {entry.request} {detail}")


def _drawn_with_other_noise(plan: Plan, entry: Entry, keys: Sequence[int]) -> int | None:
    drawn = enumerate(keys, plan.first_pick(entry))
    return next((position for position, key in drawn if key != noise_key(entry.seed, position)), None)


def check_buffers(phase: str, declared: Mapping[str, Shape], real: Mapping[str, Shape]) -> None:
    if declared != real:
        name = next(name for name in (*declared, *real) if declared.get(name) != real.get(name))
        detail = f"{name} is {real.get(name, 'missing')}, but the plan declares {declared.get(name, 'none')}"
        raise RuleViolationError(Rule.BUFFER_SHAPE, phase, detail)


def check_planned(phase: str, forward: Forward) -> None:
    if forward.planned != forward.ran:
        detail = f"planned {forward.planned or 'nothing'}, but ran {forward.ran}"
        raise RuleViolationError(Rule.PLAN_BEFORE_RUN, phase, detail)


def check_filler_pages(phase: str, forward: Forward) -> None:
    if stray := sorted(forward.filler_pages - {RESERVED_PAGE}):
        detail = f"filler rows wrote to pages {stray}, not only to page {RESERVED_PAGE}"
        raise RuleViolationError(Rule.PADDING, phase, detail)


def _check_covers(plan: Plan, forward: Forward) -> None:
    ran = forward.ran
    rows, kv_lens = tuple(entry.rows for entry in plan.entries), _slots(plan)
    if ran.kv_lens[: plan.batch] != kv_lens or any(map(int.__lt__, ran.rows, rows)):
        detail = f"ran rows {ran.rows} over {ran.kv_lens} slots, but the plan has {rows} over {kv_lens}"
        raise RuleViolationError(Rule.PLAN_BEFORE_RUN, plan.phase, detail)
    if sum(ran.rows) != plan.rows + forward.filler_rows:
        detail = f"ran {sum(ran.rows)} rows for {plan.rows} real and {forward.filler_rows} filler rows"
        raise RuleViolationError(Rule.PADDING, plan.phase, detail)


def _check_states(plan: Plan, forward: Forward) -> None:
    """Each state must cover the tokens before its entry. A draft's deeper levels leave some entries out."""
    starts = [entry.start for entry in plan.entries if entry.state]
    lengths, remaining = list(forward.state_lens), iter(starts)
    is_a_level = isinstance(plan, DraftPlan) and len(lengths) > 0
    if starts and not (all(length in remaining for length in lengths) if is_a_level else lengths == starts):
        detail = f"the states cover {lengths} tokens, but the rows start at {starts}"
        raise RuleViolationError(Rule.STATE_COMMIT, plan.phase, detail)


def _slots(plan: Plan) -> tuple[int, ...]:
    shift = plan.shift if isinstance(plan, DraftExtendPlan) else 0
    return tuple(entry.end - shift for entry in plan.entries)


def _check_pages(plan: Plan, scheduler: Scheduler) -> None:
    ledger = scheduler.ledger
    if (use := ledger.use).free + use.held + use.cached != ledger.total:
        raise RuleViolationError(Rule.PAGE_LEDGER, plan.phase, f"{use} is not a pool of {ledger.total}")
    for entry, slots in zip(plan.entries, _slots(plan), strict=True):
        pages = ledger.pages(entry.request)
        if (entry.pages is not pages and entry.pages != pages) or slots > len(pages) * ledger.page_size:
            detail = f"request {entry.request} needs {slots} slots in {entry.pages}, and holds {pages}"
            raise RuleViolationError(Rule.PAGE_LEDGER, plan.phase, detail)


def _check_windows_and_slots(plan: Plan, scheduler: Scheduler) -> None:
    ledger, drafts = scheduler.ledger, isinstance(plan, DraftPlan | DraftExtendPlan)
    memory, shift = (ledger.drafter, plan.shift) if drafts else (ledger.target, 0)
    # Such a draft sees what the target's newest KV saw, which lies two positions before the first node.
    borrows = isinstance(plan, DraftPlan) and scheduler.drafter_reads_target_kv
    groups, shift = (ledger.target.windows, 2) if borrows else (memory.windows, shift)
    for pool in memory.pools:
        if (use := pool.use).free + use.held + use.cached != pool.total:
            raise RuleViolationError(Rule.PAGE_LEDGER, plan.phase, f"{use} is not a pool of {pool.total}")
    for entry in plan.entries:
        for window, group in groups.items():
            table, held = entry.window_pages.get(window, ()), group.held.get(entry.request)
            start = entry.start - shift
            first, end = max(0, start - window + 1), start + (1 if borrows else entry.rows)
            if table != held or end > len(table) * ledger.page_size or not table[first // ledger.page_size]:
                detail = f"request {entry.request} needs slots {first} to {end} in {table}, and holds {held}"
                raise RuleViolationError(Rule.PAGE_LEDGER, plan.phase, f"window {window}: {detail}")
        own = memory.states and memory.states.held.get(entry.request)
        if (entry.state and entry.state.slot) != (own and own.slot):
            detail = f"request {entry.request} runs on {entry.state}, and owns {own}"
            raise RuleViolationError(Rule.STATE_COMMIT, plan.phase, detail)


def _check_draft_lens(plan: Plan, draft_lens: Sequence[int], scheduler: Scheduler) -> None:
    drafter = scheduler.capabilities.drafter
    for entry, nodes in zip(plan.entries, draft_lens, strict=True):
        used = len(entry.tokens) + 1
        limits = {
            "max_total_draft_tokens": scheduler.shape.max_total_draft_tokens,
            "the room in its token limit": scheduler.active[entry.request].limit - used,
            "the room in its pages": len(entry.pages) * scheduler.ledger.page_size - used,
        }
        if drafter and drafter.max_context:
            limits["the room in the drafter's context"] = drafter.max_context - used
        for name, limit in limits.items():
            if nodes > max(limit, 0):
                detail = f"request {entry.request} has {nodes} draft nodes, but {name} is {limit}"
                raise RuleViolationError(Rule.DRAFT_LEN, plan.phase, detail)


def _check_proposal(plan: Plan, proposal: Proposal) -> None:
    budgets = {entry.request: entry.rows for entry in plan.entries}
    for request, nodes in proposal.counts.items():
        if not 0 <= nodes <= budgets.get(request, 0):
            detail = f"request {request} has {nodes} draft nodes, for a budget of {budgets.get(request, 0)}"
            raise RuleViolationError(Rule.DRAFT_LEN, plan.phase, detail)


def _check_seed_keys(plan: Plan, keys: Sequence[SeedKey]) -> None:
    if not keys:
        return
    expected = {e.request: SeedKey(e.request, e.seed, plan.first_pick(e)) for e in plan.entries}
    for key in keys:
        if key != expected.get(key.request):
            detail = f"drew with {key}, not {expected.get(key.request)}"
            raise RuleViolationError(Rule.SEED_STREAM, plan.phase, detail)
