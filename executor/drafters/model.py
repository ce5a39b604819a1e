"""Drafts with a separate, smaller model that shares the target's tokenizer, sampler and page tables."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from executor.backends.base import Model
from executor.backends.batch import Batch
from executor.drafters.base import Backlog, Drafter, Drafts
from executor.drafters.levels import Level, cached_nodes, levels
from executor.sampling.rows import Tail
from executor.sampling.sampler import Sampler
from phases.plans import DraftExtendPlan, DraftPlan, Entry
from phases.protocol import DrafterCapabilities
from phases.reports import Forward


class ModelDrafter(Drafter):
    def __init__(self, model: Model[Any], sampler: Sampler) -> None:
        self.capabilities = DrafterCapabilities(
            supports_trees=True,
            keeps_state=True,
            supports_overlap=True,
            max_context=model.description.max_context,
        )
        self._model = model
        self._sampler = sampler
        self._next_logits: dict[int, Tensor] = {}  # [vocab] after each request's newest token.
        # Budgets repeat from round to round.
        self._levels = functools.lru_cache(maxsize=32)(functools.partial(levels, backend=sampler.backend))

    def catch_up(self, plan: DraftExtendPlan, backlog: Backlog) -> Sequence[Forward]:
        logits, forward = self._forward(Batch.of(plan), backlog.tokens, wanted=backlog.last_rows)
        self._next_logits.update(zip((entry.request for entry in plan.entries), logits, strict=True))
        return [forward]

    def propose(self, plan: DraftPlan) -> Drafts:
        shape, backend = plan.shape, self._sampler.backend
        tokens = torch.zeros(plan.buffer_shapes["draft_tokens"], dtype=torch.int64, device=backend.device)
        cells = tokens.view(-1)
        logits = torch.stack([self._next_logits.pop(entry.request) for entry in plan.entries])
        forwards = []
        for depth, level in enumerate(self._levels(shape, tuple(entry.rows for entry in plan.entries))):
            entries = [plan.entries[index] for index in level.members]
            if depth:
                batch = _level_batch(plan.phase, entries, level, depth)
                logits, forward = self._forward(batch, cells[level.own_cells], mask=level.scratch_mask)
                forwards.append(forward)
            tail = Tail(tokens if len(entries) == plan.batch else tokens[level.member_rows], level.lineage)
            picks = self._sampler.choose(logits, entries, level.counts, tail, level.candidates)
            cells.index_copy_(0, level.child_cells, picks.flatten()[level.child_sources])
        parents = None if shape.is_chain else backend.upload(shape.parents[: plan.budget]).expand_as(tokens)
        return Drafts(tokens, parents, [cached_nodes(shape.first(e.rows)) for e in plan.entries], forwards)

    def release(self, request: int) -> None:
        self._next_logits.pop(request, None)

    def _forward(
        self, batch: Batch, tokens: Tensor, mask: Tensor | None = None, wanted: Tensor | None = None
    ) -> tuple[Tensor, Forward]:
        """Ids go in and logits come out in the target's vocabulary, which may be padded to another size."""
        vocab_size = self._model.description.vocab_size
        missing = self._sampler.vocab_size - vocab_size
        self._model.plan(batch)
        logits, forward = self._model.run(
            batch, tokens.clamp(max=vocab_size - 1) if missing > 0 else tokens, mask, wanted
        )
        return torch.nn.functional.pad(logits, (0, missing), value=-torch.inf) if missing else logits, forward


def _level_batch(phase: str, entries: Sequence[Entry], level: Level, depth: int) -> Batch:
    starts = tuple(entry.start for entry in entries)
    return Batch(
        phase=phase,
        rows=level.counts,
        kv_lens=tuple(start + level.earlier + rows for start, rows in zip(starts, level.counts, strict=True)),
        pages=tuple(entry.pages for entry in entries),
        tree_starts=None if level.scratch_mask is None else starts,
        level=depth,
    )
