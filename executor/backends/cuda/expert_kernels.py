"""These are the expert kernels of the kernel table.

Each takes x [rows, hidden], each row's experts [rows, top_k] int32 and their weights [rows, top_k] float32.
It gives [rows, hidden]: the weighted sum over those of the experts that this rank holds.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from executor.backends.cuda import invariant
from executor.backends.cuda.expert_weights import FloatExperts, Fp4Experts, Fp4Projection, Fp8Experts
from executor.backends.cuda.kernels import DTYPE
from executor.backends.kernel_table import BATCH_INVARIANT
from executor.backends.reference.activations import gated
from executor.models.formats.nvfp4 import BLOCK
from executor.models.operations import ClampedGate, Gate, GeluGate, Mixture
from phases.contract.kernels import UP_GATE

# It takes sorted rows, [experts, outputs, inputs], and where each expert's rows end.
GroupedProduct = Callable[[Tensor, Tensor, Tensor], Tensor]


@attrs.frozen
class ExpertKernel:
    name: str  # The kernel table knows it by this name.
    multiply: Callable[[Mixture, Any, Tensor, Tensor, Tensor], Tensor]
    form: type[FloatExperts | Fp4Experts | Fp8Experts]  # It takes its weights in this form.


def cutlass(mixture: Mixture, held: Fp4Experts, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    def scales(projection: Fp4Projection) -> list[Tensor]:
        return [projection.input_scales, projection.block_scales.view(torch.int32), projection.alphas]

    # The type tells the kernel that the codes are NVFP4.
    codes = held.first.codes.view(torch.int64), held.down.codes.view(torch.int64)
    return _fused_moe(mixture, x, experts, weights, *codes, DTYPE, [*scales(held.first), *scales(held.down)])


def cutlass_fp8(mixture: Mixture, held: Fp8Experts, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    stored = held.first, held.down, DTYPE, [held.first_scales, held.down_scales]
    return _fused_moe(mixture, x, experts, weights, *stored, use_deepseek_fp8_block_scale=True)


def _fused_moe(mixture: Mixture, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    from flashinfer.fused_moe import cutlass_fused_moe

    output, count = torch.empty_like(x), len(mixture.experts)
    cutlass_fused_moe(
        x,
        *arguments,
        ep_size=mixture.router.shape[0] // count,
        ep_rank=mixture.first // count,
        output=output,
        use_fused_finalize=False,  # That one sums with atomics, differently each time.
        **options,
    )
    return output


def cutedsl(mixture: Mixture, held: Fp4Experts, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    import flashinfer

    (rows, hidden), count = x.shape, len(mixture.experts)
    local, is_held = _local(mixture, experts)
    takes = _routed(mixture, experts).any(1)  # [rows, held experts]
    sizes = takes.sum(0, dtype=torch.int32)
    places = local * rows + takes.cumsum(0).gather(1, local) - 1  # They index a flat [held experts, rows].
    padded = x.new_empty(count * rows + 1, hidden)  # Other ranks' picks go to the spare row.
    padded.index_copy_(
        0, places.where(is_held, count * rows).flatten(), x.repeat_interleave(mixture.top_k, 0)
    )

    def multiply(inputs: tuple[Tensor, Tensor], projection: Fp4Projection) -> Tensor:
        _, outputs, blocks = projection.block_scales.shape
        tiles = projection.block_scales.view(count, outputs // 128, blocks // 4, 32, 4, 4)
        product = x.new_empty(count, rows, outputs)
        # It takes every tensor as a view with the experts last.
        flashinfer.gemm.grouped_gemm_nt_masked(
            inputs,
            (projection.codes.permute(1, 2, 0), tiles.permute(3, 4, 1, 5, 2, 0)),
            product.permute(1, 2, 0),
            sizes,
            ab_dtype="float4_e2m1fn",
            sf_dtype="float8_e4m3fn",
            c_dtype="bfloat16",
            sf_vec_size=BLOCK,
            alpha=projection.alphas,
            alpha_dtype="float32",
        )
        return product

    grouped = padded[:-1].view(count, rows, hidden)
    halves = multiply(
        flashinfer.scaled_fp4_grouped_quantize(grouped, sizes, held.first.input_scales), held.first
    )
    if held.layout == UP_GATE:
        halves = halves.roll(halves.shape[2] // 2, 2)
    inner = flashinfer.silu_and_mul_scaled_nvfp4_experts_quantize(halves, sizes, held.down.input_scales)
    outputs = multiply(inner, held.down).flatten(0, 1).index_select(0, places.clamp(min=0).flatten())
    return _weighted_sum(outputs, weights, is_held)


def grouped_mm(mixture: Mixture, held: FloatExperts, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    def multiply(inputs: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        return torch.nn.functional.grouped_mm(inputs, matrices.mT, offs=ends)

    return _weighted_sum(
        _by_expert(mixture, held, x, experts, multiply), weights, _local(mixture, experts)[1]
    )


def invariant_mm(mixture: Mixture, held: FloatExperts, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """It holds every expert. The picks are added one by one, since torch orders a sum by the whole shape."""
    outputs = _by_expert(mixture, held, x, experts, invariant.multiply).unflatten(0, weights.shape)
    total: Tensor = functools.reduce(torch.add, (outputs * weights[..., None]).unbind(1))
    return total.to(DTYPE)


def _by_expert(
    mixture: Mixture, held: FloatExperts, x: Tensor, experts: Tensor, multiply: GroupedProduct
) -> Tensor:
    """Sorts the picks by expert, and gives their outputs in their first order, as [rows * top_k, hidden]."""
    local, is_held = _local(mixture, experts)
    order = local.where(is_held, len(mixture.experts)).flatten().argsort()  # Other ranks' picks come last.
    ends = _routed(mixture, experts).sum((0, 1)).cumsum(0, dtype=torch.int32)
    # Torch wants a row beyond the last group.
    inputs = x.index_select(0, torch.nn.functional.pad(order // mixture.top_k, (0, 1)))
    halves = multiply(inputs, held.first, ends)
    if held.biases:
        halves[:-1] += held.biases[0][local.flatten()[order]]
    outputs = multiply(_gate(mixture.gate, halves), held.down, ends)
    outputs = outputs.index_select(0, order.argsort())
    if held.biases:
        outputs += held.biases[1][local.flatten()]
    return outputs


def batched_mm(mixture: Mixture, held: FloatExperts, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """Every expert takes every row. That is more work, but no size depends on the routing."""
    (rows, _), count = x.shape, len(mixture.experts)
    local, is_held = _local(mixture, experts)
    halves = torch.bmm(x.expand(count, -1, -1), held.first.mT)
    if held.biases:
        halves += held.biases[0][:, None]
    inner = _gate(mixture.gate, halves.flatten(0, 1)).unflatten(0, (count, rows))
    places = local * rows + torch.arange(rows, device=x.device)[:, None]
    outputs = torch.bmm(inner, held.down.mT).flatten(0, 1).index_select(0, places.flatten())
    if held.biases:
        outputs += held.biases[1][local.flatten()]
    return _weighted_sum(outputs, weights, is_held)


EXPERT_KERNELS: Mapping[str, ExpertKernel] = {
    kernel.name: kernel
    for kernel in (
        ExpertKernel("cutedsl-nvfp4", cutedsl, Fp4Experts),
        ExpertKernel("cutedsl-nvfp4-swapped", cutedsl, Fp4Experts),
        ExpertKernel("cutlass-nvfp4", cutlass, Fp4Experts),
        ExpertKernel("cutlass-fp8", cutlass_fp8, Fp8Experts),
        ExpertKernel("grouped-mm", grouped_mm, FloatExperts),
        ExpertKernel("grouped-mm-eager", grouped_mm, FloatExperts),
        ExpertKernel("batched-mm", batched_mm, FloatExperts),
        ExpertKernel(BATCH_INVARIANT, invariant_mm, FloatExperts),
    )
}


def _gate(kind: Gate, halves: Tensor) -> Tensor:
    import flashinfer

    if isinstance(kind, ClampedGate):
        return gated(kind, *halves.float().chunk(2, 1)).to(DTYPE)
    kernel = flashinfer.gelu_tanh_and_mul if isinstance(kind, GeluGate) else flashinfer.silu_and_mul
    inner: Tensor = kernel(halves)
    return inner


def _local(mixture: Mixture, experts: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each pick's number among the held experts, kept in range, and whether it is one of them."""
    local = experts.long() - mixture.first
    within = local.clamp(0, len(mixture.experts) - 1)
    return within, within == local


def _routed(mixture: Mixture, experts: Tensor) -> Tensor:
    """Says which held expert each pick goes to, as [rows, top_k, held experts] bool."""
    return experts[..., None] == mixture.first + torch.arange(len(mixture.experts), device=experts.device)


def _weighted_sum(outputs: Tensor, weights: Tensor, is_held: Tensor) -> Tensor:
    """`outputs` is [rows * top_k, hidden]. Other ranks' picks were never written, and may be NaN."""
    weighted: Tensor = outputs.unflatten(0, weights.shape) * weights[..., None]
    return weighted.where(is_held[..., None], 0).sum(1).to(DTYPE)
