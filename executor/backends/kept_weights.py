"""Says which quantised weights a GPU's kernel takes as they are. All others are widened to bfloat16."""

import itertools
from collections.abc import Callable

import attrs

from executor.models.description import Description, Precision
from executor.models.formats.scheme import Scaling
from executor.models.operations import Linear
from executor.models.weights import Weight

FP8_BLOCK = 128
INT4_GROUPS = (32, 64, 128, 256)  # A longer group is cut into these, which repeat its scale.


@attrs.frozen
class Kept:
    words: str
    precision: Precision
    multiple: int  # Both sizes of a matrix must be multiples of this.
    suits: Callable[[Scaling], bool] | None = None

    def is_stored_in(self, description: Description) -> bool:
        if description.precision is not self.precision:
            return False
        return self.suits is None or (description.scaling is not None and self.suits(description.scaling))

    def matrices(self, description: Description) -> list[tuple[Weight, ...]]:
        """List the fused matrices whose sizes fit: the experts' if there are any, or else the layers' own.

        The output head is never among them, since these kernels would round the logits to bfloat16.
        """
        if description.mixtures:
            experts = [(e.gate, e.up, e.down) for mixture in description.mixtures for e in mixture.experts]
            return list(experts) if all(map(self._fits, experts)) else []
        linears = (op.weights for op in description.operations[:-1] if isinstance(op, Linear))
        runs = (run for weights in linears for run in itertools.groupby(weights, lambda w: self._fits((w,))))
        return [tuple(weights) for fits, weights in runs if fits]

    def _fits(self, weights: tuple[Weight, ...]) -> bool:
        return not any(size % self.multiple for weight in weights for size in weight.shape)


def _by_channel(scaling: Scaling) -> bool:
    return scaling.rounds_inputs and scaling.symmetric and scaling.inputs is None


def _by_block(scaling: Scaling) -> bool:
    return scaling.rounds_inputs and scaling.outputs == scaling.inputs == FP8_BLOCK


def _by_group(scaling: Scaling) -> bool:
    return (scaling.inputs or 0) % INT4_GROUPS[0] == 0


NVFP4 = Kept("NVFP4 weights with input scales", Precision.NVFP4, 128)
FP8_BLOCKS = Kept("FP8 weights and inputs, in blocks of 128 by 128", Precision.FP8, FP8_BLOCK, _by_block)
FP8_CHANNELS = Kept("FP8 weights and inputs, by tensor or channel", Precision.FP8, 16, _by_channel)
INT8_CHANNELS = Kept(
    "8-bit integer weights and inputs, symmetric by tensor or channel", Precision.INT8, 16, _by_channel
)
INT4 = Kept("4-bit integer weights, in groups of a multiple of 32", Precision.INT4, INT4_GROUPS[0], _by_group)
