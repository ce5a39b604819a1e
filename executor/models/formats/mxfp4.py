"""MXFP4 stores 4-bit floats, with a power of two for each block of 32. gpt-oss holds its experts so."""

from collections.abc import Mapping

import attrs
import gguf
import torch
from torch import Tensor

from executor.models.formats.ggml import GgmlBlocks
from executor.models.formats.scheme import Expected, Scheme
from phases.errors import InvalidInputError

BLOCK = 32
_NOT_A_NUMBER = 0xFF


@attrs.frozen
class Mxfp4Scheme(Scheme):
    """GGUF has the same numbers in another order, so the matrix is handed on in that form."""

    scale_bits = 8
    is_stacked = True

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        self.scaling.require_whole_groups(inputs)
        return {
            self.codes: Expected(("U8",), ((outputs, inputs // BLOCK, BLOCK // 2),)),
            "scales": Expected(("U8",), ((outputs, inputs // BLOCK),)),
        }

    def assemble(self, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> GgmlBlocks:
        """Here byte i holds inputs 2i and 2i + 1, and in GGUF inputs i and i + 16, after the scale."""
        if tensors["scales"].max() == _NOT_A_NUMBER:
            raise InvalidInputError("scales has a value that is not finite")
        first, second = tensors[self.codes].chunk(2, -1)  # Each is [outputs, blocks, 8].
        codes = torch.stack([first & 0xF | second << 4, first >> 4 | second & 0xF0], -1).flatten(2)
        blocks = torch.cat([tensors["scales"][..., None], codes], -1)
        return GgmlBlocks(blocks.flatten(1), gguf.GGMLQuantizationType.MXFP4)
