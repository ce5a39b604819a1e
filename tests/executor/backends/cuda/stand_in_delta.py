"""Stand-ins for FlashInfer's gated delta kernels, under its real Python functions."""

import importlib
import itertools
import sys
from unittest import mock

import torch

from tests.executor.backends.cuda import stand_in_quantized
from tests.executor.backends.cuda.recorded_graph import kernel
from tests.executor.backends.cuda.stand_in_kernels import require, require_bfloat16


def require_dense(dtype, **tensors):
    for name, tensor in tensors.items():
        require(tensor.dtype == dtype and tensor.is_contiguous(), f"{name} is not dense {dtype}")


def recur(state, q, k, v, decay, beta, scale):
    """One token. `state` is [value heads, V, K], and neighbouring value heads share a key head."""
    q, k = (own.float().repeat_interleave(len(v) // len(own), 0)[..., None] for own in (q, k))
    state *= decay[:, None, None]
    state += beta[:, None, None] * (v[..., None] - state @ k) * k.mT
    return (state @ q).squeeze(2) * scale


@kernel
def decode_kernel(pool, log_rates, a, time_biases, q, k, v, b, out, scale, slots):
    require_bfloat16(q=q, k=k, v=v, a=a, b=b)
    require_dense(torch.bfloat16, q=q, k=k, v=v, a=a, b=b)
    require_dense(torch.float32, pool=pool, A_log=log_rates, dt_bias=time_biases)
    require(a.shape == b.shape == v.shape[:3] and slots.shape == (len(q),), "gate or slot layout")
    q, k = (own * (own.float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for own in (q, k))
    decay = (-log_rates.exp() * torch.nn.functional.softplus(a + time_biases)).exp()
    for row, slot in enumerate(slots.tolist()):
        inputs = (own[row, 0] for own in (q, k, v, decay, b.float().sigmoid()))
        out[row, 0] = recur(pool[slot], *inputs, scale)


def decode(*arguments, use_pool_indexing, initial_state_indices, output_state_indices):
    *_, scale, normalizes = arguments
    require(stand_in_quantized.device.capability >= (9, 0), "the decode kernel needs compute capability 9.0")
    require(normalizes and use_pool_indexing and output_state_indices is None, "only a pool, in place")
    decode_kernel(*arguments[:9], scale, initial_state_indices)


def prefill(out, pool, q, k, v, initial, decay, beta, offsets, scale, *_, state_indices, **__):
    require_dense(torch.bfloat16, q=q, k=k, v=v)
    require_dense(torch.float32, pool=pool, g=decay, beta=beta)
    require(initial is pool and pool.shape[1:] == (v.shape[1], 128, 128), "only a pool, in place")
    require(
        len(set(state_indices.tolist())) == len(offsets) - 1 and offsets[-1] == len(q), "slots or offsets"
    )
    for slot, (start, end) in zip(state_indices.tolist(), itertools.pairwise(offsets.tolist()), strict=True):
        for row in range(start, end):
            out[row] = recur(pool[slot], q[row], k[row], v[row], decay[row], beta[row], scale)


def import_prefill():
    """Its Python checks share a file with code for the CuTe DSL, so that file is lent a mock of the DSL."""
    importlib.import_module("flashinfer.gdn_kernels")
    lent = dict.fromkeys({"cutlass", "cutlass.cute"} - sys.modules.keys(), mock.MagicMock())
    sys.modules.update(lent)
    try:
        importlib.import_module("flashinfer.gdn_kernels.delta_rule_dsl.varlen_helper")
    finally:
        for name in lent:
            del sys.modules[name]
    return importlib.import_module("flashinfer.gdn_prefill")


def replacements():
    """(module, name, value). Without NVIDIA's CuTe DSL, FlashInfer leaves these kernels as None."""
    chunked = import_prefill()
    return [
        (importlib.import_module("flashinfer.gdn_decode"), "run_pretranspose_decode", decode),
        *((chunked, f"chunk_gated_delta_rule_sm{number}", prefill) for number in (80, 90, 120)),
        (chunked, "get_compute_capability", lambda _: stand_in_quantized.device.capability),
        (chunked, "get_device_sm_count", lambda _: 132),
        (chunked, "get_device_name", lambda _: "stand-in"),
    ]
