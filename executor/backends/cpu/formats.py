"""This module picks the general block format that holds a weight, and packs it. It needs the extension."""

import enum
import math
from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from executor.backends.cpu._native import Codes, Format, Program, Scales, ggml_formats
from executor.models.formats.base import Quantized
from executor.models.formats.fp8 import Fp8
from executor.models.formats.ggml import GgmlBlocks
from executor.models.formats.integers import GroupedIntegers
from executor.models.formats.nvfp4 import BLOCK, Nvfp4
from executor.models.weights import Stored, as_floats

STRIPE, UNIT = 256, 32  # A group of inputs with one scale divides a stripe, and has a unit or more.
SLICE_ROWS = 2048  # A tensor is converted this many rows at a time, to keep the copies small.

BF16 = Format(Codes.BF16, Scales.NONE, UNIT)
INT8 = Format(Codes.INT8, Scales.BF16, UNIT)
INT4 = Format(Codes.INT4, Scales.BF16, UNIT)
K4 = Format(Codes.UINT4, Scales.SIX_BITS_AND_MINIMA, UNIT)
K5 = Format(Codes.UINT5, Scales.SIX_BITS_AND_MINIMA, UNIT)
K6 = Format(Codes.INT6, Scales.BYTES, 16)
_GGML = ggml_formats()
_SCALES = {torch.bfloat16: Scales.BF16, torch.float16: Scales.FP16}


class Role(enum.Enum):
    LAYER = enum.auto()
    SENSITIVE = enum.auto()  # The errors of value and down projections matter most among the layers'.
    TABLE = enum.auto()
    HEAD = enum.auto()  # No later layer averages out its errors.
    ROUTER = enum.auto()  # It is small, and decides which experts run, or how far a gate or a state opens.


_RECIPES: Mapping[str | None, Mapping[Role, Format]] = {
    None: {},
    "int8": {Role.LAYER: INT8, Role.SENSITIVE: INT8, Role.TABLE: INT8, Role.HEAD: INT8},
    "int4": {Role.LAYER: INT4, Role.SENSITIVE: INT4, Role.TABLE: INT8, Role.HEAD: INT8},
    "q4_k": {Role.LAYER: K4, Role.SENSITIVE: K5, Role.TABLE: K4, Role.HEAD: K6},
}
_FINER = {K4: K5, K5: K6, K6: INT8}


def format_for_floats(quantize: str | None, role: Role, inputs: int) -> Format:
    chosen = _RECIPES[quantize].get(role, BF16)
    # Q4_K_M gives such widths more bits, and `q4_k` is to be as good for every model.
    return _FINER.get(chosen, chosen) if inputs % STRIPE else chosen


def exact_format(stored: Stored) -> Format | None:
    """Return the format that holds quantised weights as they are, if one does."""
    match stored:
        case GgmlBlocks(kind=kind):
            return _GGML.get(kind.name)
        case Nvfp4():
            return Format(Codes.FP4, Scales.BF16, BLOCK)
        case Fp8() if (group := _group(stored)) >= UNIT:
            return Format(Codes.FP8, Scales.FP32, group)
        case GroupedIntegers(bits=4 | 8, zeros=None) if (group := _group(stored)) >= UNIT:
            codes = Codes.INT4 if stored.bits == 4 else Codes.INT8
            return Format(codes, _SCALES.get(stored.scales.dtype, Scales.FP32), group)
        case GroupedIntegers(bits=4 | 8) if (group := _group(stored)) >= UNIT:
            return Format(Codes.UINT4 if stored.bits == 4 else Codes.UINT8, Scales.FP32_AND_ZEROS, group)
    return None


def new_matrix(program: Program, stored: Stored, for_floats: Format) -> int:
    """Floats, and weights that no format holds as they are, become `for_floats`."""
    outputs, inputs = stored.shape
    matrix = program.new_matrix(outputs, inputs, exact_format(stored) or for_floats, _factor(stored))
    pack(program, matrix, stored)
    return matrix


def layout_of(stored: Stored) -> object:
    """Weights with equal layouts can be packed into the same matrix."""
    return (
        (stored.layout, _factor(stored)) if isinstance(stored, Quantized) and exact_format(stored) else None
    )


def pack(program: Program, matrix: int, stored: Stored) -> None:
    exact = exact_format(stored)
    for first in range(0, stored.shape[0], SLICE_ROWS):
        part = stored[first : first + SLICE_ROWS].to(torch.device("cpu"))
        if exact is None:
            program.pack_floats(matrix, first, _view(as_floats(part).bfloat16(), torch.uint16))
        elif isinstance(part, GgmlBlocks):
            program.pack_ggml(matrix, first, part.kind.name, _view(part.blocks, torch.uint8))
        else:
            assert isinstance(part, Nvfp4 | Fp8 | GroupedIntegers)
            codes, scales, zeros = _plain_form(part, exact.group)
            bits = scales.view(torch.uint16).int() if scales.itemsize == 2 else scales
            points = None if zeros is None else _view(zeros, torch.uint8)
            program.pack_codes(matrix, first, _view(codes, torch.uint8), _view(bits, torch.uint32), points)


def _factor(stored: Stored) -> float:
    """The FP4 levels are doubled, to make them whole numbers."""
    return stored.factor / 2 if isinstance(stored, Nvfp4) else 1


def _stored_group(stored: Fp8 | GroupedIntegers) -> int:
    if stored.scales.shape[1] == 1:
        return STRIPE * math.ceil(stored.shape[1] / STRIPE)
    return stored.group_size if isinstance(stored, Fp8) else stored.shape[1] // stored.scales.shape[1]


def _group(stored: Fp8 | GroupedIntegers) -> int:
    return math.gcd(_stored_group(stored), STRIPE)


def _plain_form(part: Nvfp4 | Fp8 | GroupedIntegers, group: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """Give a byte for each input, and a scale and perhaps a zero point for each `group` of them."""
    if isinstance(part, Nvfp4):
        codes = torch.stack([part.codes & 0xF, part.codes >> 4], -1).flatten(1)
        return codes, part.block_scales.bfloat16(), None

    def regrouped(values: Tensor) -> Tensor:
        return values[:, torch.arange(0, part.shape[1], group) // _stored_group(part)]

    if isinstance(part, Fp8):
        # The kernel would read a NaN code as a number, so the row's scales carry it.
        has_nan = (part.codes.view(torch.uint8) & 0x7F).amax(1, keepdim=True) == 0x7F
        return part.codes, regrouped(part.scales.masked_fill(has_nan, torch.nan)), None
    if part.zeros is not None:
        return part.codes, regrouped(part.scales.float()), regrouped(part.zeros)
    return part.codes, regrouped(part.scales if part.scales.dtype in _SCALES else part.scales.float()), None


def _view(tensor: Tensor, dtype: torch.dtype) -> NDArray[np.generic]:
    """Numpy has neither bfloat16 nor float8, so the extension takes their bits."""
    return tensor.contiguous().view(dtype).numpy()
