"""The runner is the executor: it has one method for each phase, and is the same on every back end."""

import copy
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs
from torch import Tensor

from executor.backends.base import Backend, Contents, Model, Outputs
from executor.backends.batch import Batch, pool_slots
from executor.drafters.base import Backlog, Drafter
from executor.drafters.proposals import checked_drafts, to_buffer, to_proposal
from executor.runner.carry import Carry, carry_of, first_rows_of, last_rows_of
from executor.runner.inputs import (
    Inputs,
    committed_tokens,
    decode_inputs,
    extend_inputs,
    mixed_inputs,
    verify_inputs,
)
from executor.runner.prompt_scores import take_scores, with_scored_rows
from executor.runner.readback import read_back
from executor.sampling.sampler import Sampler
from phases import (
    Capabilities,
    DecodeOutcome,
    DecodePlan,
    DraftExtendOutcome,
    DraftExtendPlan,
    DraftOutcome,
    DraftPlan,
    Entry,
    ExtendOutcome,
    ExtendPlan,
    Forward,
    IdleOutcome,
    IdlePlan,
    Kernel,
    MixedOutcome,
    MixedPlan,
    Phase,
    Proposal,
    Report,
    TargetOutcome,
    VerifyOutcome,
    VerifyPlan,
)
from phases.contract.reports import Shape
from phases.host.shapes import ROOT
from phases.plans import Plan

P = TypeVar("P", bound=Plan)
T = TypeVar("T", bound=TargetOutcome)


class Runner:
    always_masks = False  # Without this, a batch of chains is verified with causal attention.

    def __init__(
        self,
        target: Model[Any],
        drafter: Drafter | None,
        sampler: Sampler,
        page_size: int,
        drafter_kernels: Iterable[Kernel] = (),
        windows: Sequence[int] = (),
    ) -> None:
        """The target's `windows` have page groups."""
        self._target, self._drafter, self._sampler = target, drafter, sampler
        self._backend, self.constraints = sampler.backend, sampler.constraints
        self._page_size = page_size
        self.capabilities = Capabilities(
            vocab_size=target.description.vocab_size,
            drafter=None if drafter is None else drafter.capabilities,
            kernels=tuple(dict.fromkeys([*target.kernels.values(), *drafter_kernels])),
            weight_layout=target.kernels[Phase.EXTEND].layout,
            scores_prompts=True,
            supports_overlap=True,
            supports_mixed=self._backend.supports_mixed,
            recurrent=bool(target.description.recurrences),
            windows=tuple(windows),
        )

    @property
    def target(self) -> Model[Any]:
        return self._target

    def with_drafter(self, drafter: Drafter) -> "Runner":
        """Return a runner on the same target and pools. The drafter must take the features that it gives."""
        other = copy.copy(self)
        other._drafter, other.capabilities = (
            drafter,
            attrs.evolve(self.capabilities, drafter=drafter.capabilities),
        )
        return other

    def idle(self, plan: IdlePlan) -> IdleOutcome:
        return IdleOutcome()

    def extend(self, plan: ExtendPlan) -> ExtendOutcome:
        return self._run_target(plan, extend_inputs, ExtendOutcome)

    def decode(self, plan: DecodePlan) -> DecodeOutcome:
        return self._run_target(plan, decode_inputs, DecodeOutcome)

    def verify(self, plan: VerifyPlan) -> VerifyOutcome:
        return self._run_target(plan, verify_inputs, VerifyOutcome)

    def mixed(self, plan: MixedPlan) -> MixedOutcome:
        return self._run_target(plan, mixed_inputs, MixedOutcome)

    def draft(self, plan: DraftPlan) -> DraftOutcome:
        if self._drafter is None or not plan.entries:
            return DraftOutcome(proposal=Proposal({}))
        drafts = checked_drafts(self._drafter.propose(plan), plan, self._backend, self._drafter)
        tokens = to_buffer(drafts.tokens, 0, plan, self._backend)
        parents = None if drafts.parents is None else to_buffer(drafts.parents, ROOT, plan, self._backend)
        # Chains imply their parents.
        buffers = _shapes(draft_tokens=tokens, parents=tokens if parents is None else parents)
        report = Report(buffers, tuple(drafts.forwards))
        return DraftOutcome(report=report, proposal=to_proposal(drafts, tokens, parents, plan))

    def draft_extend(self, plan: DraftExtendPlan) -> DraftExtendOutcome:
        if self._drafter is None or not plan.entries:
            return DraftExtendOutcome()
        features = carry_of(plan).features_for(plan) if plan.feature_size else None
        if plan.entries[0].tokens_in_flight:
            carry = carry_of(plan)
            backlog = Backlog(carry.tokens_for(plan), carry.last_rows_for(plan), features)
        else:
            last_rows = self._backend.upload(last_rows_of(plan.entries))
            backlog = Backlog(committed_tokens(plan.entries, self._backend), last_rows, features)
        forwards = tuple(self._drafter.catch_up(plan, backlog) or ())
        return DraftExtendOutcome(report=Report(_shapes(tokens=backlog.tokens, features=features), forwards))

    def release(self, request: int) -> None:
        self._sampler.release(request)
        try:
            if self._drafter is not None:
                self._drafter.release(request)
        except Exception as error:  # A user's drafter must not cost another request its step.
            logging.getLogger("specphase").warning("the drafter failed to release a request: %r", error)

    def _run_target(self, plan: P, prepare: Callable[[P, Backend], Inputs], outcome_type: type[T]) -> T:
        """Run one forward, sample from its logits, and accept what the drafts got right."""
        if not plan.entries:
            return outcome_type()
        backend, picking = self._backend, plan.picking
        inputs = with_scored_rows(prepare(plan, backend), plan, backend)
        trees = inputs.trees
        mask = inputs.mask if trees and (trees.may_branch or self.always_masks) else None
        contents = Contents(inputs.tokens, mask, inputs.logit_rows, None)
        self._target.load_and_save_states(plan.entries)
        (logits, features), forward = self._forward(Batch.of(plan, tree=mask is not None), contents)
        logits, scores = take_scores(logits, plan, backend)
        buffers = _shapes(tokens=inputs.tokens, logits=logits, features=features)
        if trees:
            buffers |= _shapes(draft_tokens=trees.tokens[:, 1:], tree_mask=trees.mask)
        if not picking:
            carry = Carry(backend, plan.entries, features)
            return outcome_type(report=Report(buffers, (forward,)), carry=carry, prompt_logprobs=scores)

        counts = trees.counts if trees else [1] * len(picking)
        samples = self._sampler.sample(logits, picking, counts, inputs.uncommitted)
        lengths, paths, tokens = (
            trees.accept(samples.tokens) if trees else (None, None, samples.tokens[:, None])
        )
        wait = read_back(backend, picking, counts, logits, samples, lengths, paths)
        if trees and lengths is not None and paths is not None and (verified := plan.parts[0].entries):
            if trees.may_branch:
                self._compact(verified, paths[: len(verified)], features)
            if slots := [entry.state.slot for entry in verified if entry.state]:
                # The states were frozen. They take the root too, which `lengths` leaves out.
                self._target.commit(slots, paths[: len(slots)], lengths[: len(slots)] + 1)
        return outcome_type(
            report=Report(buffers, (forward,), samples.seed_keys),
            wait=wait,
            carry=Carry(backend, plan.entries, features, tokens, lengths),
            prompt_logprobs=scores,
        )

    def _forward(self, batch: Batch, contents: Contents) -> tuple[Outputs, Forward]:
        self._target.plan(batch)
        return self._target.run_with_features(batch, contents)

    def _compact(self, entries: Sequence[Entry], paths: Tensor, features: Tensor | None) -> None:
        """Move the accepted nodes' KV to consecutive slots, and their features to consecutive rows."""
        width, depth = max(entry.rows for entry in entries), paths.shape[1] - 1
        for group in (None, *self.capabilities.windows):
            own_slots = (
                pool_slots(e.window_pages[group] if group else e.pages, self._page_size, e.start, e.end)
                for e in entries
            )
            # An empty cell stands for a slot of the reserved page.
            slots = self._backend.upload([row + [0] * (width - len(row)) for row in own_slots])
            self._target.move(
                slots.gather(1, paths[:, 1:]).flatten(), slots[:, 1 : 1 + depth].flatten(), group
            )
        if features is not None:
            levels = [
                (index, first_row, level)
                for index, (entry, first_row) in enumerate(zip(entries, first_rows_of(entries), strict=True))
                for level in range(min(entry.rows, 1 + depth))
            ]
            indices, first_rows, steps = self._backend.upload(levels).T
            features.index_copy_(0, first_rows + steps, features[first_rows + paths[indices, steps]])


def _shapes(**buffers: Tensor | None) -> dict[str, Shape]:
    return {name: tuple(tensor.shape) for name, tensor in buffers.items() if tensor is not None}
