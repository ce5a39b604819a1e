"""A model is made of these operations. A back end interprets them, and refuses any that it does not know.

They act on `x`, the working value, and on numbered buffers, of which the residual is the first. Each is
[rows, width], as wide as what was last put in it. Numbered KV caches and recurrent states outlast a forward.
A model with taps also gives features, and a draft head takes a second input, the states, beside its tokens.
"""

import enum
from collections.abc import Iterable

import attrs

from executor.models.weights import Weight
from phases.contract.reports import AttentionSettings

RESIDUAL = 0
L2_EPS = 1e-6  # The delta rule adds this under the root when it normalises queries and keys.


@attrs.frozen
class Embed:
    """x = table[tokens]; residual = 0. A second embedding comes before the main one, and is saved."""

    table: Weight  # [vocab, hidden]


@attrs.frozen
class AddNorm:
    """residual += x; x = rmsnorm(residual) * weight."""

    weight: Weight  # [hidden]
    eps: float
    starts_layer: bool = False  # Layers are counted and tapped here.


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
class ScaleStream:
    """x *= weight; residual *= weight. This scales the sum that the next `AddNorm` takes."""

    weight: Weight  # [1]


@attrs.frozen
class Save:
    """buffer = x."""

    buffer: int


@attrs.frozen
class Restore:
    """x = buffer, or else these runs of its columns side by side. The runs may come in any order."""

    buffer: int
    columns: tuple[range, ...] = ()


@attrs.frozen
class Split:
    """[x | buffer] = x, where the buffer takes the last `width` columns."""

    buffer: int
    width: int


@attrs.frozen
class Add:
    """x += buffer."""

    buffer: int


class Activation(enum.Enum):
    IDENTITY = enum.auto()
    SIGMOID = enum.auto()
    SILU = enum.auto()
    GELU = enum.auto()  # This is the tanh approximation.


@attrs.frozen
class Multiply:
    """x *= activation(buffer). The buffer is as wide as x, or has one column."""

    buffer: int
    activation: Activation = Activation.IDENTITY


@attrs.frozen
class HeadNorm:
    """x starts with runs of heads, and each head becomes rmsnorm(head) * its run's weight. The rest stays."""

    head_dim: int
    runs: tuple[tuple[int, Weight | None], ...]  # Each has a count of heads, and a [head_dim] weight or none.
    eps: float


@attrs.frozen(cache_hash=True)
class Rope:
    """With n frequencies, dimension i of a head turns with dimension i + n. Those from 2n on stay."""

    frequencies: tuple[float, ...]  # These are radians per position.
    factor: float = 1.0  # YaRN multiplies the cosines and sines by this.


@attrs.frozen
class Attend:
    """x is [queries | keys | values]: rotate, append to the cache, attend.

    Without `writes`, x is the queries alone, and an earlier layer of the same sizes and window has appended.
    If no layer of a head writes, the caches are its target's, and its rows stand in for their last tokens.
    """

    cache: int  # Caches are numbered from 0, in the order of the layers that write them.
    settings: AttentionSettings
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    sinks: Weight | None = None  # [heads]. Each is one more logit in its head's softmax, with no value.
    writes: bool = True


@attrs.frozen
class Append:
    """x is [keys | values]: rotate them and append them to the layer's cache, as it would. x is used up."""

    layer: Attend


@attrs.frozen
class StartBlock:
    """A block drafter's forward at level 0 ends here, with no outputs. At a later level it begins here."""

    rows: int  # A request's whole block has this many.


@attrs.frozen
class ConvolveBlock:
    """x[row] = the sum over taps of (weight[side, tap] + buffer[row, side, tap]) * x[row - tap].

    Only a request's rows in this forward count, so there is no state. The buffer is [sides, taps, groups],
    and the neighbouring channels of a group share its value.
    """

    weight: Weight  # [sides, taps, channels]
    side: int
    buffer: int


@attrs.frozen
class Convolve:
    """Each of x's first columns is convolved over the tokens, and then activated. The rest stays.

    The weight's last tap is for the row itself. The state is the inputs of the `taps - 1` tokens before.
    """

    state: int  # The states of both kinds are numbered together from 0, in order.
    weight: Weight  # [channels, taps] or [channels, 1, taps]
    activation: Activation = Activation.IDENTITY

    @property
    def input_size(self) -> int:
        return self.weight.shape[0]

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.weight.shape[-1] - 1, self.input_size


@attrs.frozen
class DeltaRule:
    """x is [queries | keys | values | b | a], and becomes the outputs of the gated delta rule.

    Queries and keys are normalised to length 1, and queries are then divided by sqrt(key_dim). Each value
    head has a column of b and of a, and a state S. For each token, in float32:

        S *= exp(-exp(log_rate) * softplus(a + time_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        output = q @ S
    """

    state: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    log_rates: Weight  # [value_heads]. transformers calls these `A_log` and `dt_bias`.
    time_biases: Weight
    tiled: bool = False  # Value head h takes key head h % key_heads, as in GGUF, and else neighbours share.

    @property
    def input_sizes(self) -> tuple[int, int, int, int, int]:
        keys, heads = self.key_heads * self.key_dim, self.value_heads
        return keys, keys, heads * self.value_dim, heads, heads

    @property
    def input_size(self) -> int:
        return sum(self.input_sizes)

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.value_heads, self.key_dim, self.value_dim


Recurrence = Convolve | DeltaRule


@attrs.frozen
class SiluGate:
    """x = silu(first half) * second half."""


@attrs.frozen
class GeluGate:
    """x = gelu(first half) * second half, with the tanh approximation."""


@attrs.frozen
class ClampedGate:
    """x = g * sigmoid(alpha * g) * (clamp(second half, ±limit) + 1), with g = min(first half, limit).

    Only experts use it.
    """

    alpha: float
    limit: float


Gate = SiluGate | GeluGate | ClampedGate


@attrs.frozen
class Expert:
    """An expert computes down @ (its mixture's gate of [gate @ x | up @ x])."""

    gate: Weight  # [inner, hidden]
    up: Weight
    down: Weight  # [hidden, inner]
    biases: tuple[Weight, ...] = ()  # Either each of those three products has one, or none has.

    @property
    def matrices(self) -> tuple[Weight, Weight, Weight]:
        return self.gate, self.up, self.down


@attrs.frozen
class Mixture:
    """x = the outputs of the router's `top_k` experts, weighted by a softmax and summed in expert order."""

    router: Weight  # [all experts, hidden]
    experts: tuple[Expert, ...]  # This rank holds these, from number `first` on.
    top_k: int
    normalized: bool  # The softmax is over the chosen experts, not over all.
    first: int = 0
    gate: Gate = attrs.field(factory=SiluGate)
    router_bias: Weight | None = None  # [all experts]
    router_input: int | None = None  # The router reads this buffer, and else x.
    expert_scales: Weight | None = None  # [all experts]. They multiply the weights, after the softmax.

    @property
    def is_sharded(self) -> bool:
        return len(self.experts) < self.router.shape[0]


@attrs.frozen
class AllGather:
    """x = every rank's x, side by side in the ranks' order."""

    ranks: int


@attrs.frozen
class AllReduce:
    """x = the sum of every rank's x."""


@attrs.frozen
class KeepLogitRows:
    """x and the buffers keep only the `logit_rows`, so that the output head skips the rest."""


@attrs.frozen
class Tap:
    """features = [features | the buffer, or else x], for every row."""

    buffer: int | None = None
    width: int | None = None  # It has this many columns, if not the hidden size.


@attrs.frozen
class TakeStates:
    """x = states; residual = 0.

    At a batch's level 0 the states are the target's features, and with a projection x = states @ its
    transpose. Before that they are cut into an equal part for each of `norms`: part = rmsnorm(part) * norm.
    """

    width: int
    projection: Weight | None = None  # [width, the target's feature size]
    norms: tuple[Weight, ...] = ()
    eps: float = 0.0


@attrs.frozen
class JoinEmbedding:
    """x = [rmsnorm(table[tokens]) * norm | x], or without a norm [table[tokens] * scale | x]."""

    table: Weight  # [the target's vocab, as wide as x]
    norm: Weight | None = None
    eps: float = 0.0
    scale: float = 1.0


Operation = (
    Embed | AddNorm | Norm | HeadNorm | Linear | Bias | Scale | ScaleStream | SiluGate | GeluGate
    | Save | Restore | Split | Add | Multiply | Attend | Convolve | DeltaRule | Mixture
    | KeepLogitRows | Tap | TakeStates | JoinEmbedding | Append | StartBlock | ConvolveBlock
    | AllGather | AllReduce
)  # fmt: skip


def attention_settings(operations: Iterable[Operation]) -> list[AttentionSettings]:
    """Lists the settings of each attention layer, in order."""
    return [operation.settings for operation in operations if isinstance(operation, Attend)]


def weight_groups(operation: Operation) -> list[tuple[Weight, ...]]:
    """Lists the tensors that every rank holds. Those of one group are used as one, stacked."""
    singles: Iterable[Weight | None] = ()
    match operation:
        case Linear(weights) | Bias(weights):
            return [weights]
        case Embed(weight) | AddNorm(weight) | Norm(weight) | ScaleStream(weight) | Convolve(_, weight):
            singles = [weight]
        case ConvolveBlock(weight):
            singles = [weight]
        case HeadNorm(_, runs):
            singles = [weight for _, weight in runs]
        case Attend():
            singles = [operation.sinks]
        case DeltaRule():
            singles = [operation.log_rates, operation.time_biases]
        case Mixture():
            singles = [operation.router, operation.router_bias, operation.expert_scales]
        case TakeStates(_, projection, norms):
            singles = [projection, *norms]
        case JoinEmbedding(table, norm):
            singles = [table, norm]
    return [(weight,) for weight in singles if weight is not None]
