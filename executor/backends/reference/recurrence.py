"""Holds the recurrent states, and takes them through one token at a time."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from executor.backends.base import Pools
from executor.backends.reference.activations import activate
from executor.models.description import Description
from executor.models.operations import L2_EPS, Convolve, DeltaRule, Recurrence
from executor.models.weights import Weight


class States:
    def __init__(
        self, description: Description, weights: Mapping[Weight, Tensor], pools: Pools, device: torch.device
    ) -> None:
        def for_each_slot(*shape: int) -> Tensor:
            return torch.zeros(pools.state_slots, *shape, dtype=torch.float32, device=device)

        self._recurrences, self._weights = description.recurrences, weights
        self._states = [for_each_slot(*own.state_shape) for own in self._recurrences]
        self._kept = [for_each_slot(pools.kept_columns, own.input_size) for own in self._recurrences]
        self._lengths = [0] * pools.state_slots

    def begin(self, slot: int, start: int, advancing_rows: int) -> int:
        """Readies a slot to continue from position `start`, and gives the tokens that it covers."""
        if start == 0:
            self._lengths[slot] = 0
            for states in self._states:
                states[slot] = 0
        covered = self._lengths[slot]
        self._lengths[slot] += advancing_rows
        return covered

    def advance(self, recurrence: Recurrence, slot: int, x: Tensor) -> Tensor:
        states, outputs = self._states[recurrence.state], []
        for inputs in x:
            states[slot], output = self._step(recurrence, states[slot], inputs)
            outputs.append(output)
        return torch.stack(outputs)

    def branch(self, recurrence: Recurrence, slot: int, visible: Tensor, x: Tensor) -> Tensor:
        """Leaves the state frozen. `visible` is [rows, columns] bool, and the rows fill the last columns."""
        kept, outputs = self._kept[recurrence.state][slot], []
        kept[range(visible.shape[1] - len(x), visible.shape[1])] = x
        for path in visible:
            state = self._states[recurrence.state][slot]
            for inputs in kept[: len(path)][path]:
                state, output = self._step(recurrence, state, inputs)
            outputs.append(output)
        return torch.stack(outputs)

    def commit(self, slot: int, path: Tensor) -> None:
        if len(path):
            self._lengths[slot] += len(path)
            for recurrence, kept in zip(self._recurrences, self._kept, strict=True):
                self.advance(recurrence, slot, kept[slot, path])

    def copy(self, source: Sequence[int], destination: Sequence[int]) -> None:
        for states in self._states:
            states[list(destination)] = states[list(source)]
        for slot, length in zip(destination, [self._lengths[slot] for slot in source], strict=True):
            self._lengths[slot] = length

    def _step(self, recurrence: Recurrence, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Gives the state after one more token, and that token's output."""
        if isinstance(recurrence, DeltaRule):
            return self._delta_step(recurrence, state, inputs)
        return self._convolve_step(recurrence, state, inputs)

    def _convolve_step(self, convolve: Convolve, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        taps = torch.cat([state, inputs[None]])  # [taps, channels]
        total = (taps * self._weights[convolve.weight].flatten(1).T).sum(0)
        return taps[1:], activate(convolve.activation, total)

    def _delta_step(self, rule: DeltaRule, state: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        def for_each_value_head(flat: Tensor) -> Tensor:
            heads, sharing = flat.view(rule.key_heads, -1), rule.value_heads // rule.key_heads
            heads = heads * (heads.square().sum(1, keepdim=True) + L2_EPS).rsqrt()
            return heads.repeat(sharing, 1) if rule.tiled else heads.repeat_interleave(sharing, 0)

        queries, keys, values, b, a = inputs.split(list(rule.input_sizes))
        queries, keys = for_each_value_head(queries) * rule.key_dim**-0.5, for_each_value_head(keys)
        time = torch.nn.functional.softplus(a + self._weights[rule.time_biases])
        state = state * (-self._weights[rule.log_rates].exp() * time).exp()[:, None, None]
        surprise = values.view(rule.value_heads, -1) - (keys[:, :, None] * state).sum(1)
        state = state + keys[:, :, None] * (b.sigmoid()[:, None] * surprise)[:, None]
        return state, (queries[:, :, None] * state).sum(1).flatten()
