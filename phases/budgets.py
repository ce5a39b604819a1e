"""A step's budgets are all cut here: the nodes of each draft, and the rows of a chunk or a catch-up."""

import bisect
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from phases import planner
from phases.host.shapes import DraftShape, DynamicTree
from phases.plans import Entry, Order
from phases.requests import Request
from phases.scheduler import Scheduler

MIN_CHUNK_ROWS = 16  # Fewer rows would spend most of a forward on reading the weights.
MAX_SCORED_ROWS = 128  # A row that scores a prompt's token has logits for the whole vocabulary.
UNNOTICED_SECONDS = 0.03  # No chunk is cut to make a step shorter than this.


class DraftBudget(NamedTuple):
    request: Request
    nodes: int
    depth: int
    scratch: int  # The drafter may write this many KV slots past the committed tokens.
    free_nodes: int = 0  # See `Order`.

    @property
    def rows(self) -> int:
        return max(self.nodes, self.free_nodes)

    @property
    def slots(self) -> int:
        """Count the KV slots that the request needs, for the drafter's scratch and for the verify."""
        return len(self.request.tokens) + max(self.rows + 1, self.scratch)


def draft_budgets(scheduler: Scheduler, max_depth: int) -> Iterator[DraftBudget]:
    """Cut a budget for each request that is to draft, oldest first. No other code makes a draft smaller."""
    drafter, shape, ledger = scheduler.capabilities.drafter, scheduler.shape, scheduler.ledger
    if drafter is None:
        return
    spare, share = ledger.spare(), _share_of_a_verify(scheduler)
    for request in scheduler.running:
        depth = min(shape.max_draft_len, max_depth)
        nodes, free_nodes = _most_nodes(shape, depth), 0

        if scheduler.choice is not None:
            # A free draft is judged once it is there, so misses never stop the drafter from being asked.
            if drafter.drafts_for_free and scheduler.choice.tokens_per_second:
                free_nodes = 0 if scheduler.is_behind(request) else depth
            chosen = scheduler.choice.depths.get(request.id, 0)
            if drafter.cuts_by_confidence:
                # The drafter may go well past the average where it is sure, but a probe stays one level deep.
                # A block pays for each depth before it knows how sure it is, so it gets only one more.
                deepest = chosen + 1 if drafter.block_rows else 3 * chosen - 2
                depth = min(depth, deepest if chosen else 0)
                nodes = min(_most_nodes(shape, depth), 2 * depth)
            else:
                depth = min(depth, chosen)
                nodes = shape.nodes_within(depth)

        # Even if all of it is accepted, the state must not pass the point of its next save.
        before_save = scheduler.rows_before_save(request, request.kv_len, ledger.target) - 1

        # A draft uses only pages that nobody holds, and older requests have had their pick of those.
        free_slots = spare.max_slots(request.id) - len(request.tokens)
        room = min(before_save, scheduler.draft_room(request), free_slots - 1, share)
        nodes, free_nodes = min(nodes, room) if depth else 0, min(free_nodes, room)
        scratch = min(drafter.scratch_slots(shape, nodes), scheduler.draft_context - len(request.tokens))
        if drafter.block_rows:
            # A block that lacks rows proposes other tokens, so it runs whole or not at all.
            if scratch > free_slots or (drafter.windows and scratch > scheduler.config.max_rows):
                nodes = 0
            depth = min(depth, nodes)  # Each depth takes a row of logits.
        if max(nodes, free_nodes) > 0:
            budget = DraftBudget(request, nodes, depth, min(scratch, free_slots) if nodes else 0, free_nodes)
            spare.promise(request.id, budget.slots)
            yield budget


def _share_of_a_verify(scheduler: Scheduler) -> int:
    """The planner counts the tokens of all requests together, so it would let one's drafts stall another."""
    choice, batch, most = scheduler.choice, len(scheduler.running), scheduler.shape.max_total_draft_tokens
    if choice is None or batch <= 1:
        return most
    target = scheduler.costs.target
    drafting = batch if scheduler.drafter.drafts_for_free else len(choice.depths) or 1
    rows = _row_budget(scheduler, lambda rows: target(batch + rows) - target(batch), most * drafting)
    return max(1, rows // drafting)


def _most_nodes(shape: DraftShape, depth: int) -> int:
    return len(shape.paths) if isinstance(shape, DynamicTree) else shape.nodes_within(depth)


def draft_orders(scheduler: Scheduler, budgets: Iterable[DraftBudget]) -> Iterator[Order]:
    """Tell the drafter its budgets, with the planner's prices if it weighs its nodes against them."""
    choice, drafter, batch = scheduler.choice, scheduler.drafter, len(scheduler.running)

    @functools.cache
    def prices(choice_depth: int) -> planner.Prices:
        assert choice is not None
        return planner.prices(
            choice, choice_depth, len(scheduler.shape.paths), batch, scheduler.costs.hopeful
        )

    for request, nodes, depth, scratch, free_nodes in budgets:
        if choice and (drafter.cuts_by_confidence or drafter.drafts_for_free):
            own_prices = prices(choice.depths.get(request.id, 0))
            yield Order(nodes, depth, own_prices, request.calibration, scratch, free_nodes)
        else:
            yield Order(nodes, depth, scratch=scratch)


def prompt_chunk(scheduler: Scheduler, round_rows: int = 0) -> tuple[Entry, ...]:
    """Take the next rows of the admitted prompts, oldest first. A round's rows may share their forward."""
    target, most, entries = scheduler.costs.target, scheduler.config.chunk_tokens, []
    if any(request.is_scoring for request in scheduler.prefilling):
        most = min(most, MAX_SCORED_ROWS)
    room = _row_budget(scheduler, lambda rows: target(round_rows + rows) - target(round_rows), most)
    for request in scheduler.prefilling:
        before_save = scheduler.rows_before_save(request, request.prefilled, scheduler.ledger.target)
        if rows := min(room, len(request.tokens) - request.prefilled, before_save):
            entries.append(scheduler.entry(request, request.prefilled, rows))
            room -= rows
    return tuple(entries)


def catch_up_chunk(scheduler: Scheduler, requests: Iterable[Request]) -> tuple[Entry, ...]:
    """Take the next tokens that the drafter lacks, oldest request first."""
    # A request gains a token in the round between two chunks, so a chunk of one row would never catch up.
    entries, room = [], max(2, scheduler.config.chunk_tokens)
    if len(scheduler.running) > 1:  # A request that is alone keeps only itself waiting.
        room = max(2, _row_budget(scheduler, scheduler.costs.drafter, room))
    memory = scheduler.ledger.drafter
    for request in requests:
        before_save = scheduler.rows_before_save(request, request.drafter_len, memory)
        rows = min(len(request.tokens) - request.drafter_len, before_save)
        # A backlog no longer than the request's own verify is part of any round. Longer ones share the chunk.
        if rows > 1 + scheduler.shape.max_total_draft_tokens:
            rows = min(rows, room)
            room -= rows
        if rows:
            entries.append(scheduler.entry(request, request.drafter_len, rows, memory))
    return tuple(entries)


def _row_budget(scheduler: Scheduler, extra_seconds: Callable[[int], float], most: int) -> int:
    """Return the most rows for which the running requests may be kept waiting, by the measured costs."""
    slowdown = scheduler.config.max_slowdown
    decode_seconds = scheduler.costs.decode(len(scheduler.running))
    if slowdown is None or not decode_seconds:
        return most
    allowed = max(slowdown * decode_seconds, UNNOTICED_SECONDS) - decode_seconds
    affordable = bisect.bisect_right(range(1, most + 1), allowed, key=extra_seconds)
    return max(affordable, min(most, MIN_CHUNK_ROWS))
