"""FP8 stores 8-bit floats, with a scale for the tensor, for each output or for each block."""

import attrs
from torch import Tensor

from executor.models.formats.base import Quantized


@attrs.frozen(eq=False)
class Fp8(Quantized):
    codes: Tensor  # [outputs, inputs] float8_e4m3fn
    scales: Tensor  # [outputs, groups] float32. Outputs that share a stored scale each repeat it.
    group_size: int  # This many inputs share a scale. The last group may be shorter.

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    def decode(self) -> Tensor:
        return self.codes.float() * self.scales.repeat_interleave(self.group_size, 1)[:, : self.shape[1]]
