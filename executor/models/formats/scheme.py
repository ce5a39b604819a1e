"""A scheme says which tensors a quantised module has in a safetensors file, and makes its matrix of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import attrs
from torch import Tensor

from executor.models.formats.base import Quantized
from phases.errors import InvalidInputError

FLOATS = ("BF16", "F16", "F32", "F64")
Shape = tuple[int, ...]
_WORD_CODES = 8  # No format packs more outputs than this into one word.


class Expected(NamedTuple):
    """A tensor may have any of these types, by safetensors' names, and any of these shapes."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]


@attrs.frozen
class Scaling:
    """A block of `outputs` by `inputs` weights shares a scale. None stands for all that the matrix has."""

    outputs: int | None
    inputs: int | None
    symmetric: bool = True  # There are no zero points.
    rounds_inputs: bool = False  # The checkpoint was made for kernels that quantise their inputs too.

    def block(self, outputs: int, inputs: int) -> tuple[int, int]:
        return min(self.outputs or outputs, outputs), min(self.inputs or inputs, inputs)

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Count the blocks. Those at the edges may be smaller."""
        height, width = self.block(outputs, inputs)
        return -(-outputs // height), -(-inputs // width)

    def shapes(self, outputs: int, inputs: int) -> tuple[Shape, ...]:
        """List the shapes in which writers store a value for each block."""
        grid = self.grid(outputs, inputs)
        return ((), (1,), grid) if self.outputs is None and self.inputs is None else (grid,)

    def by_output(self, values: Tensor, outputs: int, inputs: int) -> Tensor:
        """Turn a value for each block into [outputs, groups of inputs]."""
        height, _ = self.block(outputs, inputs)
        return values.reshape(self.grid(outputs, inputs)).repeat_interleave(height, 0)[:outputs]

    def require_whole_groups(self, inputs: int) -> None:
        if inputs % (self.inputs or inputs):
            raise InvalidInputError(f"its {inputs} inputs do not divide into groups of {self.inputs}")


@attrs.frozen
class Scheme(ABC):
    """Tensors go by the last part of their names. The caller puts the module's name before any refusal."""

    scaling: Scaling
    bits: int  # A code has this many.
    codes: str  # A module that has no tensor of this name is not stored in this scheme.
    scale_bits: ClassVar[int] = 16
    is_stacked: ClassVar[bool] = (
        False  # Each tensor holds all of a layer's experts, and is named `STACK_part`.
    )

    @abstractmethod
    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        """List the module's tensors, or refuse sizes that the scheme cannot hold."""

    @abstractmethod
    def assemble(self, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> Quantized:
        """`tensors` are as `expected` lists them. A refusal begins with the name of the one at fault."""

    def cut(
        self, tensors: Mapping[str, Tensor], outputs: int, inputs: int, kept: range
    ) -> dict[str, Tensor] | None:
        """Give the tensors of a run of the outputs, or None if that would part a block or a packed word."""
        step = math.lcm(_WORD_CODES, self.scaling.outputs or 1)
        if kept.start % step or kept.stop % step or outputs % step:
            return None
        parts = dict(tensors)
        for name, (_, shapes) in self.expected(len(kept), inputs).items():
            if (whole := tuple(parts[name].shape)) not in shapes:
                axis = 0 if whole[0] != shapes[-1][0] else 1
                start = kept.start * whole[axis] // outputs
                parts[name] = parts[name].narrow(axis, start, shapes[-1][axis]).contiguous()
        return parts

    def stored_bits(self, size: int) -> float:
        """Count the bits for each weight of a square matrix, scales and zero points included."""
        height, width = self.scaling.block(size, size)
        return self.bits + (self.scale_bits + (0 if self.scaling.symmetric else self.bits)) / (height * width)


def finite(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    if not tensors[name].float().isfinite().all():
        raise InvalidInputError(f"{name} has a value that is not finite")
    return tensors[name]
