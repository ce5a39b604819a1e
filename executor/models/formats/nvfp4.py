"""NVFP4 stores 4-bit floats, an 8-bit scale for each block of 16 inputs, and one scale for the tensor."""

import math
from collections.abc import Mapping

import attrs
import torch
from torch import Tensor

from executor.models.formats.base import Quantized
from executor.models.formats.scheme import FLOATS, Expected, Scheme
from phases.errors import InvalidInputError

BLOCK = 16
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # A code's three low bits index these.


@attrs.frozen(eq=False)
class Nvfp4(Quantized):
    codes: Tensor  # [outputs, inputs / 2] uint8; the low half of a byte is the even input.
    block_scales: Tensor  # [outputs, inputs / BLOCK] float8_e4m3fn
    global_scale: float
    input_scale: float | None  # This global scale, if any, was calibrated for 4-bit inputs.
    # Those two divide or multiply. They stay as they were stored, since a reciprocal would round differently.
    divides: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], 2 * self.codes.shape[1]

    @property
    def factor(self) -> float:
        return 1 / self.global_scale if self.divides else self.global_scale

    @property
    def input_factor(self) -> float | None:
        return 1 / self.input_scale if self.divides and self.input_scale else self.input_scale

    def decode(self) -> Tensor:
        """Return [outputs, inputs] in float32. A code's fourth bit is its sign."""
        magnitudes = torch.tensor(_MAGNITUDES, device=self.codes.device)
        codes = torch.stack([self.codes & 0xF, self.codes >> 4], -1).view(*self.block_scales.shape, BLOCK)
        scales, overall = self.block_scales.float(), magnitudes.new_tensor([self.global_scale])
        scales = scales / overall if self.divides else scales * overall
        return (torch.cat([magnitudes, -magnitudes])[codes.int()] * scales[..., None]).flatten(1)


@attrs.frozen
class Nvfp4Scheme(Scheme):
    """ModelOpt and compressed-tensors name three tensors differently, and the block scales alike."""

    global_scale: str
    input_scale: str
    divides: bool
    scale_bits = 8

    def expected(self, outputs: int, inputs: int) -> dict[str, Expected]:
        self.scaling.require_whole_groups(inputs)
        scalar = Expected(FLOATS, ((), (1,)))
        return {
            self.codes: Expected(("U8",), ((outputs, inputs // 2),)),
            "weight_scale": Expected(("F8_E4M3",), ((outputs, inputs // BLOCK),)),
            self.global_scale: scalar,
            **({self.input_scale: scalar} if self.scaling.rounds_inputs else {}),
        }

    def assemble(self, tensors: Mapping[str, Tensor], outputs: int, inputs: int) -> Nvfp4:
        def positive(name: str) -> float:
            if not 0 < (scale := float(tensors[name])) < math.inf:
                raise InvalidInputError(f"{name} must be above 0 and finite, not {scale}")
            return scale

        return Nvfp4(
            codes=tensors[self.codes],
            block_scales=tensors["weight_scale"],
            global_scale=positive(self.global_scale),
            input_scale=positive(self.input_scale) if self.scaling.rounds_inputs else None,
            divides=self.divides,
        )
