"""The index tensors that grow a batch of drafts level by level. They depend on shape and budgets alone."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.base import Backend
from phases.shapes import ROOT, DraftShape, tree_mask


@attrs.frozen(eq=False)
class Level:
    """The nodes of one depth that have children, as rows. Cells index the flat [batch, budget] tokens."""

    members: tuple[int, ...]  # The entries that have rows.
    counts: tuple[int, ...]  # Rows for each of them.
    earlier: int  # Scratch slots that each filled at the levels above.
    member_rows: Tensor  # `members`, on the device.
    own_cells: Tensor  # [rows]
    lineage: Tensor  # [rows, budget] bool: the row's node and its ancestors.
    scratch_mask: Tensor | None  # [rows, scratch slots] bool: the same, by slot. None for a chain.
    candidates: int
    child_cells: Tensor  # [children]
    child_sources: Tensor  # [children] into the flat [rows, candidates] picks.


def levels(shape: DraftShape, budgets: Sequence[int], backend: Backend) -> list[Level]:
    """The first level has the roots, whose logits come from draft-extend; each later one is a forward."""
    budget = max(budgets)
    widest, cuts = shape.first(budget), [shape.first(nodes) for nodes in budgets]
    sees = [row[1:] for row in tree_mask(widest.parents)]
    scratch: list[int] = []  # The node in each slot. A cut shape's are the first of the widest one's.
    built = []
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
                lineage=backend.upload([sees[1 + node] for _, node in rows], torch.bool),
                scratch_mask=None if shape.is_chain else backend.upload(by_slot, torch.bool),
                candidates=candidates,
                child_cells=backend.upload([cell for _, cell, _ in children]),
                child_sources=backend.upload([row * candidates + rank for row, _, rank in children]),
            )
        )
    return built


def cached_nodes(shape: DraftShape) -> int:
    """How many of the first nodes form a chain and get drafter KV, which then lies in its final slots."""
    for depth, frontier in enumerate(shape.frontiers):
        if frontier[0] != depth:
            return depth
    return len(shape.frontiers)
