"""DFlash 2 and DSpark add these small parts to DFlash's backbone. Each reads its own settings."""

from collections.abc import Collection
from typing import Any, Self

import attrs

from executor.models import operations as op
from executor.models.families.config import size
from executor.models.weights import Weight
from phases.errors import InvalidInputError

MAX_TAPS = 64
_INPUT, _KERNELS = 1, 2  # These are buffers.


@attrs.frozen
class Convolutions:
    """DFlash 2 convolves each branch's input and output, with kernels that depend on the input."""

    hidden_size: int
    taps: int
    groups: int

    @classmethod
    def of(cls, config: Any) -> Self:
        groups, left = divmod(config.hidden_size, size(config, "conv_group_size"))
        if left:
            raise InvalidInputError("conv_group_size must divide hidden_size")
        return cls(config.hidden_size, size(config, "conv_kernel_size", MAX_TAPS), groups)

    def around(self, module: str, branch: list[op.Operation]) -> list[op.Operation]:
        base = Weight(f"{module}.base_kernel", (2, self.taps, self.hidden_size))
        shape = 2 * self.taps * self.groups, self.hidden_size
        return [
            op.Save(_INPUT),
            op.Linear((Weight(f"{module}.kernel_projection.weight", shape),)),
            op.Save(_KERNELS),
            op.Restore(_INPUT),
            op.ConvolveBlock(base, 0, _KERNELS),
            *branch,
            op.ConvolveBlock(base, 1, _KERNELS),
        ]


@attrs.frozen
class Selector:
    """DFlash 2 ranks each slot's `top_k` tokens again, by how they follow the token before."""

    predecessors: Weight
    successors: Weight
    projection: Weight
    top_k: int

    @classmethod
    def of(cls, config: Any) -> Self:
        if config.draft_vocab_size != config.vocab_size:
            raise InvalidInputError("DFlash 2 needs the whole vocabulary, not a draft_vocab_size of its own")
        rank = size(config, "selector_rank")
        return cls(
            Weight("candidate_selector.predecessor_codebook", (config.vocab_size, rank)),
            Weight("candidate_selector.successor_codebook", (config.vocab_size, rank)),
            Weight("candidate_selector.hidden_projection.weight", (rank, config.hidden_size)),
            size(config, "selector_top_k", config.vocab_size),
        )

    def named_as_in(self, tensors: Collection[str]) -> Self:
        """The authors' code saves the two tables with a suffix, and loads them with or without it."""
        first, second = (
            attrs.evolve(w, name=f"{w.name}.weight") for w in (self.predecessors, self.successors)
        )
        return attrs.evolve(self, predecessors=first, successors=second) if first.name in tensors else self

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.predecessors, self.successors, self.projection


@attrs.frozen
class Markov:
    """DSpark adds a bias of low rank to each slot's logits, which depends on the token before."""

    kind: str
    predecessors: Weight
    successors: Weight
    projection: tuple[Weight, ...]  # It has a matrix and a bias, unless the kind is "vanilla".

    @classmethod
    def of(cls, config: Any) -> Self:
        kind, rank, hidden = (
            str(config.markov_head_type).lower(),
            size(config, "markov_rank"),
            config.hidden_size,
        )
        projections = {
            "vanilla": (),
            "gated": _with_bias("markov_head.gate_proj", rank, hidden + rank),
            "rnn": _with_bias("markov_head.joint_proj", 3 * rank, hidden + 2 * rank),
        }
        if kind not in projections:
            raise InvalidInputError(f"markov_head_type must be {' or '.join(projections)}, not {kind!r:.40}")
        return cls(
            kind,
            Weight("markov_head.markov_w1.weight", (config.vocab_size, rank)),
            Weight("markov_head.markov_w2.weight", (config.draft_vocab_size, rank)),
            projections[kind],
        )

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.predecessors, self.successors, *self.projection


@attrs.frozen
class Confidence:
    """DSpark predicts whether each slot's token will be accepted."""

    weight: Weight
    bias: Weight
    with_previous: bool  # It also reads the Markov head's row for the token before.

    @classmethod
    def of(cls, config: Any) -> Self:
        with_previous = config.confidence_head_with_markov
        inputs = config.hidden_size + (size(config, "markov_rank") if with_previous else 0)
        return cls(*_with_bias("confidence_head.proj", 1, inputs), with_previous)

    @property
    def weights(self) -> tuple[Weight, ...]:
        return self.weight, self.bias


def _with_bias(module: str, outputs: int, inputs: int) -> tuple[Weight, Weight]:
    return Weight(f"{module}.weight", (outputs, inputs)), Weight(f"{module}.bias", (outputs,))
