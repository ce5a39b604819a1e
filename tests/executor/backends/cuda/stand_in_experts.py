"""Stand-ins for FlashInfer's FP4 expert kernels, from the layouts and checks in its source.

They round inputs to FP4 as the real ones do, so a wrong scale saturates or vanishes.
"""

import ast
import functools
import inspect
import re
import sys
import types
from pathlib import Path

import torch

from tests.executor.backends.cuda.recorded_graph import kernel
from tests.executor.backends.cuda.stand_in_kernels import require, require_bfloat16, require_int32
from tests.executor.backends.cuda.stand_in_quantized import block_scaled_moe

LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn


def quantize(x, global_scale):
    """[rows, k] becomes codes [rows, k / 2] and block scales [rows, k / 16]."""
    blocks = (x.float() * global_scale).unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(2) / 6).clamp(max=448).to(FP8).float()
    codes = ((blocks / scales[..., None]).nan_to_num(0, 0, 0)[..., None] - LEVELS).abs().argmin(3).flatten(1)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8), scales


def dequantize(codes, scales):
    require(codes.dtype == torch.uint8, f"codes are {codes.dtype}")
    values = torch.stack([LEVELS[(codes % 16).long()], LEVELS[(codes // 16).long()]], 2).flatten(1)
    return values * scales.repeat_interleave(16, 1)


def places(rows, blocks):
    """Where scale [row, block] lies in memory: tiles of [32, 4, 4], by row tile and then by block tile."""
    row, block = torch.arange(rows)[:, None], torch.arange(blocks)
    return (row // 128 * -(-blocks // 4) + block // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4


def unswizzle(scales, rows, blocks):
    return scales.view(torch.uint8).flatten()[places(rows, blocks)].view(FP8).float()


def require_per_expert(count, **tensors):
    for name, tensor in tensors.items():
        require(
            tensor.dtype == torch.float32 and tensor.shape == (count,), f"{name} must be float32 [experts]"
        )


def cutlass_fused_moe(
    output, x, experts, weights, fc1, fc1_bias, fc2, fc2_bias, dtype, scales, *rest, **options
):
    ep_size, ep_rank = rest[10:12]
    require(dtype == torch.bfloat16 and fc1_bias is None and fc2_bias is None, "bfloat16 and no biases")
    launch = block_scaled_moe if options["use_deepseek_fp8_block_scale"] else _cutlass
    launch(output, x, experts, weights, fc1, fc2, ep_size, ep_rank, *scales)
    return [output]


@kernel
def _cutlass(output, x, experts, weights, fc1, fc2, ep_size, ep_rank, *scales):
    fc1_input, fc1_blocks, fc1_alpha, fc2_input, fc2_blocks, fc2_alpha = scales
    count, hidden, inner = len(fc2), fc2.shape[1], fc2.shape[2] * 16
    require_bfloat16(x=x, output=output)
    require_int32(experts=experts, fc1_blocks=fc1_blocks, fc2_blocks=fc2_blocks)
    require(weights.dtype == torch.float32 and weights.shape == experts.shape, "routing weights")
    require(fc1.dtype == fc2.dtype == torch.int64, "only int64 is taken for NVFP4")
    require(fc1.shape == (count, 2 * inner, hidden // 16), "the shape of the first weights")
    require(fc1_blocks.shape == (count, 2 * inner, hidden // 64), "the shape of the first block scales")
    require(fc2_blocks.shape == (count, hidden, inner // 64), "the shape of the second block scales")
    require_per_expert(
        count, fc1_input=fc1_input, fc1_alpha=fc1_alpha, fc2_input=fc2_input, fc2_alpha=fc2_alpha
    )
    require(experts.min() >= 0 and experts.max() < count * ep_size, "experts out of range")

    def multiply(inputs, input_scale, codes, blocks):
        matrix = dequantize(codes.view(torch.uint8), unswizzle(blocks, len(codes), inputs.shape[1] // 16))
        return dequantize(*quantize(inputs, input_scale)) @ matrix.T

    total = torch.zeros(x.shape)
    for e in range(count):
        rows, picks = (experts == ep_rank * count + e).nonzero(as_tuple=True)
        up, gate = (multiply(x[rows], fc1_input[e], fc1[e], fc1_blocks[e]) * fc1_alpha[e]).chunk(2, 1)
        down = (
            multiply(torch.nn.functional.silu(gate) * up, fc2_input[e], fc2[e], fc2_blocks[e]) * fc2_alpha[e]
        )
        total[rows] += weights[rows, picks, None] * down
    output.copy_(total)


def grouped_quantize(x, sizes, global_scales, gated):
    count, rows, width = x.shape[0], x.shape[1], x.shape[2] // (2 if gated else 1)
    codes = torch.empty(count, rows, width // 2, dtype=torch.uint8)
    scales = torch.empty(count, -(-rows // 128), -(-width // 64), 32, 4, 4, dtype=FP8)
    _grouped_quantize(codes, scales, x, sizes, global_scales, gated)
    return codes.permute(1, 2, 0), scales.permute(3, 4, 1, 5, 2, 0)


@kernel
def _grouped_quantize(codes, scales, x, sizes, global_scales, gated):
    require_bfloat16(x=x)
    require_int32(mask=sizes)
    require(x.is_contiguous() and sizes.shape == (len(x),) and sizes.max() <= x.shape[1], "grouped layout")
    require_per_expert(len(x), global_scales=global_scales)
    for e, size in enumerate(sizes.tolist()):
        rows = x[e, :size].float()
        if gated:
            gate, up = rows.chunk(2, 1)
            rows = torch.nn.functional.silu(gate) * up
        codes[e, :size], blocks = quantize(rows, global_scales[e])
        scales[e].view(torch.uint8).view(-1)[places(*blocks.shape)] = blocks.to(FP8).view(torch.uint8)


@functools.cache
def masked_gemm_signature():
    """Read from the source, which cannot be imported without the CuTe DSL."""
    kernels = Path(sys.modules["flashinfer"].__file__).parent / "gemm" / "kernels"
    tree = ast.parse((kernels / "grouped_gemm_masked_wrapper.py").read_text())
    (real,) = [n.args for n in tree.body if getattr(n, "name", "") == "grouped_gemm_nt_masked"]
    # What it takes through **kwargs, it takes out of them by name.
    extra = set(
        re.findall(r'kwargs\.pop\("(\w+)"', (kernels / "grouped_gemm_masked_blackwell.py").read_text())
    )
    kind = inspect.Parameter
    return inspect.Signature(
        [kind(argument.arg, kind.POSITIONAL_OR_KEYWORD) for argument in real.args]
        + [
            kind(argument.arg, kind.KEYWORD_ONLY, default=None if default else kind.empty)
            for argument, default in zip(real.kwonlyargs, real.kw_defaults, strict=True)
        ]
        + [kind(name, kind.KEYWORD_ONLY, default=None) for name in extra]
    )


def grouped_gemm_nt_masked(*arguments, **options):
    given = masked_gemm_signature().bind(*arguments, **options).arguments
    types = [given[name] for name in ("ab_dtype", "sf_dtype", "c_dtype", "sf_vec_size", "alpha_dtype")]
    require(types == ["float4_e2m1fn", "float8_e4m3fn", "bfloat16", 16, "float32"], f"types {types}")
    _masked_gemm(*given["lhs"], *given["rhs"], given["out"], given["masked_m"], given["alpha"])


@kernel
def _masked_gemm(a, a_scales, b, b_scales, out, sizes, alpha):
    # The kernel is given pointers, so only the order in memory counts.
    a, b, out = (tensor.permute(2, 0, 1) for tensor in (a, b, out))
    a_scales, b_scales = (tensor.permute(5, 2, 4, 0, 1, 3) for tensor in (a_scales, b_scales))
    require(all(t.is_contiguous() for t in (a, b, out, a_scales, b_scales)), "experts must be outermost")
    require(a_scales.dtype == b_scales.dtype == FP8 and out.shape == (*a.shape[:2], b.shape[1]), "operands")
    require_bfloat16(out=out)
    require_int32(masked_m=sizes)
    require_per_expert(len(a), alpha=alpha)
    out.fill_(torch.nan)
    blocks = a.shape[2] // 8
    for e, size in enumerate(sizes.tolist()):
        left = dequantize(a[e, :size], unswizzle(a_scales[e], size, blocks))
        out[e, :size] = alpha[e] * left @ dequantize(b[e], unswizzle(b_scales[e], b.shape[1], blocks)).T


def replacements(flashinfer):
    """(module, name, value): everything under FlashInfer's public functions that needs a GPU."""
    core, fp4 = flashinfer.fused_moe.core, sys.modules["flashinfer.quantization.fp4_quantization"]
    compiled = types.SimpleNamespace(
        cutlass_fused_moe=cutlass_fused_moe,
        scaled_fp4_grouped_quant_sm100=lambda x, scales, mask, _: grouped_quantize(x, mask, scales, False),
        silu_and_mul_scaled_nvfp4_experts_quantize_sm100=lambda *given: grouped_quantize(*given[:3], True),
    )
    return [
        *((module, "get_compute_capability", lambda _: (10, 0)) for module in (fp4, flashinfer.activation)),
        *(
            (module, "get_fp4_quantization_module", lambda _: compiled)
            for module in (fp4, flashinfer.activation)
        ),
        (core, "get_cutlass_fused_moe_module", lambda _: compiled),
    ]
