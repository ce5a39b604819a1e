"""Finds the FlashInfer modules that a model needs, and builds them."""

import functools
import importlib.util
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from executor.models.description import Description
from executor.models.operations import GeluGate, Mixture, SiluGate
from phases.errors import InvalidInputError

DTYPE = torch.bfloat16
FAMILY = "fa2"  # Only this family takes tree masks, and one family means one build.
HEAD_SIZES = (64, 128, 256, 512)


def missing_software() -> str | None:
    """Says what must still be installed before the kernels can run, or gives None."""
    if importlib.util.find_spec("flashinfer") is None:
        return "the cuda back end needs FlashInfer: install the extra, `pip install '.[cuda]'`"
    # That package holds the kernels ready built.
    if importlib.util.find_spec("flashinfer_jit_cache") is None and not shutil.which(nvcc := _nvcc()):
        return (
            f"the cuda back end compiles its kernels with nvcc, and there is none at {nvcc}: "
            "install the CUDA toolkit, or set CUDA_HOME"
        )
    return None


def _nvcc() -> str:
    """Looks where FlashInfer will, without importing it: that takes seconds, and writes to its cache."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    usual = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    return os.environ.get("FLASHINFER_NVCC", usual)


def padded_size(head_dim: int) -> int:
    return min((size for size in HEAD_SIZES if size >= head_dim), default=0)


def check_head_sizes(descriptions: Sequence[Description]) -> None:
    """Padding takes KV memory that the pools do not count, so only a draft head's few layers get it."""
    for description in descriptions:
        for attend in description.attentions:
            turns_whole = attend.rope is None or 2 * len(attend.rope.frequencies) == attend.head_dim
            may_pad = description.state_size(level=0) and turns_whole and padded_size(attend.head_dim)
            if attend.head_dim not in HEAD_SIZES and not may_pad:
                raise InvalidInputError(
                    f"the cuda back end needs a head size of 64, 128, 256 or 512, not {attend.head_dim}"
                )


def compile_for(descriptions: Sequence[Description]) -> None:
    """FlashInfer would build the modules one after another, on first use. It caches them on disk."""
    import flashinfer

    # Tree forwards plan no window.
    variants = {
        (padded_size(attend.head_dim), windowed, bool(attend.settings.soft_cap))
        for description in descriptions
        for attend in description.attentions
        for windowed in (False, attend.settings.window is not None)
    }
    attention = functools.partial(
        flashinfer.prefill.get_batch_prefill_module, FAMILY, DTYPE, DTYPE, DTYPE, torch.int32
    )
    used = {type(op.gate if isinstance(op, Mixture) else op) for d in descriptions for op in d.operations}
    gates = [name for kind, name in ((SiluGate, "silu"), (GeluGate, "gelu_tanh")) if kind in used]
    builds = [
        *(functools.partial(attention, n, n, 0, window, cap, False, False) for n, window, cap in variants),
        flashinfer.norm.get_norm_module,
        flashinfer.rope.get_rope_module,
        flashinfer.page.get_page_module,
        *(functools.partial(flashinfer.activation.get_act_and_mul_module, gate) for gate in gates),
    ]
    with ThreadPoolExecutor(len(builds)) as pool:
        for built in [pool.submit(build) for build in builds]:
            built.result()
