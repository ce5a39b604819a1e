"""AWQ's GEMM layout stores a matrix transposed, with the 4-bit codes of eight outputs in each word."""

from collections.abc import Mapping

import attrs
import torch
from torch import Tensor

from executor.models.formats.integers import GroupedIntegers
from executor.models.formats.scheme import FLOATS, Expected, Scheme, finite
from phases.errors import InvalidInputError

_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # A word's outputs lie in these nibbles, counted from the lowest.


@attrs.frozen
class AwqScheme(Scheme):
    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        self.scaling.require_whole_groups(inputs)
        words, left = divmod(outputs, len(_NIBBLES))
        if left:
            raise InvalidInputError(f"its {outputs} outputs do not fill AWQ's words of {len(_NIBBLES)}")
        _, groups = self.scaling.grid(outputs, inputs)
        return {
            self.codes: Expected(("I32",), ((inputs, words),)),
            "scales": Expected(FLOATS, ((groups, outputs),)),
            **({} if self.scaling.symmetric else {"qzeros": Expected(("I32",), ((groups, words),))}),
        }

    def assemble(self, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> GroupedIntegers:
        scales = finite(tensors, "scales").T.contiguous()
        zeros = None if self.scaling.symmetric else _unpack(tensors["qzeros"])
        return GroupedIntegers(_unpack(tensors[self.codes]), self.bits, scales, zeros)


def _unpack(words: Tensor) -> Tensor:
    """Turn [columns, outputs / 8] int32 into [outputs, columns] uint8, an eighth at a time."""
    columns, count = words.shape
    pairs = words.view(torch.uint8).view(columns, count, 4)
    codes = pairs.new_empty(count, len(_NIBBLES), columns)
    for output, nibble in enumerate(_NIBBLES):
        codes[:, output] = (pairs[..., nibble // 2] >> 4 * (nibble % 2) & 0xF).T
    return codes.flatten(0, 1)
