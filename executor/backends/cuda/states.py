"""Holds the recurrent states and the inputs that frozen ones keep. It never reads the device in a forward."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.base import Pools
from executor.backends.batch import Continuation
from executor.backends.cuda import convolution, delta_kernels, delta_rule
from executor.backends.cuda.gpu import Gpu
from executor.backends.cuda.kernels import DTYPE
from executor.backends.cuda.spans import Branches, Spans
from executor.backends.reference.activations import activate
from executor.models.description import Description
from executor.models.operations import Convolve, DeltaRule, Recurrence
from executor.models.weights import Weight

PASS_BYTES = 128 << 20  # A commit or a copy takes layers together until their states come to this.


@attrs.frozen(eq=False)
class _Stack:
    """Layers of one kind and size lie together, so that a commit or a copy takes few launches."""

    first: Recurrence
    states: Tensor  # [layers, slots, ...]
    kept: Tensor  # [layers, slots, columns, inputs]. The delta rule's are prepared.

    def passes(self, slots: int) -> Iterator[tuple[Tensor, Tensor]]:
        layers = max(1, PASS_BYTES // max(1, slots * self.states[0, 0].nbytes))
        return zip(self.states.split(layers), self.kept.split(layers), strict=True)


class States:
    def __init__(
        self, description: Description, weights: Mapping[Weight, Tensor], pools: Pools, gpu: Gpu
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=gpu.device)

        self._weights, self._gpu, slots, columns = weights, gpu, pools.state_slots, pools.kept_columns
        alike = defaultdict[object, list[Recurrence]](list)
        for own in description.recurrences:
            alike[own.state_shape, own.input_size, isinstance(own, DeltaRule) and own.tiled].append(own)
        self._stacks: list[_Stack] = []
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        for layers in alike.values():
            first, shape = layers[0], layers[0].state_shape
            if isinstance(first, DeltaRule):
                shape = first.value_heads, first.value_dim, first.key_dim
            states, kept = (
                zeros(len(layers), slots, *shape),
                zeros(len(layers), slots, columns, first.input_size),
            )
            self._stacks.append(_Stack(first, states, kept))
            self._layers |= {own.state: (states[index], kept[index]) for index, own in enumerate(layers)}
        self.ancestry = zeros(slots, columns, columns, dtype=torch.bool)
        # The host counts each slot's tokens. A commit's lengths are added once they have been downloaded.
        self._lengths = [0] * slots
        self._downloads: list[tuple[Sequence[int], Tensor, Callable[[], None]]] = []

    def empty(self, slots: Sequence[int]) -> None:
        if slots:
            on_device = self._upload(slots)
            for stack in self._stacks:
                stack.states.index_fill_(1, on_device, 0)

    def count(self, uses: Sequence[Continuation]) -> tuple[int, ...]:
        """Gives what the slots covered before a forward. It follows the launch, since it may have to wait."""
        self._count_commits()
        covered = tuple(self._lengths[use.slot] if use.start else 0 for use in uses)
        for use, length in zip(uses, covered, strict=True):
            self._lengths[use.slot] = length + use.advance
        return covered

    def forward(self, recurrence: Recurrence, rows: Spans | Branches, x: Tensor, is_padded: bool) -> Tensor:
        if isinstance(recurrence, DeltaRule):
            return self._delta_rule(recurrence, rows, x, is_padded).to(DTYPE)
        x[:, : recurrence.input_size] = self._convolve(
            recurrence, rows, x[:, : recurrence.input_size].float()
        )
        return x

    def commit(self, slots: Sequence[int], paths: Tensor, lengths: Tensor) -> None:
        if not paths.numel():
            return
        (copy,), wait = self._gpu.download([lengths])
        self._downloads.append((tuple(slots), copy, wait))
        on_device, depth = self._upload(slots), paths.shape[1]
        # A path may hold anything beyond its length.
        paths = paths.where(torch.arange(depth, device=paths.device) < lengths[:, None], 0)
        for stack in self._stacks:
            for states, kept in stack.passes(len(slots)):
                # Each layer of each request counts as a request.
                layers = torch.arange(len(states), device=paths.device)
                x = kept[:, on_device[:, None], paths].flatten(0, 2)
                rows = torch.arange(len(x), device=paths.device)
                every_slot = (layers[:, None] * states.shape[1] + on_device).flatten()
                spans = Spans(rows // depth, every_slot, rows[::depth], lengths.repeat(len(states)), depth)
                if isinstance(stack.first, DeltaRule):
                    delta_rule.advance(stack.first, states.flatten(0, 1), spans, x)
                else:
                    convolution.advance(states.flatten(0, 1), spans, x)

    def copy(self, source: Sequence[int], destination: Sequence[int]) -> None:
        from_slots, to_slots = self._upload(source), self._upload(destination)
        for stack in self._stacks:
            for states, _ in stack.passes(len(source)):
                states.index_copy_(1, to_slots, states.index_select(1, from_slots))
        self._count_commits()
        for slot, length in zip(destination, [self._lengths[slot] for slot in source], strict=True):
            self._lengths[slot] = length

    def _convolve(self, convolve: Convolve, rows: Spans | Branches, x: Tensor) -> Tensor:
        states, _ = self._layers[convolve.state]
        if isinstance(rows, Branches):
            inputs, places = convolution.branch(states, rows, self._keep(convolve, rows, x))
        else:
            inputs, places = convolution.advance(states, rows, x)
        return activate(
            convolve.activation, convolution.convolve(inputs, places, self._weights[convolve.weight])
        )

    def _delta_rule(self, rule: DeltaRule, rows: Spans | Branches, x: Tensor, is_padded: bool) -> Tensor:
        (states, _), gpu = self._layers[rule.state], self._gpu.capability
        weights = self._weights[rule.log_rates], self._weights[rule.time_biases]
        if isinstance(rows, Spans) and rows.width == 1 and delta_kernels.can_decode(rule, gpu):
            return delta_kernels.decode(rule, states, rows, x, *weights)
        x = delta_rule.prepared(rule, x, *weights)
        if isinstance(rows, Branches):
            return delta_rule.branch(rule, states, rows, self._keep(rule, rows, x))
        if not is_padded and delta_kernels.can_prefill(rule, gpu):
            return delta_kernels.prefill(rule, states, rows, x)
        return delta_rule.advance(rule, states, rows, x)

    def _keep(self, recurrence: Recurrence, branches: Branches, x: Tensor) -> Tensor:
        """Gives each request's kept inputs, with `x`. Columns that another request left may hold NaN."""
        _, kept = self._layers[recurrence.state]
        kept[branches.row_slots, branches.columns] = x
        return kept[branches.slots].where(branches.ancestors.any(2, keepdim=True), 0)

    def _count_commits(self) -> None:
        for slots, lengths, wait in self._downloads:
            wait()
            for slot, length in zip(slots, lengths.tolist(), strict=True):
                self._lengths[slot] += length
        self._downloads.clear()

    def _upload(self, slots: Sequence[int]) -> Tensor:
        return self._gpu.pinned(slots, torch.int64).to(self._gpu.device, non_blocking=True)
