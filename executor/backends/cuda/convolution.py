"""Finds the inputs under each tap of a causal convolution. A state is the inputs of the latest tokens."""

import torch
from torch import Tensor

from executor.backends.cuda.spans import Branches, Spans


def advance(states: Tensor, spans: Spans, x: Tensor) -> tuple[Tensor, Tensor]:
    """Updates `states`, [slots, taps - 1, channels]. Gives inputs, and [rows, taps] indices into them."""
    requests, past = len(spans.slots), states.shape[1]
    inputs = torch.cat([states[spans.slots].flatten(0, 1), x])

    def latest(owners: Tensor, ends: Tensor, count: int) -> Tensor:
        """Offsets below 0 lie in the state. Clamping affects only filler rows."""
        offsets = ends[:, None] + torch.arange(-count, 0, device=x.device)
        in_state = (owners[:, None] + 1) * past + offsets
        in_rows = requests * past + spans.firsts[owners][:, None] + offsets
        return in_state.where(offsets < 0, in_rows).clamp_(0, len(inputs) - 1)

    states[spans.slots] = inputs[latest(torch.arange(requests, device=x.device), spans.counts, past)]
    return inputs, latest(spans.owners, spans.offsets() + 1, past + 1)


def branch(states: Tensor, branches: Branches, kept: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the same for rows of frozen states, from the requests' kept [requests, columns, channels]."""
    past, owners = states.shape[1], branches.owners
    inputs = torch.cat([states[branches.slots], kept], 1)
    seen = torch.nn.functional.pad(branches.ancestors[owners, branches.columns], (past, 0), value=True)
    # A stable sort puts the places that a row sees last, in their order.
    places = seen.to(torch.uint8).argsort(dim=1, stable=True)[:, -1 - past :]
    return inputs.flatten(0, 1), owners[:, None] * inputs.shape[1] + places


def convolve(inputs: Tensor, places: Tensor, weight: Tensor) -> Tensor:
    return (inputs[places] * weight.flatten(1).T).sum(1)


def convolve_block(weight: Tensor, side: int, by_group: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """See `ConvolveBlock`. `offsets` has each row's place in its request, as [rows]."""
    sides, taps, _ = weight.shape
    by_group = by_group.unflatten(1, (sides, taps, -1, 1))[:, side]  # [rows, taps, groups, 1]
    kernels = (weight[side].view(taps, by_group.shape[2], -1).float() + by_group).flatten(2)
    total = kernels[:, 0] * x
    for tap in range(1, taps):
        total.addcmul_(kernels[:, tap], x.roll(tap, 0).where(offsets[:, None] >= tap, 0))
    return total.to(x.dtype)
