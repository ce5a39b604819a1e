"""Stacks one layer's experts on the device, in the order and form that their kernels take."""

from collections.abc import Sequence
from typing import ClassVar, Self

import attrs
import torch
from torch import Tensor

from executor.backends.cuda.kernels import DTYPE
from executor.backends.cuda.linear_kernels import fuse_blocks, has_fp8_blocks
from executor.models.formats.fp8 import Fp8
from executor.models.formats.nvfp4 import Nvfp4
from executor.models.weights import Stored, as_floats
from phases.contract.kernels import GATE_UP

Projections = Sequence[tuple[Stored, Stored, Stored]]  # Each expert has a gate, an up and a down.


@attrs.frozen(eq=False)
class FloatExperts:
    first: Tensor  # [experts, 2 * inner, hidden]. The gate comes first.
    down: Tensor  # [experts, hidden, inner]
    biases: tuple[Tensor, Tensor] | None = None  # Each of those two has [experts, outputs].
    layout: ClassVar[str] = GATE_UP

    @staticmethod
    def takes(part: Stored) -> bool:
        return True

    @classmethod
    def load(cls, experts: Projections, layout: str, device: torch.device) -> Self:
        """Quantised weights are widened here, once."""
        assert layout == cls.layout

        def floats(stored: Stored) -> Tensor:
            return as_floats(stored.to(device)).to(DTYPE)

        first = torch.stack([torch.cat([floats(gate), floats(up)]) for gate, up, _ in experts])
        return cls(first, torch.stack([floats(down) for _, _, down in experts]))

    def places(self, expert: int) -> list[Tensor]:
        """Gives views of an expert's gate, up and down, and then of their biases if it has any."""
        pairs = [(self.first, self.down), *([self.biases] if self.biases else [])]
        return [place for first, down in pairs for place in (*first[expert].chunk(2), down[expert])]


@attrs.frozen(eq=False)
class Fp8Experts:
    first: Tensor  # [experts, 2 * inner, hidden] float8. It holds gate and up, in the order of `layout`.
    first_scales: Tensor  # [experts, 2 * inner / 128, hidden / 128] float32
    down: Tensor  # [experts, hidden, inner] float8
    down_scales: Tensor
    layout: str

    @staticmethod
    def takes(part: Stored) -> bool:
        return has_fp8_blocks(part)

    @classmethod
    def load(cls, experts: Projections, layout: str, device: torch.device) -> Self:
        def stack(matrices: Sequence[Sequence[Stored]]) -> tuple[Tensor, Tensor]:
            codes, scales = fuse_blocks(
                [part for parts in matrices for part in parts if isinstance(part, Fp8)]
            )
            by_expert = len(experts), -1
            return codes.unflatten(0, by_expert).to(device), scales.unflatten(0, by_expert).to(device)

        halves = [(gate, up) if layout == GATE_UP else (up, gate) for gate, up, _ in experts]
        return cls(*stack(halves), *stack([(down,) for _, _, down in experts]), layout)


@attrs.frozen(eq=False)
class Fp4Projection:
    codes: Tensor  # [experts, outputs, inputs / 2] uint8
    block_scales: Tensor  # [experts, outputs, inputs / 16] float8. They lie in the tiles of `_swizzled`.
    input_scales: Tensor  # [experts] float32. Inputs are multiplied by these before they are rounded.
    alphas: Tensor  # [experts] float32. The product is multiplied by these.


@attrs.frozen(eq=False)
class Fp4Experts:
    first: Fp4Projection  # It holds gate and up, in the order of `layout`.
    down: Fp4Projection
    layout: str

    @staticmethod
    def takes(part: Stored) -> bool:
        return isinstance(part, Nvfp4)

    @classmethod
    def load(cls, experts: Projections, layout: str, device: torch.device) -> Self:
        gates, ups, downs = (
            [part for part in parts if isinstance(part, Nvfp4)] for parts in zip(*experts, strict=True)
        )
        # Calibration sees little of a rare expert's inputs, so all take the widest range.
        first_range, down_range = (max(p.input_factor or 0 for p in parts) for parts in (gates + ups, downs))

        def projection(
            halves: Sequence[Sequence[Nvfp4]], scales: list[float], alphas: list[float]
        ) -> Fp4Projection:
            codes = torch.cat([torch.stack([part.codes for part in half]) for half in halves], 1)
            blocks = torch.cat(
                [torch.stack([p.block_scales.view(torch.uint8) for p in half]) for half in halves], 1
            )
            return Fp4Projection(
                codes.to(device),
                _swizzled(blocks.to(device)).view(torch.float8_e4m3fn),
                torch.tensor(scales, dtype=torch.float32, device=device),
                torch.tensor(alphas, dtype=torch.float32, device=device),
            )

        # The kernels take one alpha for both halves. With the gate's, the activation is off by the ratio of
        # the two global scales, and the next input scale puts that right.
        ratios = [up.factor / gate.factor for gate, up in zip(gates, ups, strict=True)]
        halves = (gates, ups) if layout == GATE_UP else (ups, gates)
        return cls(
            projection(halves, [1 / first_range] * len(gates), [first_range * gate.factor for gate in gates]),
            projection(
                [downs], [ratio / down_range for ratio in ratios], [down_range * d.factor for d in downs]
            ),
            layout,
        )


def _swizzled(scales: Tensor) -> Tensor:
    """Refills the shape with tiles of 128 rows by 4 blocks, each laid out as [32, 4 rows, 4 blocks]."""
    experts, rows, blocks = scales.shape
    tiles = scales.view(experts, rows // 128, 4, 32, blocks // 4, 4)
    return tiles.permute(0, 1, 4, 3, 2, 5).reshape(scales.shape)
