"""Plans and the ledger are audited from the events observed, with no formula shared with the loop."""

from collections.abc import Mapping, Sequence

from phases.contract.reports import Shape
from phases.errors import Rule
from phases.fuzz.failures import BrokenError
from phases.fuzz.outputs import Expectation
from phases.fuzz.properties import Breaches, Property
from phases.host.config import Config
from phases.host.shapes import DynamicTree
from phases.kv.pool import RESERVED_PAGE
from phases.plans import DecodePlan, DraftExtendPlan, DraftPlan, ExtendPlan, MixedPlan, Plan, VerifyPlan
from phases.protocol import Capabilities, DrafterCapabilities
from phases.scheduler import Scheduler
from phases.toy.oracle import noise_seed

Requests = Mapping[int, Expectation]


def audit_entries(plan: Plan, requests: Requests) -> None:
    for entry in plan.entries:
        request = requests[entry.request]
        if request.ended or request.aborted:
            raise BrokenError(Property.ENDS_ONCE, f"request {entry.request} is in {plan.phase} after its end")
        if list(entry.tokens[:]) != [*request.prompt, *request.tokens]:
            detail = f"request {entry.request} holds {entry.tokens[:]}, but has emitted {request.tokens}"
            raise BrokenError(Rule.ONE_COMMIT, detail)
        # Requests draw the same noise only if they have one prompt and one seed.
        if not request.params.greedy and entry.seed != noise_seed(request.prompt, request.params):
            raise BrokenError(Rule.SEED_STREAM, f"request {entry.request} has the seed {entry.seed}")


def audit_draft_len(
    plan: Plan, proposed: Mapping[int, int], requests: Requests, config: Config, capabilities: Capabilities
) -> None:
    """`proposed` is what the step before this one put forward, by request."""
    nodes = {e.request: proposed.get(e.request, 0) for e in plan.entries if isinstance(plan, VerifyPlan)}
    if plan.runtime_draft_len != max(nodes.values(), default=0):
        detail = f"runtime_draft_len is {plan.runtime_draft_len} in {plan.phase}, for drafts of {nodes}"
        raise BrokenError(Rule.DRAFT_LEN, detail)
    if isinstance(plan, DraftPlan) and (schedule := config.draft_len_schedule):
        allowed = _allowed_depth(schedule, plan.batch)
        if any(order.depth > allowed for order in plan.orders):
            raise BrokenError(Rule.DRAFT_LEN, f"{plan.orders} go deeper than the schedule {schedule} allows")
    drafter = capabilities.drafter or DrafterCapabilities()
    for number, count in nodes.items():
        request = requests[number]
        most_tokens = len(request.prompt) + (request.params.max_tokens or config.max_context)
        limit = min(most_tokens, config.max_context, drafter.max_context or config.max_context)
        room = min(config.shape.max_total_draft_tokens, limit - request.length - 1)
        if count > (max(room, 0) if request.params.speculate else 0):
            raise BrokenError(Rule.DRAFT_LEN, f"request {number} has {count} draft nodes, past its limits")


def audit_agreement(plans: Sequence[Plan], batch: int, schedule: Mapping[int, int]) -> None:
    """`plans` has one for each rank, and `batch` is the most requests that any of them runs."""
    if isinstance(plans[0], ExtendPlan | DecodePlan | VerifyPlan | MixedPlan):
        rows = [[entry.rows for entry in plan.entries] for plan in plans]
        needed = max(map(len, rows)), max(map(sum, rows)), max(max(own, default=0) for own in rows)
        for rank, padding in enumerate(plan.padding for plan in plans):
            if padding is None or (padding.requests, padding.rows, padding.width) != needed:
                detail = (
                    f"rank {rank} pads to {padding}, but the ranks' requests, rows and width reach {needed}"
                )
                raise BrokenError(Rule.LOCKSTEP, detail)
    elif schedule and isinstance(plans[0], DraftPlan):
        allowed = _allowed_depth(schedule, batch)
        depths = [order.depth for plan in plans if isinstance(plan, DraftPlan) for order in plan.orders]
        if not allowed or max(depths, default=0) > allowed:
            raise BrokenError(
                Rule.LOCKSTEP, f"drafts of depths {depths}, but a batch of {batch} allows {allowed}"
            )


def _allowed_depth(schedule: Mapping[int, int], batch: int) -> int:
    return max((depth for size, depth in schedule.items() if size >= batch), default=0)


def audit_capability(plan: Plan, config: Config, capabilities: Capabilities) -> None:
    if isinstance(plan, DraftPlan) and (drafter := capabilities.drafter):
        chain = tuple((0,) * depth for depth in range(1, config.shape.max_draft_len + 1))
        paths, depth = (
            config.shape.paths if drafter.supports_trees else chain,
            drafter.max_depth or len(chain),
        )
        # A dynamic tree that is cut may spend its nodes nearer the root.
        follows = plan.shape.paths == tuple(path for path in paths if len(path) <= depth) or (
            depth < len(chain) and isinstance(plan.shape, DynamicTree) and plan.shape.max_draft_len == depth
        )
        if not follows:
            detail = f"{config.shape} became {plan.shape}, with supports_trees={drafter.supports_trees}"
            raise BrokenError(Rule.CAPABILITY, detail)


def audit_buffers(
    plan: Plan, proposed: Mapping[int, int], requests: Requests, capabilities: Capabilities
) -> None:
    expected = _buffers(plan, proposed, requests, capabilities) if plan.entries else {}
    if expected is not None and plan.buffer_shapes != expected:
        raise BrokenError(Rule.BUFFER_SHAPE, f"{plan.phase} declares {plan.buffer_shapes}, not {expected}")


def _buffers(
    plan: Plan, proposed: Mapping[int, int], requests: Requests, capabilities: Capabilities
) -> dict[str, Shape] | None:
    """Return the shapes that the plan should declare, or None for a phase that a table has added."""
    batch, rows = len(plan.entries), sum(entry.rows for entry in plan.entries)
    vocab_size = capabilities.vocab_size
    shapes: dict[str, Shape]
    match plan:
        case DraftPlan():
            budget = max(entry.rows for entry in plan.entries)
            return {"draft_tokens": (batch, budget), "parents": (batch, budget)}
        case ExtendPlan():
            last_chunks = sum(e.start + e.rows == requests[e.request].length for e in plan.entries)
            shapes = {"logits": (last_chunks, vocab_size)}
        case DecodePlan():
            rows, shapes = batch, {"logits": (batch, vocab_size)}
        case VerifyPlan():
            nodes = [proposed.get(entry.request, 0) for entry in plan.entries]
            rows, width = batch + sum(nodes), 1 + max(nodes)
            shapes = {"draft_tokens": (batch, width - 1), "tree_mask": (batch, width, width)}
            shapes["logits"] = (rows, vocab_size)
        case MixedPlan():
            nodes = [proposed.get(entry.request, 0) for entry in plan.round.entries]
            nodes += (0 for e in plan.chunk.entries if e.start + e.rows == requests[e.request].length)
            picks, width = len(nodes), 1 + max(nodes, default=0)
            shapes = {"draft_tokens": (picks, width - 1), "tree_mask": (picks, width, width)}
            shapes["logits"] = (picks + sum(nodes), vocab_size)
        case DraftExtendPlan():
            shapes = {}
        case _:
            return None
    if capabilities.drafter and capabilities.drafter.feature_size:
        shapes["features"] = (rows, capabilities.drafter.feature_size)
    return shapes | {"tokens": (rows,)}


def audit_queues(scheduler: Scheduler, unfinished: Sequence[Expectation]) -> Breaches:
    for request in unfinished:
        if request.aborted or request.failed:
            yield Property.ENDS_ONCE, f"request {request.id} was cut short, but has no result"
    queued, numbers = [*scheduler.active, *scheduler.waiting], [request.id for request in unfinished]
    if sorted(queued) != numbers:
        yield Property.ENDS_ONCE, f"requests {queued} are queued, but {numbers} are unfinished"
    if queued != numbers:
        yield Property.NO_STARVATION, f"requests are served in the order {queued}"
    if len(scheduler.active) > scheduler.config.max_batch:
        raise BrokenError(Rule.BUFFER_SHAPE, f"{len(scheduler.active)} requests are active, over max_batch")


def audit_ledger(scheduler: Scheduler, unreleased: set[int]) -> None:
    """`unreleased` holds the requests that the executor has met, and has not been told to forget."""
    ledger, config = scheduler.ledger, scheduler.config
    if fault := ledger.partition_fault(shared=config.prefix_cache):
        raise BrokenError(Rule.PAGE_LEDGER, fault)
    in_flight = {e.request: e.pages for e in scheduler.in_flight.entries} if scheduler.in_flight else {}
    for request, table in in_flight.items():
        if ledger.pages(request)[: len(table)] != table or request not in unreleased:
            raise BrokenError(Rule.PAGE_LEDGER, f"request {request} lost pages {table} with a step in flight")
    counts = scheduler.proposal.counts if scheduler.proposal else {}
    for request in ledger.held.keys() - in_flight.keys():
        owner = scheduler.active.get(request)
        nodes = counts.get(request, 0)
        slots = len(owner.tokens) + nodes + bool(nodes) if owner else 0
        if (len(ledger.held[request]) - 1) * config.page_size >= slots:
            detail = f"request {request} holds pages {ledger.held[request]}, but needs {slots} slots at most"
            raise BrokenError(Rule.PAGE_LEDGER, detail)
    if forgotten := sorted(unreleased - ledger.held.keys()):
        raise BrokenError(Rule.PAGE_LEDGER, f"the executor was not told to release requests {forgotten}")
    _audit_states(scheduler)
    _audit_windows(scheduler)


def _audit_states(scheduler: Scheduler) -> None:
    """Each request with pages has a slot of its own, and holds a saved state only until it has passed it."""
    ledger, config = scheduler.ledger, scheduler.config
    for states in filter(None, (ledger.target.states, ledger.drafter.states)):
        owned = [holding.slot for holding in states.held.values()]
        saved = {slot for holding in states.held.values() for slot in holding.saved}
        slots = sorted([*owned, *states.unowned, *saved, *states.cache.idle, *states.free])
        count = config.max_batch + config.prefix_cache * config.saved_states
        if states.held.keys() != ledger.held.keys() or slots != list(range(1, count + 1)):
            raise BrokenError(Rule.PAGE_LEDGER, f"requests {list(ledger.held)} have pages, but {states}")
        for number, request in scheduler.active.items():
            holding, length = states.held[number], request.kv_len
            if states is ledger.drafter.states:
                length = min(length, request.drafter_len)
            if any(pages * config.page_size < length for pages in (*holding.loading, *holding.saving)):
                raise BrokenError(Rule.PAGE_LEDGER, f"request {number} has {holding} at {length} tokens")


def _audit_windows(scheduler: Scheduler) -> None:
    """However long a request runs, it holds only its window, the margin and one step, each in whole pages."""
    ledger, config = scheduler.ledger, scheduler.config
    nodes = config.shape.max_total_draft_tokens
    rows = max(config.chunk_tokens, nodes + 1, config.shape.scratch_slots(nodes))
    for window, group in (*ledger.target.windows.items(), *ledger.drafter.windows.items()):
        for request, table in group.held.items():
            slots = sum(page != RESERVED_PAGE for page in table) * config.page_size
            if slots > window + config.resume_margin + rows + 3 * config.page_size:
                detail = f"request {request} holds pages {table} for a window of {window}"
                raise BrokenError(Rule.PAGE_LEDGER, detail)
