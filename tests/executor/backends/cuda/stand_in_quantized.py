"""Stand-ins for the FP8 and integer kernels, with the checks that their CUDA sources make or leave out.

Torch's go through its meta kernels, as CUDA tensors, and then run on its CPU kernels. FlashInfer's lie under
its own Python.
"""

import functools
import types

import torch
from torch._subclasses import FakeTensorMode

from tests.executor.backends.cuda.recorded_graph import kernel
from tests.executor.backends.cuda.stand_in_kernels import require, require_bfloat16, require_int32

FP8, BLOCK = torch.float8_e4m3fn, 128
device = types.SimpleNamespace(capability=(9, 0))  # FlashInfer sees the newest stand-in GPU.


@functools.cache
def _meta(name, arguments, options):
    with FakeTensorMode():
        fakes = [
            torch.empty_strided(*given[:2], dtype=given[2], device="cuda")
            if isinstance(given, tuple)
            else given
            for given in arguments
        ]
        result = getattr(torch, name)(*fakes, **dict(options))
    return result.shape, result.dtype


def through_meta(function):
    """The real operator's schema and meta kernel take the arguments, and give the output's shape and type."""
    launch = kernel(lambda output, *arguments: output.copy_(function(*arguments).view(output.shape)))

    def call(*arguments, **options):
        layouts = tuple((a.shape, a.stride(), a.dtype) if torch.is_tensor(a) else a for a in arguments)
        shape, dtype = _meta(function.__name__, layouts, tuple(options.items()))
        launch(output := torch.empty(shape, dtype=dtype), *arguments)
        return output

    return staticmethod(call)


def require_contiguous(dtype, **tensors):
    for name, tensor in tensors.items():
        require(tensor.dtype == dtype and tensor.is_contiguous(), f"{name} must be contiguous {dtype}")


class TorchOnCuda:
    """What the quantised kernels see as `torch`."""

    @through_meta
    def _scaled_mm(a, b, a_scales, b_scales):
        require(device.capability >= (8, 9), "FP8 needs compute capability 8.9")
        require(a.float().isfinite().all(), "an input was out of range")
        return torch._scaled_mm(a, b, a_scales, b_scales, out_dtype=torch.bfloat16)

    @through_meta
    def _int_mm(a, b):
        require(len(a) > 16 and not any(size % 8 for size in b.shape), f"sizes {a.shape} and {b.shape}")
        require_contiguous(torch.int8, a=a, b=b.T)
        return torch._int_mm(a, b)

    @through_meta
    def _convert_weight_to_int4pack(pairs, tiles):
        require_contiguous(torch.uint8, pairs=pairs)
        require(tiles in (2, 4, 8) and 2 * pairs.shape[1] % (16 * tiles) == 0, f"{tiles} inner tiles")
        return pairs.view(torch.int32)  # The real order is the kernel's own affair.

    @through_meta
    def _weight_int4pack_mm(x, packed, group, scales):
        require_contiguous(torch.bfloat16, x=x, scales=scales)
        pairs = packed.view(torch.uint8).view(8 * len(packed), -1)
        require(group in (32, 64, 128, 256) and x.shape[1] == 2 * pairs.shape[1], "the group or the inputs")
        require(scales.shape == (x.shape[1] / group, len(pairs), 2), f"scales {scales.shape}")
        codes = torch.stack([pairs // 16, pairs % 16], 2).flatten(1).int()  # The even input is the high half.
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 2)
        return torch._weight_int4pack_mm_for_cpu(x.float(), packed, group, scales.float())

    def __getattr__(self, name):
        return getattr(torch, name)


def widen(codes, scales, height=BLOCK):
    require_contiguous(FP8, codes=codes)
    require(scales.shape == (len(codes) / height, codes.shape[1] / BLOCK), f"scales {scales.shape}")
    return codes.float() * torch.kron(scales.contiguous(), torch.ones(height, BLOCK))


def rounded(x):
    """Each run of 128 inputs becomes FP8, with a scale of its own."""
    runs = x.float().unflatten(1, (-1, BLOCK))
    scales = runs.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
    return ((runs / scales).to(FP8).float() * scales).flatten(1)


@kernel
def hopper_gemm(x, codes, output, input_scales, scales):
    require(input_scales is None, "it rounds the inputs itself")
    require_contiguous(torch.bfloat16, x=x, output=output)
    require_contiguous(torch.float32, scales=scales)
    output.copy_(rounded(x) @ widen(codes, scales).T)


@kernel
def blackwell_gemm(workspace, a, b, a_scales, b_scales, output, m, n, k, major, mma_sm=1):
    require((m, n, k, major) == (1, BLOCK, BLOCK, "MN") and len(a) % 4 == 0, "the granularity or the rows")
    require_contiguous(torch.float32, a_scales=a_scales, b_scales=b_scales)
    require_contiguous(torch.bfloat16, output=output)
    output.copy_(widen(a, a_scales.T, 1) @ widen(b, b_scales.T).T)


@kernel
def block_scaled_moe(output, x, experts, weights, fc1, fc2, ep_size, ep_rank, fc1_scales, fc2_scales):
    require_bfloat16(x=x, output=output)
    require_int32(experts=experts)
    require_contiguous(torch.float32, weights=weights, fc1_scales=fc1_scales, fc2_scales=fc2_scales)
    require_contiguous(FP8, fc1=fc1, fc2=fc2)
    require(experts.min() >= 0 and experts.max() < len(fc1) * ep_size, "experts out of range")
    total = torch.zeros(x.shape)
    for e in range(len(fc1)):
        rows, picks = (experts == ep_rank * len(fc1) + e).nonzero(as_tuple=True)
        up, gate = (rounded(x[rows]) @ widen(fc1[e], fc1_scales[e]).T).chunk(2, 1)
        down = rounded(torch.nn.functional.silu(gate) * up) @ widen(fc2[e], fc2_scales[e]).T
        total[rows] += weights[rows, picks, None] * down
    output.copy_(total)


def replacements(flashinfer):
    """(module, name, value): everything under FlashInfer's public functions that needs a GPU."""
    gemm, core = flashinfer.gemm.gemm_base, flashinfer.fused_moe.core
    hopper = types.SimpleNamespace(get_workspace_size=lambda *sizes: 0, run_gemm=hopper_gemm)
    blackwell = types.SimpleNamespace(gemm_fp8_nt_groupwise=blackwell_gemm)
    return [
        *(
            (module, "get_compute_capability", lambda _: device.capability)
            for module in (gemm, core, flashinfer.utils)
        ),
        (core, "is_cuda_version_at_least", lambda _: True),
        (gemm, "is_sm100a_supported", lambda _: device.capability[0] == 10),
        (gemm, "is_sm12x_supported", lambda _: device.capability[0] == 12),
        (gemm, "_get_stream_cache_buf", lambda *_: None),
        (gemm, "get_fp8_blockscale_gemm_runner_sm90", lambda: hopper),
        (gemm, "get_gemm_sm100_module", lambda: blackwell),
        (gemm, "get_gemm_sm120_module", lambda: blackwell),
    ]
