"""Rows travel to the ranks that hold their experts, and each expert's own output comes back.

The row's owner then sums them as one process would, so sharding changes no bit.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from executor.models.description import Description
from executor.ranks.group import Group

# It takes a mixture's number, x [picks, hidden] and each pick's expert, and gives [picks, hidden].
RunHeld = Callable[[int, Tensor, Tensor], Tensor]


class Exchange:
    """An exchange serves back ends that can read tensors on the host. No rank has over `capacity` rows."""

    def __init__(self, group: Group, description: Description, run_held: RunHeld) -> None:
        self._group, self._description, self._run_held = group, description, run_held

    def run(self, capacity: int, number: int, x: Tensor, experts: Tensor) -> Tensor:
        """Turn x [rows, hidden] float32 and experts [rows, top_k] into outputs [rows, top_k, hidden]."""
        if self._description.is_divided:
            return self._run_on_same_rows(number, x, experts)
        group, hidden, held = self._group, x.shape[1], len(self._description.mixtures[number].experts)
        own = x.new_full((capacity, hidden + experts.shape[1]), -1)  # No rank holds a filler row's expert.
        own[: len(x)] = torch.cat([x, experts], 1)
        everyone = own.new_empty(group.size * capacity, own.shape[1])
        group.all_gather(everyone, own)

        routed = everyone[:, hidden:].long()
        rows, picks = (routed // held == group.rank).nonzero(as_tuple=True)
        computed = self._run_held(number, everyone[rows, :hidden], routed[rows, picks])

        holders = experts.flatten() // held
        from_each, to_each = (
            ranks.bincount(minlength=group.size).tolist() for ranks in (holders, rows // capacity)
        )
        received = x.new_empty(len(holders), hidden)
        group.all_to_all(received, computed, from_each, to_each)
        return received[holders.argsort(stable=True).argsort()].view(*experts.shape, hidden)

    def _run_on_same_rows(self, number: int, x: Tensor, experts: Tensor) -> Tensor:
        """Every rank has these rows already. The others add zeros to a pick's output, which is exact."""
        held = len(self._description.mixtures[number].experts)
        rows, picks = (experts // held == self._group.rank).nonzero(as_tuple=True)
        outputs = x.new_zeros(*experts.shape, x.shape[1])
        outputs[rows, picks] = self._run_held(number, x[rows], experts[rows, picks])
        self._group.all_reduce(outputs)
        return outputs

    def serve(self, capacity: int) -> None:
        """Run a whole forward's exchanges, for a rank with no rows."""
        for number, mixture in enumerate(self._description.mixtures):
            x = torch.empty(0, self._description.hidden_size, dtype=torch.float32)
            self.run(capacity, number, x, torch.empty(0, mixture.top_k, dtype=torch.int64))
