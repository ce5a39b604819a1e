"""An ensemble chooses one of several drafters for each request and round."""

from collections.abc import Mapping, Sequence

import attrs
from torch import Tensor

from executor.backends.base import Backend
from executor.backends.reference import ReferenceBackend
from executor.drafters.base import Backlog, Drafter, Drafts
from executor.drafters.guesses import Guess, Record
from executor.drafters.proposals import Values, chain_parents, checked_drafts, to_buffer
from phases import (
    DrafterCapabilities,
    DraftExtendPlan,
    DraftPlan,
    Forward,
    InvalidInputError,
)
from phases.host.shapes import ROOT
from phases.plans import Order

GOOD_ENOUGH = 2.0  # With this many expected accepted tokens, a free draft beats running a network.
_HOST = ReferenceBackend()


def check_members(stateful: Sequence[bool]) -> None:
    if not stateful or sum(stateful) > 1:
        raise InvalidInputError(
            "a list of drafters needs at least one, and at most one of them may keep state"
        )


def keeps_state(drafter: Drafter) -> bool:
    return drafter.capabilities.keeps_state or drafter.capabilities.needs_target_features


class Ensemble(Drafter):
    """The stateless drafters are always asked. The one with state drafts where none of them looks good."""

    def __init__(self, members: Sequence[Drafter], backend: Backend) -> None:
        check_members([keeps_state(member) for member in members])
        self._members, self._backend = members, backend
        self._stateful = next(filter(keeps_state, members), None)
        self._stateless = [member for member in members if member is not self._stateful]
        self._records = [Record() for _ in self._stateless]
        self._guesses: dict[int, list[Guess]] = {}
        contexts = [member.capabilities.max_context for member in members]
        self.capabilities = attrs.evolve(
            self._stateful.capabilities if self._stateful else DrafterCapabilities(),
            supports_trees=any(member.capabilities.supports_trees for member in members),
            max_context=min(filter(None, contexts), default=None),
            # On a device that runs ahead of the host, asking would stop plain decodes from overlapping.
            drafts_for_free=not backend.is_asynchronous,
        )

    def catch_up(self, plan: DraftExtendPlan, backlog: Backlog) -> Sequence[Forward]:
        return self._stateful.catch_up(plan, backlog) if self._stateful else ()

    def propose(self, plan: DraftPlan) -> Drafts:
        self._ask_stateless(plan)
        best = [max(self._guesses[entry.request], key=lambda guess: guess.worth) for entry in plan.entries]
        counts = [guess.nodes_worth_verifying(o.prices) for guess, o in zip(best, plan.orders, strict=True)]
        tokens = [guess.tokens[:count] for guess, count in zip(best, counts, strict=True)]
        parents = [guess.parents[:count] for guess, count in zip(best, counts, strict=True)]
        sources, cached, free = [guess.source for guess in best], [0] * plan.batch, [True] * plan.batch
        expected: list[float | None] = [None] * plan.batch

        rest = {
            index: order
            for index, (guess, order) in enumerate(zip(best, plan.orders, strict=True))
            if order.nodes and (guess.worth < GOOD_ENOUGH or not counts[index])
        }
        if not (self._stateful and rest):
            return Drafts(tokens, _unless_chains(parents), counts, cached, expected, sources, (), free)
        own = _ask(self._stateful, plan, rest, self._backend)
        details = zip(rest, own.counts or (), own.cached or (), own.expected or (), strict=True)
        for index, count, cached_nodes, expected_nodes in details:
            counts[index], cached[index], expected[index] = count, cached_nodes, expected_nodes
            sources[index], parents[index], free[index] = self._stateful.name, chain_parents(count), False
        all_tokens = _with_rows(tokens, list(rest), own.tokens, 0, plan, self._backend)
        all_parents: Values = parents
        if own.parents is not None:
            all_parents = _with_rows(parents, list(rest), own.parents, ROOT, plan, self._backend)
        return Drafts(
            all_tokens, _unless_chains(all_parents), counts, cached, expected, sources, own.forwards, free
        )

    def release(self, request: int) -> None:
        self._guesses.pop(request, None)
        for member in self._members:
            member.release(request)

    def _ask_stateless(self, plan: DraftPlan) -> None:
        guesses: dict[int, list[Guess]] = {entry.request: [] for entry in plan.entries}
        orders = {
            index: attrs.evolve(order, nodes=entry.rows, depth=max(order.depth, order.free_nodes))
            for index, (entry, order) in enumerate(zip(plan.entries, plan.orders, strict=True))
        }
        for number, (member, overall) in enumerate(zip(self._stateless, self._records, strict=True)):
            drafts = _ask(member, plan, orders, _HOST)
            rows = zip(plan.entries, _listed(drafts.tokens), drafts.counts or (), strict=True)
            trees = None if drafts.parents is None else _listed(drafts.parents)
            for index, (entry, tokens, count) in enumerate(rows):
                last = self._guesses.get(entry.request)
                record = last[number].record if last else Record(overall)
                streak = last[number].judge(entry.tokens) if last else 0
                parents = chain_parents(count) if trees is None else trees[index][:count]
                guesses[entry.request].append(
                    Guess(member.name, entry.start, tokens[:count], parents, streak, record)
                )
        self._guesses |= guesses


def _listed(values: Values) -> Sequence[Sequence[int]]:
    return values.tolist() if isinstance(values, Tensor) else values


def _with_rows(
    values: Sequence[Sequence[int]],
    indices: Sequence[int],
    rows: Values,
    filler: int,
    plan: DraftPlan,
    backend: Backend,
) -> Values:
    """Put `rows` at `indices`. A tensor stays on the device, since reading it would wait for the drafter."""
    if not isinstance(rows, Tensor):
        replaced = dict(zip(indices, rows, strict=True))
        return [replaced.get(index, row) for index, row in enumerate(values)]
    buffer = to_buffer(values, filler, plan, backend)
    buffer[backend.upload(indices), : rows.shape[1]] = rows
    return buffer


def _unless_chains(parents: Values) -> Values | None:
    """Chains are verified with no tree mask, and their KV is in place already."""
    are_chains = not isinstance(parents, Tensor) and all(row == chain_parents(len(row)) for row in parents)
    return None if are_chains else parents


def _ask(member: Drafter, plan: DraftPlan, orders: Mapping[int, Order], backend: Backend) -> Drafts:
    """Get the member's checked drafts for the entries at some indices, in a shape that it can follow."""
    shape, is_priced = member.capabilities.drafted_shape(plan.shape), member.capabilities.cuts_by_confidence
    entries, fitted = [], []
    for index, order in orders.items():
        nodes, depth = min(order.nodes, len(shape.paths)), min(order.depth, shape.max_draft_len)
        entries.append(attrs.evolve(plan.entries[index], rows=nodes))
        fitted.append(
            Order(nodes, depth, order.prices if is_priced else None, order.calibration, order.scratch)
        )
    own = attrs.evolve(plan, shape=shape, entries=tuple(entries), orders=tuple(fitted))
    return checked_drafts(member.propose(own), own, backend, member)
