"""These are the kernel table's kernels for models without experts. Each class holds one fused matrix."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from executor.backends.cuda.kernels import DTYPE
from executor.backends.kept_weights import FP8_BLOCK, INT4_GROUPS
from executor.models.formats.base import Quantized
from executor.models.formats.fp8 import Fp8
from executor.models.formats.integers import GroupedIntegers
from executor.models.weights import Stored

Part = TypeVar("Part", bound=Quantized)
FP8 = torch.float8_e4m3fn


class QuantizedLinear(ABC, Generic[Part]):
    name: ClassVar[str]  # The kernel table knows it by this name.

    @abstractmethod
    def __init__(self, parts: Sequence[Part]) -> None:
        """The parts are on the device, and their outputs follow one another."""

    @staticmethod
    @abstractmethod
    def takes(part: Stored) -> bool:
        """A checkpoint may leave a module as floats, or store it in another scheme than most."""

    @abstractmethod
    def multiply(self, x: Tensor) -> Tensor:
        """Turn [rows, inputs] into [rows, outputs], without a wait. There is at least one row."""


class RowwiseFp8(QuantizedLinear[Fp8]):
    name = "scaled-mm-fp8"

    def __init__(self, parts: Sequence[Fp8]) -> None:
        self._codes = torch.cat([part.codes for part in parts])
        self._scales = torch.cat([part.scales for part in parts]).view(1, -1)

    @staticmethod
    def takes(part: Stored) -> bool:
        return isinstance(part, Fp8) and part.scales.shape[1] == 1

    def multiply(self, x: Tensor) -> Tensor:
        scaled, scales = _scaled_to(torch.finfo(FP8).max, x)
        return torch._scaled_mm(scaled.to(FP8), self._codes.T, scales, self._scales, out_dtype=DTYPE)


class HopperBlockFp8(QuantizedLinear[Fp8]):
    name = "deepgemm-fp8"

    def __init__(self, parts: Sequence[Fp8]) -> None:
        self._codes, self._scales = fuse_blocks(parts)

    @staticmethod
    def takes(part: Stored) -> bool:
        return has_fp8_blocks(part)

    def multiply(self, x: Tensor) -> Tensor:
        from flashinfer.gemm import fp8_blockscale_gemm_sm90

        # It rounds the inputs itself. Left to choose, it would take another kernel for a few shapes.
        product: Tensor = fp8_blockscale_gemm_sm90(
            x.contiguous(), self._codes, weight_scale=self._scales, backend="deepgemm"
        )
        return product


class BlackwellBlockFp8(QuantizedLinear[Fp8]):
    name = "groupwise-fp8"

    def __init__(self, parts: Sequence[Fp8]) -> None:
        self._codes, scales = fuse_blocks(parts)
        self._scales = scales.T.contiguous()

    @staticmethod
    def takes(part: Stored) -> bool:
        return has_fp8_blocks(part)

    def multiply(self, x: Tensor) -> Tensor:
        from flashinfer.gemm import gemm_fp8_nt_groupwise

        padded = pad(x, (0, 0, 0, -len(x) % 4))  # The kernel takes rows in fours.
        scaled, scales = _scaled_to(torch.finfo(FP8).max, padded.unflatten(1, (-1, FP8_BLOCK)))
        product: Tensor = gemm_fp8_nt_groupwise(
            scaled.flatten(1).to(FP8),
            self._codes,
            scales[..., 0].T.contiguous(),
            self._scales,
            scale_major_mode="MN",
        )
        return product[: len(x)]


class RowwiseInt8(QuantizedLinear[GroupedIntegers]):
    name = "int-mm-int8"

    def __init__(self, parts: Sequence[GroupedIntegers]) -> None:
        self._codes = torch.cat([part.codes for part in parts]).sub_(128).view(torch.int8)
        self._scales = torch.cat([part.scales.float() for part in parts]).view(1, -1)

    @staticmethod
    def takes(part: Stored) -> bool:
        if not isinstance(part, GroupedIntegers):
            return False
        return part.bits == 8 and part.zeros is None and part.scales.shape[1] == 1

    def multiply(self, x: Tensor) -> Tensor:
        scaled, scales = _scaled_to(127, x)
        # Torch refuses 16 rows or fewer.
        codes = pad(scaled.round_().to(torch.int8), (0, 0, 0, -len(x) % 32))
        return (torch._int_mm(codes, self._codes.T)[: len(x)] * scales).mul_(self._scales).to(DTYPE)


class GroupedInt4(QuantizedLinear[GroupedIntegers]):
    """The kernel takes a weight to be (code - 8) * scale + offset, with both in bfloat16."""

    name = "tinygemm-int4"

    def __init__(self, parts: Sequence[GroupedIntegers]) -> None:
        inputs, sizes = parts[0].shape[1], [_group_size(part) for part in parts]
        self._group = max(group for group in INT4_GROUPS if not any(size % group for size in sizes))

        def scales_and_offsets(part: GroupedIntegers) -> Tensor:
            scales = part.scales.float()
            offsets = torch.zeros_like(scales) if part.zeros is None else (8 - part.zeros.float()) * scales
            return torch.stack([scales, offsets], 2).repeat_interleave(_group_size(part) // self._group, 1)

        self._scales = torch.cat(list(map(scales_and_offsets, parts))).transpose(0, 1).to(DTYPE).contiguous()
        pairs = torch.cat([part.codes[:, ::2] << 4 | part.codes[:, 1::2] for part in parts])
        tiles = max(count for count in (2, 4, 8) if inputs % (16 * count) == 0)  # More make wider loads.
        self._codes = torch._convert_weight_to_int4pack(pairs, tiles)

    @staticmethod
    def takes(part: Stored) -> bool:
        return (
            isinstance(part, GroupedIntegers) and part.bits == 4 and _group_size(part) % INT4_GROUPS[0] == 0
        )

    def multiply(self, x: Tensor) -> Tensor:
        return torch._weight_int4pack_mm(x.contiguous(), self._codes, self._group, self._scales)


LINEAR_KERNELS: Mapping[str, type[QuantizedLinear[Any]]] = {
    kernel.name: kernel
    for kernel in (RowwiseFp8, HopperBlockFp8, BlackwellBlockFp8, RowwiseInt8, GroupedInt4)
}


def has_fp8_blocks(part: Stored) -> bool:
    if not isinstance(part, Fp8) or part.group_size != FP8_BLOCK or any(n % FP8_BLOCK for n in part.shape):
        return False
    return part.scales.equal(part.scales[::FP8_BLOCK].repeat_interleave(FP8_BLOCK, 0))


def fuse_blocks(parts: Sequence[Fp8]) -> tuple[Tensor, Tensor]:
    """Give the codes, [outputs, inputs], and a scale for each block, [outputs / 128, inputs / 128]."""
    return torch.cat([part.codes for part in parts]), torch.cat([part.scales[::FP8_BLOCK] for part in parts])


def _group_size(part: GroupedIntegers) -> int:
    return part.shape[1] // part.scales.shape[1]


def _scaled_to(limit: float, x: Tensor) -> tuple[Tensor, Tensor]:
    """Give x / scales, whose last axis reaches `limit` unless it is all zeros, and scales, in float32."""
    scales = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True, dtype=torch.float32)
    scales = scales.clamp_(min=1e-12).div_(limit)
    return x / scales, scales
