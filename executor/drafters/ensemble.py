"""An ensemble chooses one of several drafters for each request and round."""

import functools
from collections.abc import Sequence

import attrs
from torch import Tensor

from executor.backends.base import Backend
from executor.backends.reference import ReferenceBackend
from executor.drafters.base import Backlog, Drafter, Drafts
from executor.drafters.proposals import Values, chain_parents, checked_drafts, to_buffer
from phases import (
    DrafterCapabilities,
    DraftExtendPlan,
    DraftPlan,
    Entry,
    Forward,
    InvalidInputError,
)
from phases.estimates.acceptance import REQUEST_FADE, Acceptance
from phases.host.shapes import ROOT, accepted_path

FIRST_GUESS = 0.5  # It is low enough that a stateless drafter must earn its turn.
GOOD_ENOUGH = 2.0  # With this many expected accepted tokens, a free draft beats running a network.
_HOST = ReferenceBackend()


@attrs.frozen
class _Guess:
    """A guess holds a stateless drafter's last draft for a request, and its record before that."""

    source: str
    start: int
    tokens: Sequence[int]
    parents: Sequence[int]
    record: Acceptance

    @functools.cached_property
    def depths(self) -> list[int]:
        """List the root's depth, and then each node's."""
        depths = [0]
        for parent in self.parents:
            depths.append(1 + depths[1 + parent])
        return depths

    @functools.cached_property
    def worth(self) -> float:
        chance = self.record.chance(FIRST_GUESS)
        return sum(chance**depth for depth in range(1, 1 + max(self.depths)))

    def record_after(self, entry: Entry) -> Acceptance:
        """Judge the draft by the text that came, whether or not it was the one verified."""
        depths = self.depths
        actual = entry.tokens[self.start : self.start + max(depths)]
        picks = [actual[depth] if depth < len(actual) else -1 for depth in depths]
        return self.record.after(
            len(accepted_path(self.parents, self.tokens, picks)), len(actual), REQUEST_FADE
        )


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
        self._guesses: dict[int, list[_Guess]] = {}
        contexts = [member.capabilities.max_context for member in members]
        self.capabilities = attrs.evolve(
            self._stateful.capabilities if self._stateful else DrafterCapabilities(),
            supports_trees=any(member.capabilities.supports_trees for member in members),
            max_context=min(filter(None, contexts), default=None),
        )

    def catch_up(self, plan: DraftExtendPlan, backlog: Backlog) -> Sequence[Forward]:
        return self._stateful.catch_up(plan, backlog) if self._stateful else ()

    def propose(self, plan: DraftPlan) -> Drafts:
        self._ask_stateless(plan)
        best = [max(self._guesses[entry.request], key=lambda guess: guess.worth) for entry in plan.entries]
        tokens, parents = [guess.tokens for guess in best], [guess.parents for guess in best]
        counts, sources = [len(row) for row in tokens], [guess.source for guess in best]
        cached = [0] * plan.batch
        expected: list[float | None] = [None] * plan.batch

        rest = [index for index, guess in enumerate(best) if guess.worth < GOOD_ENOUGH]
        if not (self._stateful and rest):
            return Drafts(tokens, _unless_chains(parents), counts, cached, expected, sources)
        own = _ask(self._stateful, plan, rest, self._backend)
        details = zip(rest, own.counts or (), own.cached or (), own.expected or (), strict=True)
        for index, count, cached_nodes, expected_nodes in details:
            counts[index], cached[index], expected[index] = count, cached_nodes, expected_nodes
            sources[index], parents[index] = self._stateful.name, chain_parents(count)
        all_tokens = _with_rows(tokens, rest, own.tokens, 0, plan, self._backend)
        all_parents: Values = parents
        if own.parents is not None:
            all_parents = _with_rows(parents, rest, own.parents, ROOT, plan, self._backend)
        return Drafts(
            all_tokens, _unless_chains(all_parents), counts, cached, expected, sources, own.forwards
        )

    def release(self, request: int) -> None:
        self._guesses.pop(request, None)
        for member in self._members:
            member.release(request)

    def _ask_stateless(self, plan: DraftPlan) -> None:
        guesses: dict[int, list[_Guess]] = {entry.request: [] for entry in plan.entries}
        for number, member in enumerate(self._stateless):
            drafts = _ask(member, plan, range(plan.batch), _HOST)
            rows = zip(plan.entries, _listed(drafts.tokens), drafts.counts or (), strict=True)
            trees = None if drafts.parents is None else _listed(drafts.parents)
            for index, (entry, tokens, count) in enumerate(rows):
                last = self._guesses.get(entry.request)
                record = last[number].record_after(entry) if last else Acceptance()
                parents = chain_parents(count) if trees is None else trees[index][:count]
                guesses[entry.request].append(
                    _Guess(member.name, entry.start, tokens[:count], parents, record)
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


def _ask(member: Drafter, plan: DraftPlan, indices: Sequence[int], backend: Backend) -> Drafts:
    """Get the member's checked drafts for some of the plan's entries, in a shape that it can follow."""
    shape = member.capabilities.drafted_shape(plan.shape)
    if shape == plan.shape and len(indices) == plan.batch:
        return checked_drafts(member.propose(plan), plan, backend, member)
    nodes = [min(plan.orders[i].nodes, len(shape.paths)) for i in indices]
    own = attrs.evolve(
        plan,
        shape=shape,
        entries=tuple(attrs.evolve(plan.entries[i], rows=n) for i, n in zip(indices, nodes, strict=True)),
        orders=tuple(attrs.evolve(plan.orders[i], nodes=n) for i, n in zip(indices, nodes, strict=True)),
    )
    return checked_drafts(member.propose(own), own, backend, member)
