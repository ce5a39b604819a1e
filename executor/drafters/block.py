"""A block drafter runs its network once in a round, and grows chains and trees from that one block."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from executor.backends.base import Contents, Model
from executor.backends.batch import Batch
from executor.drafters.base import Backlog, Drafts
from executor.drafters.block_heads import ConfidenceHead, transitions_of
from executor.drafters.frontier import Frontier, level_batch
from executor.drafters.neural import NeuralDrafter, backlog_batch
from executor.models.head import HeadWeights
from executor.models.heads.block import BlockConfig
from executor.sampling.sampler import Sampler
from phases.contract.reports import Forward
from phases.plans import DraftExtendPlan, DraftPlan


@attrs.frozen(eq=False)
class _Blocks:
    """Each entry has a run of slots here: the rows of its block that its draft may reach, depth by depth."""

    logits: Tensor  # [slots, draft vocab], or [slots, shortlist]
    shortlists: Tensor | None  # [slots, shortlist] says which columns of the whole logits those are.
    # If a small head reads it, this is [slots + entries, hidden]. The last rows are those of the anchors.
    hidden: Tensor | None
    report: Forward


class BlockDrafter(NeuralDrafter):
    """A node's state is the number of the slot that gave it, followed by the state of the transitions."""

    _blocks: _Blocks  # It lasts for one `propose`.

    def __init__(
        self, model: Model[Any], weights: HeadWeights, sampler: Sampler, windows: Sequence[int] = ()
    ) -> None:
        super().__init__(model, sampler, windows)
        assert isinstance(weights.config, BlockConfig)
        self._config = config = weights.config
        self.name = config.kind
        self.capabilities = attrs.evolve(
            self.capabilities, block_rows=config.block_size, max_depth=config.block_size - config.first_slot
        )
        read = functools.partial(weights.hold, sampler.backend.device)
        self._transitions = transitions_of(config.transitions, read, cheap=model.has_cheap_head)
        self._confidence = config.confidence and ConfidenceHead(config.confidence, read)
        is_whole = weights.token_ids.equal(torch.arange(sampler.vocab_size))
        self._token_ids = None if is_whole else weights.token_ids.to(sampler.backend.device)

    def catch_up(self, plan: DraftExtendPlan, backlog: Backlog) -> Sequence[Forward]:
        """The features only become KV. The newest token waits for `propose`, where it is the anchor."""
        self._model.plan(batch := backlog_batch(plan))
        contents = Contents(backlog.tokens, None, backlog.last_rows[:0], backlog.features)
        return [self._model.run_with_features(batch, contents)[1]]

    def propose(self, plan: DraftPlan) -> Drafts:
        anchors = self._sampler.backend.upload([entry.tokens[-1] for entry in plan.entries])
        self._blocks = self._run_blocks(plan)
        roots = self._children(anchors, self._first_states(plan, anchors))
        # The nodes take no KV, so the scratch slots set them no limit.
        orders = tuple(attrs.evolve(o, scratch=plan.shape.scratch_slots(o.nodes)) for o in plan.orders)
        drafts = self.grow(attrs.evolve(plan, orders=orders), roots)
        drafts = attrs.evolve(drafts, cached=None, forwards=[self._blocks.report])
        del self._blocks
        return drafts

    def forward(
        self,
        batch: Batch,
        tokens: Tensor,
        states: Tensor | None,
        mask: Tensor | None,
        logit_rows: Tensor | None,
    ) -> tuple[Frontier, Forward]:
        """The network has run already."""
        assert states is not None
        return self._children(tokens, states), self._blocks.report

    def _run_blocks(self, plan: DraftPlan) -> _Blocks:
        """Each row sees the later ones, so a whole block runs however little of it is drafted."""
        backend, config = self._sampler.backend, self._config
        rows = [min(config.block_size, 1 + order.scratch) for order in plan.orders]
        tokens, anchor_rows, slot_rows = list[int](), list[int](), list[int]()
        for entry, order, count in zip(plan.entries, plan.orders, rows, strict=True):
            anchor_rows.append(len(tokens))
            slot_rows += (len(tokens) + config.first_slot + slot for slot in range(order.depth))
            tokens += [entry.tokens[-1], *[config.mask_token] * (count - 1)]
        contents = Contents(backend.upload(tokens), None, backend.upload(slot_rows), None)
        self._model.plan(batch := level_batch(plan, 1, range(plan.batch), rows, rows, tree=False))
        (logits, hidden), report = self._model.run_with_features(batch, contents)

        shortlists = None
        if self._transitions and self._transitions.shortlist:
            shortlists = backend.choose(logits, None, self._transitions.shortlist)
            logits = logits.gather(1, shortlists)
        if hidden is not None:
            hidden = hidden[backend.upload(slot_rows + anchor_rows)].float()
        return _Blocks(logits, shortlists, hidden, report)

    def _first_states(self, plan: DraftPlan, anchors: Tensor) -> Tensor:
        transitions, hidden = self._transitions, self._blocks.hidden
        firsts = itertools.accumulate((order.depth for order in plan.orders[:-1]), initial=0)
        slots = self._sampler.backend.upload([[first - 1] for first in firsts], torch.float32)
        state = slots.new_zeros(plan.batch, transitions.state_size if transitions else 0)
        # Training takes a state through every row of the block, even if the first one drafts nothing.
        if transitions and transitions.state_size and self._config.first_slot and hidden is not None:
            _, state = transitions.mix(hidden[-plan.batch :], transitions.embed(anchors), state)
        return torch.cat([slots, state], 1)

    def _children(self, tokens: Tensor, states: Tensor) -> Frontier:
        """Score what may follow these [rows] tokens, whose parents handed on these states."""
        blocks, transitions = self._blocks, self._transitions
        slots, state = states[:, 0].long() + 1, states[:, 1:]
        logits = blocks.logits[slots]
        columns = None if blocks.shortlists is None else blocks.shortlists[slots]
        confidence = None
        if blocks.hidden is not None:
            hidden, previous = blocks.hidden[slots], None
            if transitions:
                previous = transitions.embed(tokens)
                vectors, state = transitions.mix(hidden, previous, state)
                logits += transitions.bias(vectors, columns)
            if self._confidence:
                confidence = self._confidence(hidden, previous)
        states = torch.cat([slots[:, None], state], 1)
        return Frontier(self._over_the_vocabulary(logits, columns), states, confidence)

    def _over_the_vocabulary(self, logits: Tensor, columns: Tensor | None) -> Tensor:
        """Put the logits at the target's token ids. The tokens that have none cannot be drafted."""
        if self._token_ids is not None:
            columns = self._token_ids.expand_as(logits) if columns is None else self._token_ids[columns]
        if columns is None:
            return logits
        return logits.new_full((len(logits), self._sampler.vocab_size), -torch.inf).scatter_(
            1, columns, logits
        )
