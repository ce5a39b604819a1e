"""Small random models are stored in the forms that the FP8 and integer kernels take."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from benchmarks.gpu_check import models
from executor import Checkpoint
from executor.models import quantization
from executor.models.formats.fp8 import Fp8
from executor.models.formats.integers import GroupedIntegers
from executor.models.weights import Stored, Weight, WeightSource, as_floats

_BLOCK = 128


def _fp8_blocks(matrix: Tensor) -> Fp8:
    peaks = matrix.abs().unflatten(1, (-1, _BLOCK)).unflatten(0, (-1, _BLOCK)).amax((1, 3))
    scales = peaks.repeat_interleave(_BLOCK, 0) / 448
    return Fp8((matrix / scales.repeat_interleave(_BLOCK, 1)).to(torch.float8_e4m3fn), scales, _BLOCK)


def _fp8_channels(matrix: Tensor) -> Fp8:
    scales = matrix.abs().amax(1, keepdim=True) / 448
    return Fp8((matrix / scales).to(torch.float8_e4m3fn), scales, matrix.shape[1])


def _int8_channels(matrix: Tensor) -> GroupedIntegers:
    scales = matrix.abs().amax(1, keepdim=True) / 127
    return GroupedIntegers((matrix / scales + 128).round().to(torch.uint8), 8, scales)


def _int4_groups(matrix: Tensor) -> GroupedIntegers:
    groups = matrix.unflatten(1, (-1, _BLOCK))
    scales = (groups.amax(2) - groups.amin(2)) / 15
    zeros = (-groups.amin(2) / scales).round().clamp(0, 15)
    codes = (groups / scales[..., None] + zeros[..., None]).round().clamp(0, 15)
    return GroupedIntegers(codes.flatten(1).to(torch.uint8), 4, scales.half(), zeros.to(torch.uint8))


def _by_channel(kind: str) -> Mapping[str, Any]:
    both = {"num_bits": 8, "type": kind}
    groups = {"all": {"weights": both | {"strategy": "channel"}, "input_activations": both}}
    return {"quant_method": "compressed-tensors", "format": f"{kind}-quantized", "config_groups": groups}


_FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}


def quantized_models() -> list[Checkpoint]:
    dense, mixture = models.FAMILIES["Qwen3"], {**models.MIXTURE, "moe_intermediate_size": 512}
    return [
        _stored_as(dense, _FP8_BLOCKS, _fp8_blocks),
        _stored_as(mixture, _FP8_BLOCKS, _fp8_blocks),
        _stored_as(dense, _by_channel("float"), _fp8_channels),
        _stored_as(dense, _by_channel("int"), _int8_channels),
        _stored_as(dense, {"quant_method": "awq", "group_size": _BLOCK}, _int4_groups),
    ]


def _stored_as(
    config: Mapping[str, Any], settings: Mapping[str, Any], quantize: Callable[[Tensor], Stored]
) -> Checkpoint:
    model, form = models.random_model(config), quantization.parse({"quantization_config": settings}, None)
    assert form is not None
    weights = functools.partial(_Quantizing, model.open_weights(), quantize)
    return attrs.evolve(model, description=form.describe(model.description), open_weights=weights)


@attrs.frozen
class _Quantizing:
    floats: WeightSource
    quantize: Callable[[Tensor], Stored]

    def read(self, weight: Weight) -> Stored:
        tensor = as_floats(self.floats.read(weight))
        if not weight.name.endswith("_proj.weight"):
            return tensor
        # Neighbouring blocks differ in size, so that a scale in the wrong place shows.
        rows, columns = (torch.arange(size, device=tensor.device) // _BLOCK for size in tensor.shape)
        return self.quantize(tensor * (0.4 + (rows[:, None] + 2 * columns) % 5 / 4))
