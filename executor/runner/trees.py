"""Draft trees are verified on the device: masks and accepted paths follow from parents, with no host read.

Each request has a row of `width` cells in a grid. Cell 0 is the root, and cell i + 1 is node i.
"""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.drafters.base import Drafts
from phases.plans import Entry, VerifyPlan


@attrs.frozen(eq=False)
class DraftTrees:
    counts: Sequence[int]  # Each request fills this many cells, and each filled cell gets a row of logits.
    filled: Tensor  # [rows] indexes the flattened grid.
    tokens: Tensor  # [requests, width]
    parents: Tensor  # [requests, width] holds cells.
    mask: Tensor  # [requests, width, width]
    depth: int
    may_branch: bool

    @classmethod
    def of(cls, plan: VerifyPlan, entries: Sequence[Entry], backend: Backend) -> "DraftTrees":
        """Lay out the plan's proposal for these entries. One with no draft has only its root."""
        proposal, drafts, nodes = plan.proposal, plan.proposal.handle, plan.runtime_draft_len
        may_branch = isinstance(drafts, Drafts) and drafts.parents is not None
        if isinstance(drafts, Drafts):
            # A request with no nodes borrows a row, and ignores it.
            row_of = {request: row for row, request in enumerate(proposal.counts)}
            rows = backend.upload([row_of.get(entry.request, 0) for entry in entries])
            tokens = torch.as_tensor(drafts.tokens)[rows, :nodes]
            if may_branch:
                parents = torch.as_tensor(drafts.parents)[rows, :nodes]
            else:
                parents = torch.arange(-1, nodes - 1, device=backend.device).expand_as(tokens)
        else:
            tokens = parents = torch.zeros(len(entries), nodes, dtype=torch.int64, device=backend.device)

        verified = {entry.request: entry.rows for entry in plan.entries}
        counts = [verified.get(entry.request, 1) for entry in entries]
        roots = backend.upload([entry.tokens[-1] for entry in entries])[:, None]
        depth, parents = min(plan.max_draft_len, nodes), parent_cells(parents)
        return cls(
            counts=counts,
            filled=backend.upload(first_cells(range(len(entries)), counts, 1 + nodes)),
            tokens=torch.cat([roots, tokens], 1),
            parents=parents,
            mask=ancestry(parents, depth),
            depth=depth,
            may_branch=may_branch,
        )

    def accept(self, picked: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the lengths and cells of `accepted_paths`, and their picks. `picked` is [rows]."""
        picks = torch.full_like(self.tokens, -1).put_(self.filled, picked)
        lengths, paths = accepted_paths(self.tokens, picks, self.parents, self.mask, self.depth)
        return lengths, paths, picks.gather(1, paths).clamp_(min=0)


def first_cells(rows: Sequence[int], counts: Sequence[int], width: int) -> list[int]:
    """Return the flat indices of the first `counts[i]` cells in row `rows[i]` of a grid."""
    return [row * width + cell for row, count in zip(rows, counts, strict=True) for cell in range(count)]


def parent_cells(parents: Tensor) -> Tensor:
    """Turn [requests, nodes] parent nodes into [requests, width] cells. The root is its own parent."""
    return torch.nn.functional.pad(parents + 1, (1, 0))


def ancestry(parents: Tensor, depth: int) -> Tensor:
    """Each cell sees itself and its ancestors. One that lies deeper than `depth` misses the root."""
    requests, width = parents.shape
    climbed = [torch.arange(width, device=parents.device).expand(requests, width)]
    for _ in range(depth):
        climbed.append(parents.gather(1, climbed[-1]))
    mask = torch.zeros(requests, width, width, dtype=torch.bool, device=parents.device)
    return mask.scatter_(2, torch.stack(climbed, 2), True)


def accepted_paths(
    tokens: Tensor, picks: Tensor, parents: Tensor, mask: Tensor, depth: int
) -> tuple[Tensor, Tensor]:
    """Find each request's longest path whose every token is the target's pick at its parent.

    `tokens`, `picks` and `parents` are [requests, width], and an empty cell has a pick of -1. The results are
    the [requests] numbers of accepted nodes, and the [requests, 1 + depth] cells on the paths, root first.
    Past the end of a path, column j holds j.
    """
    wrong = (tokens != picks.gather(1, parents)) | (picks < 0)
    reached = mask[:, :, 0] & ~(mask[:, :, 1:] & wrong[:, None, 1:]).any(2)
    cells, tip = (mask.sum(2) * reached).max(1)
    on_path = mask.gather(1, tip[:, None, None].expand(-1, 1, mask.shape[2]))[:, 0]
    path = (~on_path).argsort(dim=1, stable=True)[:, : 1 + depth]
    columns = torch.arange(path.shape[1], device=path.device)
    return cells - 1, torch.where(columns < cells[:, None], path, columns)
