"""Gemma 4's assistant drafts from the target's newest feature and the target's KV, and has no KV itself."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from executor.backends.base import Contents, Model
from executor.backends.batch import Batch
from executor.drafters.base import Backlog, Drafts
from executor.drafters.frontier import Frontier, level_batch
from executor.drafters.neural import NeuralDrafter
from executor.models.head import HeadWeights
from executor.models.heads.assistant import TOKEN_ORDER, AssistantConfig
from executor.sampling.sampler import Sampler
from phases.contract.reports import Forward
from phases.errors import InvalidInputError
from phases.plans import DraftExtendPlan, DraftPlan


class AssistantDrafter(NeuralDrafter):
    """Its first forward waits for `DRAFT`, since under overlap only then is the length of the KV known."""

    name = "assistant"

    def __init__(self, model: Model[Any], weights: HeadWeights, sampler: Sampler) -> None:
        super().__init__(model, sampler)
        self.capabilities = attrs.evolve(self.capabilities, reads_target_kv=True, state_in_pages=False)
        assert isinstance(weights.config, AssistantConfig)
        self._config = config = weights.config
        self._features: dict[int, Tensor] = {}
        self._clusters = None  # [clusters, tokens in each]
        if config.clusters:
            order = weights.tensor(TOKEN_ORDER).long()
            if not order.sort().values.equal(torch.arange(len(order))):
                raise InvalidInputError(f"the assistant's {TOKEN_ORDER} must list each token once")
            self._clusters = order.view(config.clusters, -1).to(sampler.backend.device)

    def catch_up(self, plan: DraftExtendPlan, backlog: Backlog) -> Sequence[Forward]:
        assert backlog.features is not None
        newest = backlog.features.index_select(0, backlog.last_rows)
        self._features.update(zip((entry.request for entry in plan.entries), newest, strict=True))
        return ()

    def propose(self, plan: DraftPlan) -> Drafts:
        tokens = self._sampler.backend.upload([entry.tokens[-1] for entry in plan.entries])
        features = torch.stack([self._features.pop(entry.request) for entry in plan.entries])
        batch = level_batch(plan, 0, range(plan.batch), [1] * plan.batch, [0] * plan.batch, tree=False)
        roots, forward = self.forward(batch, tokens, features, None, None)
        # It needs no scratch KV, but a dynamic tree counts the nodes that it may expand by those slots.
        orders = (attrs.evolve(order, scratch=plan.shape.scratch_slots(order.nodes)) for order in plan.orders)
        drafts = self.grow(attrs.evolve(plan, orders=tuple(orders)), roots)
        return attrs.evolve(drafts, forwards=[forward, *drafts.forwards])

    def forward(
        self,
        batch: Batch,
        tokens: Tensor,
        states: Tensor | None,
        mask: Tensor | None,
        logit_rows: Tensor | None,
    ) -> tuple[Frontier, Forward]:
        """A node sees no other node, so the mask has nothing to say."""
        self._model.plan(batch := _row_by_row(batch))
        (logits, outputs), forward = self._model.run_with_features(
            batch, Contents(tokens, None, None, states)
        )
        assert outputs is not None
        states, scores = outputs.tensor_split([self._config.target_hidden_size], 1)
        if self._clusters is not None:
            chosen = self._clusters[scores.topk(self._config.top_clusters).indices].flatten(1)
            logits = torch.full_like(logits, -torch.inf).scatter_(1, chosen, logits.gather(1, chosen))
        return Frontier(logits, states), forward

    def release(self, request: int) -> None:
        self._features.pop(request, None)


def _row_by_row(batch: Batch) -> Batch:
    """Each row sees what the target's newest KV saw, and takes the root's position, just after that."""
    cached = batch.tree_starts or [kv_len - batch.level for kv_len in batch.kv_lens]
    owners = [owner for owner, rows in enumerate(batch.rows) for _ in range(rows)]
    kv_lens = tuple(cached[owner] for owner in owners)
    return attrs.evolve(
        batch,
        rows=(1,) * len(owners),
        kv_lens=kv_lens,
        pages=tuple(batch.pages[owner] for owner in owners),
        window_pages={window: tuple(own[i] for i in owners) for window, own in batch.window_pages.items()},
        tree_starts=None,
        positions=kv_lens,
    )
