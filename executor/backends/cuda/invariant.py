"""These products and norms give a row the same bits, whichever rows come with it.

cuBLAS and torch's reductions choose their tiles and splits by the shape of the whole tensor.
"""

import torch
from torch import Tensor

from executor.backends.cuda import triton_kernels
from executor.backends.cuda.triton_kernels import power_of_two

TILE = 64


def multiply(x: Tensor, weights: Tensor, ends: Tensor | None = None, *, to_float: bool = False) -> Tensor:
    """Multiplies [rows, inputs] by [outputs, inputs].

    With `ends`, [groups] int32, there is a matrix for each group, which takes the rows up to its end.
    """
    rows, (outputs, inputs), groups = len(x), weights.shape[-2:], 1 if ends is None else len(ends)
    out = x.new_empty(rows, outputs, dtype=torch.float32 if to_float else x.dtype)
    grid = -(-rows // (TILE * groups)), -(-outputs // TILE), groups
    arguments = x.contiguous(), weights, ends, out, rows
    triton_kernels.launch("invariant.multiply", grid, *arguments, INPUTS=inputs, OUTPUTS=outputs, TILE=TILE)
    return out


def norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _norm(x.contiguous(), None, weight, out, eps)
    return out


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    """Works in place, like FlashInfer's `fused_add_rmsnorm`."""
    assert x.is_contiguous()
    assert residual.is_contiguous()
    _norm(x, residual, weight, x, eps)


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor | None, out: Tensor, eps: float) -> None:
    width, arguments = x.shape[-1], (x, residual, weight, out, eps)
    grid = (x.numel() // width,)
    triton_kernels.launch("invariant.norm", grid, *arguments, WIDTH=width, BLOCK=power_of_two(width))
