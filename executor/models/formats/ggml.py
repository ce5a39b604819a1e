"""A GGUF file stores each row of a matrix as a run of ggml's blocks."""

import attrs
import gguf
import torch
from torch import Tensor

from executor.models.formats.base import Quantized


@attrs.frozen(eq=False)
class GgmlBlocks(Quantized):
    blocks: Tensor  # [outputs, the bytes of a row] uint8, as the file holds them
    kind: gguf.GGMLQuantizationType

    @property
    def shape(self) -> tuple[int, int]:
        block_inputs, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        return self.blocks.shape[0], self.blocks.shape[1] // block_bytes * block_inputs

    def decode(self) -> Tensor:
        weights = gguf.quants.dequantize(self.blocks.cpu().contiguous().numpy(), self.kind)
        return torch.from_numpy(weights).to(self.blocks.device)
