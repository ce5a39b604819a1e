"""AWQ and compressed-tensors store integers, and each group of inputs has a scale and a zero point."""

import attrs
from torch import Tensor

from executor.models.formats.base import Quantized


@attrs.frozen(eq=False)
class GroupedIntegers(Quantized):
    codes: Tensor  # [outputs, inputs] uint8, each below 2**bits
    bits: int
    scales: Tensor  # [outputs, inputs / group size], in the stored float type
    zeros: Tensor | None = None  # [outputs, inputs / group size] uint8. None stands for 2**(bits - 1).

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    def decode(self) -> Tensor:
        zeros = 2 ** (self.bits - 1) if self.zeros is None else self.zeros[..., None]
        groups: Tensor = self.codes.unflatten(1, (self.scales.shape[1], -1)).float()
        return groups.sub_(zeros).mul_(self.scales[..., None].float()).flatten(1)
