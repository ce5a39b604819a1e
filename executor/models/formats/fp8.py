"""FP8 stores 8-bit floats, with a scale for the tensor, for each output or for each block."""

from collections.abc import Mapping

import attrs
from torch import Tensor

from executor.models.formats.base import Quantized
from executor.models.formats.scheme import FLOATS, Expected, Scheme, finite


@attrs.frozen(eq=False)
class Fp8(Quantized):
    codes: Tensor  # [outputs, inputs] float8_e4m3fn
    scales: Tensor  # [outputs, groups] float32. Outputs that share a stored scale each repeat it.
    group_size: int  # This many inputs share a scale. The last group may be shorter.

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.codes.shape[1]

    def decode(self) -> Tensor:
        weights, whole = self.codes.float(), self.shape[1] // self.group_size
        groups, rest = weights.tensor_split([whole * self.group_size], 1)
        groups.unflatten(1, (whole, self.group_size)).mul_(self.scales[:, :whole, None])
        rest.mul_(self.scales[:, -1:])
        return weights


@attrs.frozen
class Fp8Scheme(Scheme):
    scales: str  # Writers name them differently. They multiply, even as `weight_scale_inv`.

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        return {
            self.codes: Expected(("F8_E4M3",), ((outputs, inputs),)),
            self.scales: Expected(FLOATS, self.scaling.shapes(outputs, inputs)),
        }

    def assemble(self, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> Fp8:
        scales = self.scaling.by_output(finite(tensors, self.scales).float(), outputs, inputs)
        return Fp8(tensors[self.codes], scales, self.scaling.block(outputs, inputs)[1])
