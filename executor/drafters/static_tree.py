"""Drafts of a fixed shape grow with index tensors that depend on the shape and the budgets alone."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.drafters.base import Drafts
from executor.drafters.frontier import Expand, Frontier, level_batch
from executor.sampling.rows import Uncommitted
from executor.sampling.sampler import Sampler
from phases.host.shapes import ROOT, DraftShape, tree_mask
from phases.plans import DraftPlan


@attrs.frozen(eq=False)
class Level:
    """A level has a row for each parent node of one depth. Cells index the flat [batch, budget] tokens."""

    members: tuple[int, ...]  # These entries have rows.
    counts: tuple[int, ...]  # Each member has this many rows.
    earlier: int  # Each member filled this many scratch slots at the levels above.
    member_rows: Tensor  # It holds `members` on the device.
    own_cells: Tensor  # [rows]
    parent_rows: Tensor  # [rows] indexes the rows of the level above.
    lineage: Tensor  # [rows, budget] marks the row's node and its ancestors.
    scratch_mask: Tensor | None  # [rows, scratch slots] marks the same by slot. A chain has None.
    candidates: int
    child_cells: Tensor  # [children]
    child_sources: Tensor  # [children] indexes the flat [rows, candidates] picks.


def levels(shape: DraftShape, budgets: Sequence[int], backend: Backend) -> list[Level]:
    """The first level has the roots, whose logits come from draft-extend; each later one is a forward."""
    budget = max(budgets)
    widest, cuts = shape.first(budget), [shape.first(nodes) for nodes in budgets]
    sees = [row[1:] for row in tree_mask(widest.parents)]
    scratch: list[int] = []  # It lists each slot's node. A cut shape uses the first of these slots.
    built = []
    above: dict[tuple[int, int], int] = {}
    for depth, frontier in enumerate([(ROOT,), *widest.frontiers]):
        earlier = len(scratch)
        scratch += frontier if depth else ()
        members = [index for index, cut in enumerate(cuts) if cut.max_draft_len > depth]
        own = [cuts[index].frontiers[depth - 1] if depth else frontier for index in members]
        rows = [(index, node) for index, nodes in zip(members, own, strict=True) for node in nodes]
        children = [
            (row, index * budget + child, shape.paths[child][-1])
            for row, (index, node) in enumerate(rows)
            for child, parent in enumerate(cuts[index].parents)
            if parent == node
        ]
        candidates = 1 + max(rank for _, _, rank in children)
        by_slot = [[sees[1 + node][other] for other in scratch] for _, node in rows]
        built.append(
            Level(
                members=tuple(members),
                counts=tuple(map(len, own)),
                earlier=earlier,
                member_rows=backend.upload(members),
                own_cells=backend.upload([index * budget + node for index, node in rows]),
                parent_rows=backend.upload([above[i, shape.parents[n]] for i, n in rows] if depth else []),
                lineage=backend.upload([sees[1 + node] for _, node in rows], torch.bool),
                scratch_mask=None if shape.is_chain else backend.upload(by_slot, torch.bool),
                candidates=candidates,
                child_cells=backend.upload([cell for _, cell, _ in children]),
                child_sources=backend.upload([row * candidates + rank for row, _, rank in children]),
            )
        )
        above = {key: row for row, key in enumerate(rows)}
    return built


def grow(
    plan: DraftPlan, levels: Sequence[Level], frontier: Frontier, expand: Expand, sampler: Sampler
) -> Drafts:
    shape, backend = plan.shape, sampler.backend
    tokens = torch.zeros(plan.buffer_shapes["draft_tokens"], dtype=torch.int64, device=backend.device)
    cells, forwards = tokens.view(-1), []
    for depth, level in enumerate(levels):
        if depth:
            used = [level.earlier + rows for rows in level.counts]
            batch = level_batch(plan, depth, level.members, level.counts, used, tree=not shape.is_chain)
            states = frontier.states_of(level.parent_rows)
            frontier, forward = expand(batch, cells[level.own_cells], states, level.scratch_mask, None)
            forwards.append(forward)
        entries = [plan.entries[index] for index in level.members]
        uncommitted = Uncommitted(
            tokens if len(entries) == plan.batch else tokens[level.member_rows], level.lineage
        )
        picks = sampler.choose(frontier.logits, entries, level.counts, uncommitted, level.candidates)
        cells.index_copy_(0, level.child_cells, picks.flatten()[level.child_sources])
    parents = None if shape.is_chain else backend.upload(shape.parents[: plan.budget]).expand_as(tokens)
    cached = [_cached_nodes(shape.first(entry.rows)) for entry in plan.entries]
    return Drafts(tokens, parents, cached=cached, forwards=forwards)


def _cached_nodes(shape: DraftShape) -> int:
    """Count the first nodes that form a chain and get drafter KV, which then lies in its final slots."""
    for depth, frontier in enumerate(shape.frontiers):
        if frontier[0] != depth:
            return depth
    return len(shape.frontiers)
