"""An ensemble chooses one of several drafters for each request and round."""

from collections.abc import Sequence

import attrs
import torch

from executor.backends.base import Backend
from executor.backends.reference import ReferenceBackend
from executor.drafters.base import Backlog, Drafter, Drafts
from executor.drafters.proposals import checked_drafts
from phases import (
    DrafterCapabilities,
    DraftExtendPlan,
    DraftPlan,
    Entry,
    Forward,
    InvalidInputError,
)
from phases.estimates.acceptance import REQUEST_FADE, Acceptance
from phases.host.shapes import ROOT, accepted_path, lineage

FIRST_GUESS = 0.5  # It is low enough that a stateless drafter must earn its turn.
GOOD_ENOUGH = 2.0  # With this many expected accepted tokens, a free draft beats running a network.
_HOST = ReferenceBackend()


@attrs.frozen
class _Guess:
    """A guess holds a stateless drafter's last draft for a request, and its record before that."""

    start: int
    tokens: Sequence[int]
    parents: Sequence[int]
    record: Acceptance

    @property
    def depths(self) -> list[int]:
        return [len(lineage(self.parents, node)) for node in range(len(self.tokens))]

    @property
    def worth(self) -> float:
        chance = self.record.chance(FIRST_GUESS)
        return sum(chance**depth for depth in set(self.depths))

    def record_after(self, entry: Entry) -> Acceptance:
        """Judge the draft by the text that came, whether or not it was the one verified."""
        depths = [0, *self.depths]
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
        best = [
            max(zip(self._guesses[e.request], self._stateless, strict=True), key=_worth) for e in plan.entries
        ]
        counts, sources = [len(guess.tokens) for guess, _ in best], [member.name for _, member in best]
        chain = list(range(ROOT, plan.budget - 1))
        tokens = self._backend.upload(
            [[*guess.tokens, *[0] * plan.budget][: plan.budget] for guess, _ in best]
        )
        parents = self._backend.upload([[*guess.parents, *chain[len(guess.parents) :]] for guess, _ in best])
        cached = [0] * plan.batch
        forwards: Sequence[Forward] = ()
        expected: list[float | None] = [None] * plan.batch

        rest = [index for index, choice in enumerate(best) if _worth(choice) < GOOD_ENOUGH]
        if self._stateful and rest:
            own = _ask(self._stateful, plan, rest, self._backend)
            rows, own_tokens, forwards = self._backend.upload(rest), torch.as_tensor(own.tokens), own.forwards
            width = own_tokens.shape[1]
            tokens[rows, :width] = own_tokens
            if own.parents is None:
                parents[rows] = self._backend.upload(chain)
            else:
                parents[rows, :width] = torch.as_tensor(own.parents)
            details = zip(rest, own.counts or (), own.cached or (), own.expected or (), strict=True)
            for index, count, cached_nodes, expected_nodes in details:
                counts[index], cached[index], expected[index] = count, cached_nodes, expected_nodes
                sources[index] = self._stateful.name
        may_branch = self.capabilities.supports_trees and not plan.shape.is_chain
        return Drafts(tokens, parents if may_branch else None, counts, cached, expected, sources, forwards)

    def release(self, request: int) -> None:
        self._guesses.pop(request, None)
        for member in self._members:
            member.release(request)

    def _ask_stateless(self, plan: DraftPlan) -> None:
        guesses: dict[int, list[_Guess]] = {entry.request: [] for entry in plan.entries}
        for number, member in enumerate(self._stateless):
            drafts = _ask(member, plan, range(plan.batch), _HOST)
            chains = [range(ROOT, plan.budget)] * plan.batch
            trees = chains if drafts.parents is None else torch.as_tensor(drafts.parents).tolist()
            rows = zip(
                plan.entries, torch.as_tensor(drafts.tokens).tolist(), trees, drafts.counts or (), strict=True
            )
            for entry, tokens, parents, count in rows:
                last = self._guesses.get(entry.request)
                record = last[number].record_after(entry) if last else Acceptance()
                guesses[entry.request].append(_Guess(entry.start, tokens[:count], parents[:count], record))
        self._guesses |= guesses


def _worth(choice: tuple[_Guess, Drafter]) -> float:
    return choice[0].worth


def _ask(member: Drafter, plan: DraftPlan, indices: Sequence[int], backend: Backend) -> Drafts:
    """Get the member's checked drafts for some of the plan's entries, in a shape that it can follow."""
    shape = member.capabilities.drafted_shape(plan.shape)
    nodes = [min(plan.orders[i].nodes, len(shape.paths)) for i in indices]
    own = attrs.evolve(
        plan,
        shape=shape,
        entries=tuple(attrs.evolve(plan.entries[i], rows=n) for i, n in zip(indices, nodes, strict=True)),
        orders=tuple(attrs.evolve(plan.orders[i], nodes=n) for i, n in zip(indices, nodes, strict=True)),
    )
    return checked_drafts(member.propose(own), own, backend, member)
