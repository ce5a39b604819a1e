"""A description is a model's list of operations, from which its sizes and weights follow."""

import enum
import functools
import math
from collections import Counter
from collections.abc import Collection, Mapping

import attrs

from executor.models.formats.scheme import Scaling
from executor.models.operations import (
    RESIDUAL,
    AddNorm,
    AllGather,
    AllReduce,
    Attend,
    Embed,
    Mixture,
    Operation,
    Recurrence,
    StartBlock,
    TakeStates,
    Tap,
    weight_groups,
)
from executor.models.weights import Weight
from phases.errors import InvalidInputError

STATE_ITEM_BYTES = 4  # Every back end holds recurrent states in float32.


class Precision(enum.StrEnum):
    """A checkpoint stores its layers in one of these. A quantised one may leave some as floats."""

    FLOAT = "float"
    NVFP4 = "NVFP4"
    NVFP4_WEIGHTS = "weight-only NVFP4"  # It lacks the scales that 4-bit inputs need.
    FP8 = "FP8"
    INT8 = "8-bit integer"
    INT4 = "4-bit integer"
    MXFP4 = "MXFP4"
    GGML = "GGUF block"


@attrs.frozen
class Description:
    operations: tuple[Operation, ...]
    vocab_size: int  # This is the width of the logits.
    max_context: int
    logit_cap: float | None = None  # logits = cap * tanh(logits / cap)
    precision: Precision = Precision.FLOAT
    stored_bits: float = 16  # A quantised weight takes this many in the files on average, with its scales.
    scaling: Scaling | None = None  # A GPU's kernel for quantised safetensors depends on this.
    only_drafts: bool = False  # A back end may then approximate the logits of unlikely tokens.
    # A head's embedding or output head may be this weight of its target, and is then not held again.
    borrowed: Mapping[Weight, Weight] = attrs.field(factory=dict, hash=False)

    @functools.cached_property
    def layers(self) -> int:
        return sum(isinstance(op, AddNorm) and op.starts_layer for op in self.operations)

    @functools.cached_property
    def attentions(self) -> tuple[Attend, ...]:
        return tuple(operation for operation in self.operations if isinstance(operation, Attend))

    @functools.cached_property
    def caches(self) -> tuple[Attend, ...]:
        """Return the layer that writes each KV cache, which has the cache's sizes and window."""
        return tuple(attend for attend in self.attentions if attend.writes)

    @property
    def reads_target_kv(self) -> bool:
        return bool(self.attentions) and not self.caches

    @functools.cached_property
    def windows(self) -> tuple[int | None, ...]:
        """List the windows of its attention layers. None stands for no window."""
        return tuple(dict.fromkeys(attend.settings.window for attend in self.attentions))

    @functools.cached_property
    def recurrences(self) -> tuple[Recurrence, ...]:
        """Return the operation that owns each recurrent state."""
        return tuple(operation for operation in self.operations if isinstance(operation, Recurrence))

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        """List the weights that it holds itself."""
        groups = (group for operation in self.operations for group in weight_groups(operation))
        experts = ((*e.matrices, *e.biases) for mixture in self.mixtures for e in mixture.experts)
        listed = dict.fromkeys(weight for group in (*groups, *experts) for weight in group)
        return tuple(weight for weight in listed if weight not in self.borrowed)

    @property
    def embedding(self) -> Weight:
        *_, main = (operation for operation in self.operations if isinstance(operation, Embed))
        return main.table

    @property
    def output_head(self) -> Weight:
        return weight_groups(self.operations[-1])[0][0]

    @functools.cached_property
    def mixtures(self) -> tuple[Mixture, ...]:
        return tuple(operation for operation in self.operations if isinstance(operation, Mixture))

    @functools.cached_property
    def is_divided(self) -> bool:
        """Tell whether this is one rank's share under tensor parallelism, where all have the same rows."""
        return any(isinstance(operation, AllGather | AllReduce) for operation in self.operations)

    @functools.cached_property
    def is_sharded(self) -> bool:
        """Tell whether other ranks hold some of its weights, so that a forward needs them all."""
        return self.is_divided or any(mixture.is_sharded for mixture in self.mixtures)

    @functools.cached_property
    def hidden_size(self) -> int:
        return next(op.weight.shape[0] for op in self.operations if isinstance(op, AddNorm))

    @functools.cached_property
    def feature_size(self) -> int:
        return sum(op.width or self.hidden_size for op in self.operations if isinstance(op, Tap))

    @functools.cached_property
    def block(self) -> StartBlock | None:
        return next((operation for operation in self.operations if isinstance(operation, StartBlock)), None)

    def only_appends(self, level: int) -> bool:
        """Tell whether a forward at this level just fills the caches, as a block drafter's first does."""
        return self.block is not None and level == 0

    def operations_at(self, level: int) -> tuple[Operation, ...]:
        if self.block is None:
            return self.operations
        start = self.operations.index(self.block)
        return self.operations[start:] if level else self.operations[:start]

    def state_size(self, level: int) -> int:
        """Return the width of the hidden states that a forward takes, which is 0 unless this is a head."""
        if not isinstance(first := self.operations_at(level)[0], TakeStates):
            return 0
        return first.projection.shape[1] if first.projection and not level else first.width

    @functools.cached_property
    def kv_values_by_window(self) -> Mapping[int | None, int]:
        """Count one token's keys and values in the caches of each window. None stands for no window."""
        values = Counter[int | None]()
        for cache in self.caches:
            values[cache.settings.window] += 2 * cache.kv_heads * cache.head_dim
        return dict(values)

    @property
    def kv_values_per_token(self) -> int:
        return sum(self.kv_values_by_window.values())

    def state_slot_bytes(self, kept_columns: int) -> int:
        """Count one request's recurrent states, with the inputs that it keeps while they are frozen."""
        sizes = (math.prod(op.state_shape) + kept_columns * op.input_size for op in self.recurrences)
        return STATE_ITEM_BYTES * sum(sizes)

    def tapped(self, layers: Collection[int]) -> "Description":
        """Also output the residual stream as it enters each of `layers`. The last norm counts as one."""
        norms = {index: op for index, op in enumerate(self.operations) if isinstance(op, AddNorm)}
        entrances = [*(index for index, norm in norms.items() if norm.starts_layer), max(norms)]
        operations = list(self.operations)
        for layer in sorted(layers, reverse=True):
            operations.insert(entrances[layer] + 1, Tap(RESIDUAL))
        return attrs.evolve(self, operations=tuple(operations))

    def tapped_at_the_end(self) -> "Description":
        """Also output the hidden state after the last norm."""
        end = 1 + max(index for index, op in enumerate(self.operations) if isinstance(op, AddNorm))
        return attrs.evolve(self, operations=(*self.operations[:end], Tap(), *self.operations[end:]))

    def sharded(self, rank: int, ranks: int) -> "Description":
        """Keep one rank's equal share of each layer's experts."""

        def share(mixture: Mixture) -> Mixture:
            count, left = divmod(len(mixture.experts), ranks)
            if left:
                raise InvalidInputError(f"{len(mixture.experts)} experts do not divide among {ranks} ranks")
            first = rank * count
            return attrs.evolve(mixture, experts=mixture.experts[first : first + count], first=first)

        operations = (share(op) if isinstance(op, Mixture) else op for op in self.operations)
        return attrs.evolve(self, operations=tuple(operations))
