"""The real `cuda` back end on CPU tensors: FlashInfer's own Python, over stand-ins for kernels and GPU."""

import contextlib
import functools
import importlib
import sys
import types
from unittest import mock

import torch

from executor.backends.cuda import CudaBackend, kernels, layers, linear_kernels, triton_kernels
from executor.backends.cuda.gpu import Gpu
from executor.ranks.group import Group
from tests.executor.backends.cuda import (
    recorded_graph,
    stand_in_delta,
    stand_in_experts,
    stand_in_kernels,
    stand_in_quantized,
    stand_in_triton,
)


class RecordedGroup(Group):
    """Gloo in NCCL's place. As there, a collective is captured like any kernel."""

    all_gather = recorded_graph.kernel(Group.all_gather)
    all_reduce = recorded_graph.kernel(Group.all_reduce)
    all_to_all = recorded_graph.kernel(Group.all_to_all)


class StandInGpu(Gpu):
    def __init__(self, free=8 << 30, capability=(9, 0)):
        self.device, self.capability = torch.device("cpu"), capability
        stand_in_quantized.device.capability = capability
        self.free, self.waits, self.captures = free, 0, 0

    def as_current(self):
        return contextlib.nullcontext()

    def connect(self, peers):
        return RecordedGroup.gloo(
            torch.distributed.PrefixStore("gpu", peers.store), peers.place, peers.timeout
        )

    def pinned(self, values, dtype):
        return torch.tensor(values, dtype=dtype)

    def mapped(self, values):
        return torch.tensor(values, dtype=torch.int64)

    def download(self, tensors):
        """The copies hold nonsense until the host has waited."""
        values, copies = [t.clone() for t in tensors], [torch.full_like(t, -7) for t in tensors]

        def wait():
            self.waits += 1
            for copy, value in zip(copies, values, strict=True):
                copy.copy_(value)

        return copies, wait

    def matmul_to_float(self, left, right):
        return left.float() @ right.float()

    def capture(self, forward):
        self.captures += 1
        forward()
        return recorded_graph.capture(forward)

    def stopwatch(self):
        """Every step takes a millisecond, which is known only after the next wait."""
        waits = self.waits
        return lambda: lambda: 0.001 if self.waits > waits else None

    def free_bytes(self):
        return self.free

    def release_memory(self):
        pass


class FinishedEvent:
    def __init__(self, enable_timing=False):
        pass

    def query(self):
        return True

    def record(self, stream):
        pass


class TorchWithoutCuda:
    """What FlashInfer's wrappers see as `torch`."""

    cuda = types.SimpleNamespace(
        device=lambda device: contextlib.nullcontext(),
        Event=FinishedEvent,
        current_stream=lambda device: None,
    )

    @staticmethod
    def empty(*shape, pin_memory=False, **options):
        return torch.empty(*shape, **options)

    def __getattr__(self, name):
        return getattr(torch, name)


@functools.cache
def install():
    """Once for the process; nothing else in the tests uses FlashInfer's kernels."""
    import flashinfer

    # Recording would import this, and that import keeps its callers' frames, and so the models, alive.
    importlib.import_module("torch._dynamo")
    for module, name, value in (
        (flashinfer.prefill, "torch", TorchWithoutCuda()),
        (flashinfer.prefill, "get_batch_prefill_module", stand_in_kernels.Attention),
        (flashinfer.page, "get_page_module", lambda: stand_in_kernels),
        (flashinfer.rope, "get_rope_module", lambda: stand_in_kernels),
        (flashinfer.norm, "get_norm_module", lambda: stand_in_kernels),
        (flashinfer.norm, "_USE_CUDA_NORM", True),
        (flashinfer.activation, "get_act_and_mul_module", lambda name: stand_in_kernels),
        (kernels, "_nvcc", lambda: sys.executable),  # Nothing is compiled, so any program will do.
        (layers, "WORKSPACE_BYTES", 1024),
        (flashinfer.fused_moe.core, "torch", TorchWithoutCuda()),
        (linear_kernels, "torch", stand_in_quantized.TorchOnCuda()),
        (triton_kernels, "launch", stand_in_triton.launch),
        *stand_in_quantized.replacements(flashinfer),
        *stand_in_delta.replacements(),
        *stand_in_experts.replacements(flashinfer),
    ):
        mock.patch.object(module, name, value).start()
    # FlashInfer exports it only where NVIDIA's CuTe DSL is installed.
    flashinfer.gemm.grouped_gemm_nt_masked = stand_in_experts.grouped_gemm_nt_masked


def stand_in_backend(graphs=True, **gpu):
    install()
    return CudaBackend(graphs=graphs, gpu=StandInGpu(**gpu))
