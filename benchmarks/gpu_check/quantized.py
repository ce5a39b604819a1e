"""Small random models are stored in every weight format, and run on every kernel."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any
from zlib import crc32

import attrs
import gguf
import torch
from torch import Tensor

from benchmarks.gpu_check import families
from benchmarks.gpu_check.checks import TREE, shadowed
from benchmarks.gpu_check.rig import Figures, Rig
from executor import Checkpoint
from executor.backends.kernel_table import KERNELS, TARGET_PHASES, Entry
from executor.models import quantization
from executor.models.description import Precision
from executor.models.formats.fp8 import Fp8
from executor.models.formats.ggml import GgmlBlocks
from executor.models.formats.integers import GroupedIntegers
from executor.models.formats.nvfp4 import BLOCK, Nvfp4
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


def _ggml(kind: gguf.GGMLQuantizationType) -> Callable[[Tensor], Stored]:
    def quantize(matrix: Tensor) -> GgmlBlocks:
        return GgmlBlocks(torch.from_numpy(gguf.quants.quantize(matrix.float().cpu().numpy(), kind)), kind)

    return quantize


def stored_models(rig: Rig) -> list[Checkpoint]:
    """Every precision has a model here, and every kernel one that it can run."""
    dense, mixture = (rig.model(families.settings(name)) for name in ("qwen3", "qwen3_moe"))
    nvfp4 = attrs.evolve(mixture, open_weights=functools.partial(_Nvfp4Experts, mixture.open_weights()))
    return [
        dense,
        mixture,
        _stored_as(dense, _FP8_BLOCKS, _fp8_blocks),
        _stored_as(mixture, _FP8_BLOCKS, _fp8_blocks),
        _stored_as(dense, _by_channel("float"), _fp8_channels),
        _stored_as(dense, _by_channel("int"), _int8_channels),
        _stored_as(dense, {"quant_method": "awq", "group_size": _BLOCK}, _int4_groups),
        _stored_as(mixture, {"quant_method": "mxfp4"}, _ggml(gguf.GGMLQuantizationType.MXFP4)),
        _labelled(_quantized(dense, _ggml(gguf.GGMLQuantizationType.Q8_0)), Precision.GGML),
        _labelled(nvfp4, Precision.NVFP4),
        _labelled(nvfp4, Precision.NVFP4_WEIGHTS),
    ]


def check_format(rig: Rig, precision: Precision) -> Figures:
    model = next(model for model in stored_models(rig) if model.description.precision is precision)
    return shadowed(rig, model, model, TREE)


def check_kernel(rig: Rig, entry: Entry) -> Figures:
    """A kernel that leaves phases out runs beside one of its layout that has them, and stands no higher."""
    gpu, kernel = rig.gpu().capability, entry.kernel
    if entry.gpus and gpu not in entry.gpus:
        return {"skipped": f"needs a compute capability {entry.gpus}"}
    model = next(model for model in stored_models(rig) if entry.unfit(model.description, "cuda", gpu) is None)
    names = [kernel.name]
    if missing := [phase for phase in TARGET_PHASES if not kernel.serves(phase, kernel.layout)]:
        fit = [
            other.kernel
            for other in KERNELS
            if other.experts and not other.unfit(model.description, "cuda", gpu)
        ]
        names.append(
            [own.name for own in fit if all(own.serves(phase, kernel.layout) for phase in missing)][-1]
        )
    figures = shadowed(rig, model, model, TREE, kernels=names)
    return figures | {"passed": figures["passed"] and kernel.name in figures["target_kernels"]}


def _labelled(model: Checkpoint, precision: Precision) -> Checkpoint:
    return attrs.evolve(model, description=attrs.evolve(model.description, precision=precision))


def _quantized(model: Checkpoint, quantize: Callable[[Tensor], Stored]) -> Checkpoint:
    return attrs.evolve(model, open_weights=functools.partial(_Quantizing, model.open_weights(), quantize))


def _stored_as(
    model: Checkpoint, settings: Mapping[str, Any], quantize: Callable[[Tensor], Stored]
) -> Checkpoint:
    form = quantization.parse({"quantization_config": settings}, None)
    assert form is not None
    return attrs.evolve(_quantized(model, quantize), description=form.describe(model.description))


@attrs.frozen
class _Nvfp4Experts:
    floats: WeightSource

    def read(self, weight: Weight) -> Stored:
        if weight.stacked is None:
            return self.floats.read(weight)
        (outputs, inputs), generator = (
            weight.shape,
            torch.Generator().manual_seed(crc32(weight.name.encode())),
        )
        codes = torch.randint(256, (outputs, inputs // 2), generator=generator, dtype=torch.uint8)
        blocks = torch.randint(64, 448, (outputs, inputs // BLOCK), generator=generator).to(
            torch.float8_e4m3fn
        )
        # Codes have a spread of 3 and blocks of 280; inputs stay below 16.
        overall = (0.5 + float(torch.rand(1, generator=generator))) / (3 * 280 * math.sqrt(inputs))
        return Nvfp4(codes, blocks, overall, input_scale=16 / (6 * 448), divides=False)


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
