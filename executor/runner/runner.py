"""The executor: one method for each phase, the same on every back end."""

import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from executor.backends.base import Contents, Model, Outputs
from executor.backends.batch import Batch, pool_slots
from executor.drafters.base import Backlog, Drafter
from executor.drafters.proposals import Proposed, to_proposal
from executor.runner import trees
from executor.runner.readback import read_back
from executor.sampling.rows import Uncommitted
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
    Phase,
    Proposal,
    Report,
    SeedKey,
    VerifyOutcome,
    VerifyPlan,
)
from phases.contract.kernels import Kernel
from phases.plans import Handle, Plan


@attrs.frozen(eq=False)
class Carry:
    """What a target forward leaves on the device for the next step, maybe before the host has read it."""

    entries: Sequence[Entry]
    features: Tensor | None  # [rows, feature_size]
    # [batch, 1 + depth], after a round; past a request's accepted path, valid ids of no meaning.
    tokens: Tensor | None = None
    accepted: trees.Accepted | None = None  # After `VERIFY`.

    @property
    def rows(self) -> Mapping[int, int]:
        return {entry.request: row for row, entry in enumerate(self.entries)}


class Runner:
    always_masks = False  # Or else a batch of chains is verified causally.

    def __init__(
        self,
        target: Model[Any],
        drafter: Drafter | None,
        sampler: Sampler,
        page_size: int,
        drafter_kernels: Iterable[Kernel] = (),
    ) -> None:
        self._target, self._drafter, self._sampler = target, drafter, sampler
        self._backend, self.constraints = sampler.backend, sampler.constraints
        self._page_size = page_size
        self.capabilities = Capabilities(
            vocab_size=target.description.vocab_size,
            drafter=None if drafter is None else drafter.capabilities,
            kernels=tuple(dict.fromkeys([*target.kernels.values(), *drafter_kernels])),
            weight_layout=target.kernels[Phase.EXTEND].layout,
        )

    def idle(self, plan: IdlePlan) -> IdleOutcome:
        return IdleOutcome()

    def extend(self, plan: ExtendPlan) -> ExtendOutcome:
        if not plan.entries:
            return ExtendOutcome()
        tokens, picking = self._committed_tokens(plan), plan.picking
        last_rows = dict(zip((entry.request for entry in plan.entries), _last_rows(plan), strict=True))
        logit_rows = self._backend.upload([last_rows[entry.request] for entry in picking])
        (logits, features), forward = self._forward(Batch.of(plan), tokens, logit_rows=logit_rows)
        report = _report([forward], picking, tokens=tokens, logits=logits, features=features)
        carry = Carry(plan.entries, features)
        if not picking:
            return ExtendOutcome(report=report, carry=carry)
        ones = [1] * len(picking)
        picked, failures = self._pick(logits, picking, ones, None)
        wait = read_back(self._backend, picking, ones, logits, picked, failures)
        return ExtendOutcome(report=report, wait=wait, carry=carry)

    def decode(self, plan: DecodePlan) -> DecodeOutcome:
        if not plan.entries:
            return DecodeOutcome()
        entries, ones = plan.entries, [1] * plan.batch
        if entries[0].tokens_in_flight:
            tokens = self._carried_tokens(plan, plan.carry)
            uncommitted = Uncommitted(tokens[:, None], torch.ones_like(tokens[:, None], dtype=torch.bool))
        else:
            tokens, uncommitted = self._committed_tokens(plan), None
        (logits, features), forward = self._forward(Batch.of(plan), tokens)
        picked, failures = self._pick(logits, entries, ones, uncommitted)
        return DecodeOutcome(
            report=_report(
                [forward], entries, uncommitted is not None, tokens=tokens, logits=logits, features=features
            ),
            wait=read_back(self._backend, entries, ones, logits, picked, failures),
            carry=Carry(entries, features, picked[:, None]),
        )

    def draft(self, plan: DraftPlan) -> DraftOutcome:
        if self._drafter is None or not plan.entries:
            return DraftOutcome(proposal=Proposal({}))
        drafts = self._drafter.propose(plan)
        proposal = to_proposal(drafts, plan, self._backend, self._drafter)
        proposed = proposal.handle
        assert isinstance(proposed, Proposed)
        report = _report(drafts.forwards, (), draft_tokens=proposed.tokens, parents=proposed.parents)
        return DraftOutcome(report=report, proposal=proposal)

    def verify(self, plan: VerifyPlan) -> VerifyOutcome:
        if not plan.entries:
            return VerifyOutcome()
        entries, width, depth = plan.entries, plan.width, min(plan.max_draft_len, plan.runtime_draft_len)
        drafts, parents, may_branch = self._proposed(plan)
        roots = self._backend.upload([[entry.tokens[-1]] for entry in entries])
        grid, above = torch.cat([roots, drafts], 1), trees.parent_cells(parents)
        mask = trees.ancestry(above, depth)

        # Requests with fewer nodes leave cells of the grid empty, and those get no rows.
        masked = may_branch or self.always_masks
        batch = Batch.of(plan, tree=masked)
        cells = self._cells(range(plan.batch), batch.rows, width)
        tokens, row_mask = grid.flatten()[cells], mask.flatten(0, 1)[cells]
        (logits, features), forward = self._forward(batch, tokens, mask=row_mask if masked else None)
        picked, failures = self._pick(logits, entries, batch.rows, Uncommitted(drafts, row_mask[:, 1:]))

        picks = torch.full_like(grid, -1).put_(cells, picked)
        accepted = trees.accept(grid, picks, above, mask, depth)
        wait = read_back(self._backend, entries, batch.rows, logits, picked, failures, accepted)
        if may_branch:
            self._move_path(plan, accepted)
        buffers = {"draft_tokens": drafts, "tree_mask": mask, "tokens": tokens, "logits": logits}
        return VerifyOutcome(
            report=_report([forward], entries, unread=False, features=features, **buffers),
            wait=wait,
            carry=Carry(entries, features, picks.gather(1, accepted.rows).clamp_(min=0), accepted),
        )

    def draft_extend(self, plan: DraftExtendPlan) -> DraftExtendOutcome:
        if self._drafter is None or not plan.entries:
            return DraftExtendOutcome()
        last_rows = _last_rows(plan)
        features = self._carried_features(plan, plan.carry) if plan.feature_size else None
        if plan.entries[0].tokens_in_flight:
            carry = plan.carry
            assert isinstance(carry, Carry)
            assert carry.accepted is not None
            rows, pairs = carry.rows, zip(plan.entries, last_rows, strict=True)
            sources, firsts = self._backend.upload(
                [(rows[e.request], last + 1 - e.rows) for e, last in pairs]
            ).T
            backlog = Backlog(
                self._carried_tokens(plan, carry), firsts + carry.accepted.lengths[sources], features
            )
        else:
            backlog = Backlog(self._committed_tokens(plan), self._backend.upload(last_rows), features)
        forwards = self._drafter.catch_up(plan, backlog)
        return DraftExtendOutcome(
            report=_report(forwards or (), (), tokens=backlog.tokens, features=features)
        )

    def release(self, request: int) -> None:
        self._sampler.release(request)
        try:
            if self._drafter is not None:
                self._drafter.release(request)
        except Exception as error:  # A user's drafter must not cost another request its step.
            logging.getLogger("specphase").warning("the drafter failed to release a request: %r", error)

    def _forward(
        self, batch: Batch, tokens: Tensor, mask: Tensor | None = None, logit_rows: Tensor | None = None
    ) -> tuple[Outputs, Forward]:
        self._target.plan(batch)
        return self._target.run_with_features(batch, Contents(tokens, mask, logit_rows, None))

    def _pick(
        self, logits: Tensor, entries: Sequence[Entry], counts: Sequence[int], uncommitted: Uncommitted | None
    ) -> tuple[Tensor, Mapping[int, str]]:
        failures: dict[int, str] = {}
        return self._sampler.choose(logits, entries, counts, uncommitted, failures=failures)[:, 0], failures

    def _committed_tokens(self, plan: Plan) -> Tensor:
        return self._backend.upload([token for e in plan.entries for token in e.tokens[e.start : e.end]])

    def _carried_tokens(self, plan: Plan, carry: Handle) -> Tensor:
        assert isinstance(carry, Carry)
        assert carry.tokens is not None
        rows = carry.rows
        sources, counts = [rows[e.request] for e in plan.entries], [e.rows for e in plan.entries]
        return carry.tokens.take(self._cells(sources, counts, carry.tokens.shape[1]))

    def _carried_features(self, plan: Plan, carry: Handle) -> Tensor:
        """For each row's token, the feature of the position before it."""
        assert isinstance(carry, Carry)
        assert carry.features is not None
        rows, firsts = carry.rows, list(itertools.accumulate((e.rows for e in carry.entries), initial=0))
        logit_rows = []
        for entry in plan.entries:
            source = rows[entry.request]
            skipped = entry.start - 1 - carry.entries[source].start
            logit_rows += [(source, firsts[source], skipped + row) for row in range(entry.rows)]
        sources, first_rows, steps = self._backend.upload(logit_rows).T
        offsets = steps if carry.accepted is None else carry.accepted.rows[sources, steps]
        return carry.features.index_select(0, first_rows + offsets)

    def _cells(self, rows: Sequence[int], counts: Sequence[int], width: int) -> Tensor:
        """Flat indices of the first `counts[i]` cells in row `rows[i]` of a grid."""
        pairs = zip(rows, counts, strict=True)
        return self._backend.upload([row * width + cell for row, count in pairs for cell in range(count)])

    def _proposed(self, plan: VerifyPlan) -> tuple[Tensor, Tensor, bool]:
        """Tokens and parents in the planned shape. A request with no nodes borrows a row that it ignores."""
        proposed, shape = plan.proposal.handle, plan.buffer_shapes["draft_tokens"]
        if not isinstance(proposed, Proposed):  # Only other ranks drafted.
            nothing = torch.zeros(shape, dtype=torch.int64, device=self._backend.device)
            return nothing, nothing, False
        rows = self._backend.upload([proposed.rows.get(entry.request, 0) for entry in plan.entries])
        return proposed.tokens[rows, : shape[1]], proposed.parents[rows, : shape[1]], proposed.may_branch

    def _move_path(self, plan: VerifyPlan, accepted: trees.Accepted) -> None:
        """Put the accepted nodes' KV into consecutive slots. Empty cells stand for the reserved page."""
        own = (pool_slots(entry.pages, self._page_size, entry.start, entry.end) for entry in plan.entries)
        slots = self._backend.upload([row + [0] * (plan.width - len(row)) for row in own])
        destination = slots[:, 1 : accepted.rows.shape[1]]
        self._target.move(slots.gather(1, accepted.rows[:, 1:]).flatten(), destination.flatten())


def _last_rows(plan: Plan) -> list[int]:
    return [end - 1 for end in itertools.accumulate(entry.rows for entry in plan.entries)]


def _report(
    forwards: Sequence[Forward], picking: Sequence[Entry], unread: bool = False, **buffers: Tensor | None
) -> Report:
    return Report(
        buffers={name: tuple(tensor.shape) for name, tensor in buffers.items() if tensor is not None},
        forwards=tuple(forwards),
        seed_keys=tuple(
            SeedKey(e.request, e.seed, len(e.tokens) + unread) for e in picking if not e.params.greedy
        ),
    )
