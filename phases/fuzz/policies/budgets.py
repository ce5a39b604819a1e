"""Each draft and each chunk is the largest that its limits allow, and older requests are served first."""

from collections.abc import Iterable

import attrs

from phases.fuzz.outputs import Expectation
from phases.fuzz.policies.view import View
from phases.host.shapes import DynamicTree
from phases.planner import Choice
from phases.plans import Order

Span = tuple[int, int, int]  # It has a request, its first position and its rows.


def largest_drafts(view: View, max_depth: int, choice: Choice | None) -> dict[int, Order]:
    drafts: dict[int, Order] = {}
    if not (hopeful := [request for request in view.running if view.room(request)]):
        return drafts
    shape, spare, share = view.shape, view.config.pages - len(view.held), _share(view, choice)
    holdings, recurrent = view.holdings, view.capabilities.recurrent
    for request in hopeful:
        deepest = min(max_depth, shape.max_draft_len)
        depth, wanted = _wanted(view, request, deepest, choice)
        is_asked = view.drafter.drafts_for_free and choice and choice.tokens_per_second > 0
        for_free = deepest if is_asked and not view.backlog(request) else 0
        most = view.until_save(request, request.computed, 1 + len(shape.paths), recurrent=recurrent) - 1
        own = holdings.pop(request.id)
        pages = next(n for n in range(own + spare, 0, -1) if view.windows_fit([*holdings.values(), n]))
        holdings[request.id], free = own, pages * view.config.page_size - request.length
        # The token after the last node needs a slot too.
        fitting = [n for n in range(1, most + 1) if n <= view.room(request) and n <= share and n + 1 <= free]
        nodes, free_nodes = (max((n for n in fitting if n <= own), default=0) for own in (wanted, for_free))
        order = attrs.evolve(_with_scratch(view, request, nodes, depth, free), free_nodes=free_nodes)
        if order.nodes or order.free_nodes:
            drafts[request.id] = order
            holdings[request.id] = max(own, view.pages_for(slots_of(request, drafts[request.id])))
            spare -= holdings[request.id] - own
    return drafts


def _with_scratch(view: View, request: Expectation, nodes: int, depth: int, free: int) -> Order:
    """A tree makes do with the slots that are free. Only the end of the context may cut a block."""
    drafter, in_context = view.drafter, view.draft_context - request.length
    if drafter.block_rows:
        scratch = min(drafter.block_rows - 1, in_context)
        fits = scratch <= (min(free, view.config.max_rows) if drafter.windows else free)
        return Order(nodes, min(depth, nodes), scratch=scratch) if nodes and fits else Order(0, 0)
    if not nodes or drafter.reads_target_kv:
        return Order(nodes, depth)
    return Order(nodes, depth, scratch=min(view.shape.scratch_slots(nodes), free, in_context))


def slots_of(request: Expectation, order: Order) -> int:
    return request.length + max(order.nodes + 1, order.free_nodes + 1, order.scratch)


def _wanted(view: View, request: Expectation, depth: int, choice: Choice | None) -> tuple[int, int]:
    """Return the depth and the nodes that the request would draft if it had room."""
    by_confidence = view.drafter.cuts_by_confidence
    if choice:
        chosen = choice.depths.get(request.id, 0)
        beyond = 1 if view.drafter.block_rows else 2 * (chosen - 1)
        depth = min(depth, chosen + beyond if by_confidence and chosen else chosen)
    if depth <= 0:
        return 0, 0
    # A dynamic tree can spend its nodes at any depth, unless the planner has settled their number.
    anywhere = isinstance(view.shape, DynamicTree) and (by_confidence or not choice)
    nodes = sum(anywhere or len(path) <= depth for path in view.shape.paths)
    return depth, min(nodes, 2 * depth) if choice and by_confidence else nodes


def _share(view: View, choice: Choice | None) -> int:
    """Planned drafts divide the row budget evenly, unless one request runs alone."""
    batch, nodes, target = len(view.running), len(view.shape.paths), view.scheduler.costs.target
    drafting = batch if view.drafter.drafts_for_free else len(choice.depths) if choice else 0
    if not (choice and drafting and batch > 1):
        return nodes
    rows = view.row_budget(lambda rows: target(batch + rows) - target(batch), nodes * drafting)
    return rows // drafting or 1


def largest_chunk(view: View, round_rows: int) -> list[Span]:
    target = view.scheduler.costs.target
    budget = view.row_budget(lambda n: target(round_rows + n) - target(round_rows), view.config.chunk_tokens)
    recurrent = view.capabilities.recurrent
    return _shared((_rest(view, r, r.computed, recurrent) for r in view.active if not r.running), budget)


def largest_catch_up(view: View, drafting: Iterable[int]) -> list[Span]:
    """A backlog that one verify could have left goes whole, and the longer ones share a chunk."""
    budget = max(2, view.config.chunk_tokens)
    if len(view.running) > 1:
        budget = view.row_budget(view.scheduler.costs.drafter, budget)
    requests = (view.requests[number] for number in drafting)
    backlogs = [_rest(view, r, r.drafter_len, view.drafter.recurrent) for r in requests if view.backlog(r)]
    long = [span for span in backlogs if span[2] - 1 > len(view.shape.paths)]
    return sorted([*(span for span in backlogs if span not in long), *_shared(long, budget)])


def _rest(view: View, request: Expectation, start: int, recurrent: bool) -> Span:
    return request.id, start, view.until_save(request, start, request.length - start, recurrent=recurrent)


def _shared(wanted: Iterable[Span], budget: int) -> list[Span]:
    spans = []
    for request, start, rows in wanted:
        if budget > 0:
            spans.append((request, start, min(rows, budget)))
        budget -= rows
    return spans
