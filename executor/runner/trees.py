"""Draft trees on the device: masks and accepted paths, derived from parents with no host read.

Each request has a grid row of `width` cells: cell 0 is the root and cell i + 1 is node i.
"""

import attrs
import torch
from torch import Tensor


@attrs.frozen(eq=False)
class Accepted:
    lengths: Tensor  # [batch] accepted nodes.
    rows: Tensor  # [batch, 1 + depth] cells on the path, root first; past its end, column j holds j.


def parent_cells(parents: Tensor) -> Tensor:
    """[batch, nodes] -> [batch, width]. The root is its own parent."""
    return torch.nn.functional.pad(parents + 1, (1, 0))


def ancestry(above: Tensor, depth: int) -> Tensor:
    """[batch, width, width]: each cell sees itself and its ancestors; one past `depth` misses the root."""
    batch, width = above.shape
    climbed = [torch.arange(width, device=above.device).expand(batch, width)]
    for _ in range(depth):
        climbed.append(above.gather(1, climbed[-1]))
    mask = torch.zeros(batch, width, width, dtype=torch.bool, device=above.device)
    return mask.scatter_(2, torch.stack(climbed, 2), True)


def accept(tokens: Tensor, picks: Tensor, above: Tensor, mask: Tensor, depth: int) -> Accepted:
    """The longest path whose every token is the target's pick at its parent.

    `tokens`, `picks` and `above` are [batch, width]; a cell that holds no node has a pick of -1.
    """
    wrong = (tokens != picks.gather(1, above)) | (picks < 0)
    reached = mask[:, :, 0] & ~(mask[:, :, 1:] & wrong[:, None, 1:]).any(2)
    cells, tip = (mask.sum(2) * reached).max(1)
    on_path = mask.gather(1, tip[:, None, None].expand(-1, 1, mask.shape[2]))[:, 0]
    path = (~on_path).argsort(dim=1, stable=True)[:, : 1 + depth]
    columns = torch.arange(path.shape[1], device=path.device)
    return Accepted(cells - 1, torch.where(columns < cells[:, None], path, columns))
