"""compressed-tensors stores signed integers one to a byte, or made unsigned and packed into words."""

from collections.abc import Mapping

import attrs
import torch
from torch import Tensor

from executor.models.formats.integers import GroupedIntegers
from executor.models.formats.scheme import FLOATS, Expected, Scheme, finite
from phases.errors import InvalidInputError

_SCALES, _ZEROS, _SHAPE = "weight_scale", "weight_zero_point", "weight_shape"


@attrs.frozen
class SignedScheme(Scheme):
    """This is the format `int-quantized`."""

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        self.scaling.require_whole_groups(inputs)
        blocks = self.scaling.shapes(outputs, inputs)
        return {
            self.codes: Expected(("I8",), ((outputs, inputs),)),
            _SCALES: Expected(FLOATS, blocks),
            **({} if self.scaling.symmetric else {_ZEROS: Expected(("I8",), blocks)}),
        }

    def assemble(self, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> GroupedIntegers:
        scales, zeros = self.scaling.by_output(finite(tensors, _SCALES), outputs, inputs), None
        if not self.scaling.symmetric:
            zeros = self.scaling.by_output(self._zeros(tensors, outputs), outputs, inputs)
        return GroupedIntegers(self._codes(tensors, outputs, inputs), self.bits, scales, zeros)

    def _codes(self, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> Tensor:
        return self._unsigned(tensors, self.codes)

    def _zeros(self, tensors: Mapping[str, Tensor], outputs: int) -> Tensor:
        return self._unsigned(tensors, _ZEROS)

    def _unsigned(self, tensors: Mapping[str, Tensor], name: str) -> Tensor:
        values = tensors[name].view(torch.uint8) + (1 << self.bits - 1)  # Negative ones wrap around.
        if int(values.max()) >> self.bits:
            raise InvalidInputError(f"{name} has a value that does not fit in {self.bits} bits")
        return values


@attrs.frozen
class PackedScheme(SignedScheme):
    """This is the format `pack-quantized`. Codes are packed along the inputs, zero points along outputs."""

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        tensors = super().expected(outputs, inputs) | {
            self.codes: Expected(("I32",), ((outputs, self._words(inputs)),)),
            _SHAPE: Expected(("I64", "I32"), ((2,),)),
        }
        if _ZEROS in tensors and self._packs_zeros:
            _, groups = self.scaling.grid(outputs, inputs)
            tensors[_ZEROS] = Expected(("I32",), ((self._words(outputs), groups),))
        return tensors

    def cut(
        self, tensors: Mapping[str, Tensor], outputs: int, inputs: int, kept: range
    ) -> dict[str, Tensor] | None:
        parts = super().cut(tensors, outputs, inputs, kept)
        if parts is None or parts[_SHAPE].tolist() != [outputs, inputs]:
            return None
        return parts | {_SHAPE: torch.tensor([len(kept), inputs])}

    @property
    def _packs_zeros(self) -> bool:
        """The format packs them only where each output has its own."""
        return self.scaling.outputs == 1

    def _codes(self, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> Tensor:
        if (shape := tensors[_SHAPE].tolist()) != [outputs, inputs]:
            raise InvalidInputError(f"{_SHAPE} is {shape}; the config needs {[outputs, inputs]}")
        return self._unpack(tensors[self.codes], inputs)

    def _zeros(self, tensors: Mapping[str, Tensor], outputs: int) -> Tensor:
        if not self._packs_zeros:
            return super()._zeros(tensors, outputs)
        return self._unpack(tensors[_ZEROS].T, outputs).T.contiguous()

    def _words(self, count: int) -> int:
        return -(-count * self.bits // 32)

    def _unpack(self, words: Tensor, count: int) -> Tensor:
        """Turn [rows, words] int32 into [rows, count] uint8. The lowest bits come first."""
        codes = packed = words.flatten().view(torch.uint8).view(len(words), -1)
        if self.bits == 4:
            codes = packed.new_empty(len(packed), 2 * packed.shape[1])
            torch.bitwise_and(packed, 0xF, out=codes[:, ::2])
            torch.bitwise_right_shift(packed, 4, out=codes[:, 1::2])
        return codes[:, :count].contiguous()
