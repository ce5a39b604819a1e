"""Every drafter with a network catches up in the same way, and grows its trees level by level."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from executor.backends.base import Model
from executor.backends.batch import Batch
from executor.drafters import dynamic_tree, priced_tree, static_tree
from executor.drafters.base import Backlog, Drafter, Drafts
from executor.drafters.frontier import Frontier
from executor.sampling.sampler import Sampler
from phases.contract.reports import Forward
from phases.host.shapes import DynamicTree
from phases.plans import DraftExtendPlan, DraftPlan
from phases.protocol import DrafterCapabilities


class NeuralDrafter(Drafter, ABC):
    """A neural drafter shares the target's sampler and main page tables, and has KV of its own.

    A recurrent one drafts on its frozen state, which only `catch_up` advances.
    """

    def __init__(self, model: Model[Any], sampler: Sampler, windows: Sequence[int] = ()) -> None:
        """The model's `windows` have page groups."""
        description = model.description
        self.capabilities = DrafterCapabilities(
            supports_trees=True,
            keeps_state=True,
            state_in_pages=True,
            supports_overlap=not description.recurrences,
            cuts_by_confidence=not sampler.backend.is_asynchronous,
            feature_size=description.state_size(level=0),
            max_context=description.max_context,
            recurrent=bool(description.recurrences),
            windows=tuple(windows),
        )
        self._model, self._sampler = model, sampler
        # Each request has its root's logits and state here.
        self._roots: dict[int, tuple[Tensor, Tensor | None]] = {}
        # Budgets repeat from round to round.
        levels = functools.partial(static_tree.levels, backend=sampler.backend)
        self._levels = functools.lru_cache(maxsize=32)(levels)

    @abstractmethod
    def forward(
        self,
        batch: Batch,
        tokens: Tensor,
        states: Tensor | None,
        mask: Tensor | None,
        logit_rows: Tensor | None,
    ) -> tuple[Frontier, Forward]:
        """Plan and run one forward, and give the logits of `logit_rows` over the target's vocabulary.

        `states` has a row for each token: the target's features in `DRAFT_EXTEND`, and in `DRAFT` the
        state that this method gave for the token's parent.
        """

    def catch_up(self, plan: DraftExtendPlan, backlog: Backlog) -> Sequence[Forward]:
        self._model.load_and_save_states(plan.entries)
        batch = backlog_batch(plan)
        roots, forward = self.forward(batch, backlog.tokens, backlog.features, None, backlog.last_rows)
        states = [None] * plan.batch if roots.states is None else roots.states
        for entry, logits, state in zip(plan.entries, roots.logits, states, strict=True):
            self._roots[entry.request] = logits, state
        return [forward]

    def propose(self, plan: DraftPlan) -> Drafts:
        logits, states = zip(*(self._roots.pop(entry.request) for entry in plan.entries), strict=True)
        roots = Frontier(torch.stack(logits), None if states[0] is None else torch.stack(states))
        return self.grow(plan, roots)

    def grow(self, plan: DraftPlan, roots: Frontier) -> Drafts:
        if isinstance(plan.shape, DynamicTree):
            grow = priced_tree.grow if plan.orders[0].prices else dynamic_tree.grow
            return grow(plan, plan.shape.top_k, roots, self.forward, self._sampler)
        levels = self._levels(plan.shape, tuple(entry.rows for entry in plan.entries))
        return static_tree.grow(plan, levels, roots, self.forward, self._sampler)

    def release(self, request: int) -> None:
        self._roots.pop(request, None)


def backlog_batch(plan: DraftExtendPlan) -> Batch:
    batch = Batch.of(plan)
    return attrs.evolve(batch, kv_lens=tuple(kv_len - plan.shift for kv_len in batch.kv_lens))
