"""A model as a list of operations, which every back end interprets.

The operations act on two registers, each [rows, width]: `x`, the working value, and `residual`.
A model with taps also gives features, and a draft head takes a second input, the states, beside its tokens.
"""

import enum
import functools
from collections.abc import Collection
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


class Register(enum.Enum):
    X = enum.auto()
    RESIDUAL = enum.auto()


@attrs.frozen
class Tap:
    """features = [features | the register], for every row."""

    source: Register


@attrs.frozen
class Overwrite:
    """The register becomes a copy of the other one."""

    destination: Register


@attrs.frozen
class TakeStates:
    """x = states; residual = 0.

    At a batch's level 0 the states are the target's features, and x = states @ projection.T. Before that
    they are cut into an equal part for each of `norms`, if there are any: part = rmsnorm(part) * norm.
    """

    projection: Weight  # [hidden, the target's feature size]
    norms: tuple[Weight, ...]
    eps: float


@attrs.frozen
class JoinEmbedding:
    """x = [rmsnorm(table[tokens]) * norm | x]."""

    table: Weight  # [the target's vocab, hidden]
    norm: Weight
    eps: float


Operation = (
    Embed | AddNorm | Linear | Attend | SiluGate | KeepWanted | Tap | Overwrite | TakeStates | JoinEmbedding
)


def weight_groups(operation: Operation) -> list[tuple[Weight, ...]]:
    """The operation's tensors. Those of one group are used as one, stacked."""
    match operation:
        case Embed(weight) | AddNorm(weight):
            return [(weight,)]
        case Linear(weights):
            return [weights]
        case TakeStates(projection, norms):
            return [(weight,) for weight in (projection, *norms)]
        case JoinEmbedding(table, norm):
            return [(table,), (norm,)]
    return []


@attrs.frozen
class Description:
    operations: tuple[Operation, ...]
    vocab_size: int  # The width of the logits.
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
        groups = (group for operation in self.operations for group in weight_groups(operation))
        return tuple(dict.fromkeys(weight for group in groups for weight in group))

    @functools.cached_property
    def hidden_size(self) -> int:
        return next(op.weight.shape[0] for op in self.operations if isinstance(op, AddNorm))

    @functools.cached_property
    def feature_size(self) -> int:
        return sum(self.hidden_size for operation in self.operations if isinstance(operation, Tap))

    def state_size(self, level: int) -> int:
        """The width of the states that a forward takes; 0 unless this is a head."""
        first = self.operations[0]
        return first.projection.shape[0 if level else 1] if isinstance(first, TakeStates) else 0

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    def tapped(self, layers: Collection[int]) -> "Description":
        """Gives the residual stream as it enters each of `layers`; the last norm counts as one."""
        entrances = []  # Each layer's first norm, which completes the stream.
        for index, operation in enumerate(self.operations):
            if isinstance(operation, AddNorm):
                norm = index
            elif isinstance(operation, Attend | KeepWanted):
                entrances.append(norm)
        operations = list(self.operations)
        for layer in sorted(layers, reverse=True):
            operations.insert(entrances[layer] + 1, Tap(Register.RESIDUAL))
        return attrs.evolve(self, operations=tuple(operations))
