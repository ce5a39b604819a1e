"""A model as a list of operations, which every back end interprets.

The operations act on two registers, each [rows, width]: `x`, the working value, and `residual`.
"""

import functools
from typing import Protocol

import attrs
from torch import Tensor

from phases.reports import AttentionSettings


@attrs.frozen
class Weight:
    """A tensor of the checkpoint."""

    name: str
    shape: tuple[int, ...]


class WeightSource(Protocol):
    def read(self, weight: Weight) -> Tensor:
        """The tensor in its stored dtype. Back ends read one at a time and keep only their own form."""


@attrs.frozen
class Embed:
    """x = table[tokens]; residual = 0."""

    table: Weight  # [vocab, hidden]


@attrs.frozen
class AddNorm:
    """residual += x; x = rmsnorm(residual) * weight."""

    weight: Weight  # [hidden]
    eps: float


@attrs.frozen
class Linear:
    """x = x @ concat(weights).T. A tied output head names the embedding's table, which is held once."""

    weights: tuple[Weight, ...]  # Each [outputs, inputs].


@attrs.frozen
class Attend:
    """x is [queries | keys | values]: rotate, append to the layer's KV pages, attend."""

    layer: int
    settings: AttentionSettings


@attrs.frozen
class SiluGate:
    """x = silu(first half) * second half."""


@attrs.frozen
class KeepWanted:
    """x = x[wanted rows], so that the output head skips the rest."""


Operation = Embed | AddNorm | Linear | Attend | SiluGate | KeepWanted


@attrs.frozen
class Description:
    operations: tuple[Operation, ...]
    vocab_size: int
    max_context: int
    heads: int
    kv_heads: int
    head_dim: int
    # [head_dim / 2] radians per position; dimension i turns with dimension i + head_dim / 2.
    rope_frequencies: tuple[float, ...]

    @functools.cached_property
    def layers(self) -> int:
        return sum(isinstance(operation, Attend) for operation in self.operations)

    @functools.cached_property
    def attention_groups(self) -> tuple[AttentionSettings, ...]:
        """The distinct settings among the layers. Each needs a plan of its own."""
        return tuple(dict.fromkeys(op.settings for op in self.operations if isinstance(op, Attend)))

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        found: list[Weight] = []
        for operation in self.operations:
            match operation:
                case Embed(weight) | AddNorm(weight):
                    found.append(weight)
                case Linear(weights):
                    found.extend(weights)
        return tuple(dict.fromkeys(found))

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim
