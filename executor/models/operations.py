"""A model is made of these operations. A back end interprets them, and refuses any that it does not know.

They act on two registers, each [rows, width]: `x`, the working value, and `residual`.
A model with taps also gives features, and a draft head takes a second input, the states, beside its tokens.
"""

import enum
from collections.abc import Iterable

import attrs

from executor.models.weights import Weight
from phases.contract.reports import AttentionSettings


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
class Norm:
    """x = rmsnorm(x) * weight."""

    weight: Weight  # [hidden]
    eps: float


@attrs.frozen
class Linear:
    """x = x @ concat(weights).T. A tied output head names the embedding's table, which is held once."""

    weights: tuple[Weight, ...]  # Each is [outputs, inputs].


@attrs.frozen
class Bias:
    """x += concat(weights)."""

    weights: tuple[Weight, ...]


@attrs.frozen
class Scale:
    """x *= factor."""

    factor: float


@attrs.frozen
class HeadNorm:
    """x is [queries | keys | values]: each head of the first two becomes rmsnorm(head) * its weight."""

    queries: Weight  # [head_dim]
    keys: Weight
    eps: float


@attrs.frozen
class Attend:
    """x is [queries | keys | values]: rotate, append to the layer's KV pages, attend."""

    layer: int
    settings: AttentionSettings
    rotates: bool = True  # Without this, the layer has no position encoding.


@attrs.frozen
class SiluGate:
    """x = silu(first half) * second half."""


@attrs.frozen
class GeluGate:
    """x = gelu(first half) * second half, with the tanh approximation."""


@attrs.frozen
class Expert:
    """An expert computes down @ (silu(gate @ x) * (up @ x))."""

    gate: Weight  # [inner, hidden]
    up: Weight
    down: Weight  # [hidden, inner]


@attrs.frozen
class Mixture:
    """x = the outputs of the router's `top_k` experts, weighted by a softmax and summed in expert order."""

    router: Weight  # [all experts, hidden]
    experts: tuple[Expert, ...]  # This rank holds these, from number `first` on.
    top_k: int
    normalized: bool  # The softmax is over the chosen experts, not over all.
    first: int = 0

    @property
    def is_sharded(self) -> bool:
        return len(self.experts) < self.router.shape[0]


@attrs.frozen
class KeepLogitRows:
    """x = x[logit_rows], so that the output head skips the rest."""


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
    Embed | AddNorm | Norm | Linear | Bias | Scale | HeadNorm | Attend | SiluGate | GeluGate | Mixture
    | KeepLogitRows | Tap | Overwrite | TakeStates | JoinEmbedding
)  # fmt: skip


def attention_settings(operations: Iterable[Operation]) -> list[AttentionSettings]:
    """Lists the settings of each attention layer, in order."""
    return [operation.settings for operation in operations if isinstance(operation, Attend)]


def weight_groups(operation: Operation) -> list[tuple[Weight, ...]]:
    """Lists the tensors that every rank holds. Those of one group are used as one, stacked."""
    match operation:
        case Embed(weight) | AddNorm(weight) | Norm(weight) | Mixture(weight):
            return [(weight,)]
        case Linear(weights) | Bias(weights):
            return [weights]
        case TakeStates(projection, norms):
            return [(weight,) for weight in (projection, *norms)]
        case JoinEmbedding(first, second) | HeadNorm(first, second):
            return [(first,), (second,)]
    return []
