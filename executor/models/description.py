"""A description is a model's list of operations, from which its sizes and weights follow."""

import enum
import functools
from collections.abc import Collection

import attrs

from executor.models.operations import (
    AddNorm,
    Attend,
    KeepLogitRows,
    Mixture,
    Operation,
    Register,
    TakeStates,
    Tap,
    weight_groups,
)
from executor.models.weights import Weight
from phases.contract.reports import AttentionSettings
from phases.errors import InvalidInputError


class Precision(enum.StrEnum):
    """A checkpoint stores its layers in one of these. A quantised one may leave some as floats."""

    FLOAT = "float"
    NVFP4 = "NVFP4"
    NVFP4_WEIGHTS = "weight-only NVFP4"  # It lacks the scales that 4-bit inputs need.
    FP8 = "FP8"
    INT8 = "8-bit integer"
    INT4 = "4-bit integer"
    GGML = "GGUF block"


@attrs.frozen
class Description:
    operations: tuple[Operation, ...]
    vocab_size: int  # This is the width of the logits.
    max_context: int
    heads: int
    kv_heads: int
    head_dim: int
    # These are [head_dim / 2] radians per position. Dimension i turns with dimension i + head_dim / 2.
    rope_frequencies: tuple[float, ...]
    logit_cap: float | None = None  # logits = cap * tanh(logits / cap)
    precision: Precision = Precision.FLOAT
    stored_bits: float = 16  # A quantised weight takes this many in the files on average, with its scales.
    only_drafts: bool = False  # A back end may then approximate the logits of unlikely tokens.

    @functools.cached_property
    def layers(self) -> int:
        return sum(isinstance(operation, Attend) for operation in self.operations)

    @functools.cached_property
    def attention_groups(self) -> tuple[AttentionSettings, ...]:
        """Return the distinct settings among the layers. Each needs a plan of its own."""
        return tuple(dict.fromkeys(op.settings for op in self.operations if isinstance(op, Attend)))

    @functools.cached_property
    def weights(self) -> tuple[Weight, ...]:
        groups = (group for operation in self.operations for group in weight_groups(operation))
        experts = ((e.gate, e.up, e.down) for mixture in self.mixtures for e in mixture.experts)
        return tuple(dict.fromkeys(weight for group in (*groups, *experts) for weight in group))

    @functools.cached_property
    def mixtures(self) -> tuple[Mixture, ...]:
        return tuple(operation for operation in self.operations if isinstance(operation, Mixture))

    @functools.cached_property
    def is_sharded(self) -> bool:
        """Tell whether other ranks hold some of its experts, so that a forward needs them all."""
        return any(mixture.is_sharded for mixture in self.mixtures)

    @functools.cached_property
    def hidden_size(self) -> int:
        return next(op.weight.shape[0] for op in self.operations if isinstance(op, AddNorm))

    @functools.cached_property
    def feature_size(self) -> int:
        return sum(self.hidden_size for operation in self.operations if isinstance(operation, Tap))

    def state_size(self, level: int) -> int:
        """Return the width of the hidden states that a forward takes, which is 0 unless this is a head."""
        first = self.operations[0]
        return first.projection.shape[0 if level else 1] if isinstance(first, TakeStates) else 0

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.layers * self.kv_heads * self.head_dim

    def tapped(self, layers: Collection[int]) -> "Description":
        """Also output the residual stream as it enters each of `layers`. The last norm counts as one."""
        entrances = []  # The stream is complete after each layer's first norm.
        for index, operation in enumerate(self.operations):
            if isinstance(operation, AddNorm):
                norm = index
            elif isinstance(operation, Attend | KeepLogitRows):
                entrances.append(norm)
        operations = list(self.operations)
        for layer in sorted(layers, reverse=True):
            operations.insert(entrances[layer] + 1, Tap(Register.RESIDUAL))
        return attrs.evolve(self, operations=tuple(operations))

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
