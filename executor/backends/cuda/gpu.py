"""Every use of `torch.cuda` is here, so that tests can put a stand-in device under the real back end."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from executor.backends.base import Outputs
from executor.ranks.group import Group
from executor.ranks.peers import Peers
from phases.errors import InvalidInputError
from phases.loop import Reading

Replay = Callable[[], None]


def missing_gpu(index: int | None = None) -> str | None:
    """Says why the device, by default the current one, will not do, or gives None if it will."""
    if not torch.cuda.is_available():
        build = "this torch was built without CUDA" if torch.version.cuda is None else "torch sees none"
        return f"the cuda back end needs an NVIDIA GPU, and {build}"
    if index is not None and index >= (count := torch.cuda.device_count()):
        return f"local rank {index} needs a GPU of its own, and this machine has {count}"
    major, minor = torch.cuda.get_device_capability(index)
    if major < 8:
        return (
            f"the cuda back end needs compute capability 8.0 for bfloat16, and this GPU has {major}.{minor}"
        )
    return None


class Gpu:
    """Wraps a CUDA device, by default the current one. All work goes to the caller's stream."""

    def __init__(self, index: int | None = None) -> None:
        if reason := missing_gpu(index):
            raise InvalidInputError(reason)
        self.device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
        self.capability = torch.cuda.get_device_capability(self.device)
        self._capture_stream = torch.cuda.Stream(self.device)
        self._graph_memory = torch.cuda.graph_pool_handle()

    def as_current(self) -> contextlib.AbstractContextManager[object]:
        """Makes this device the current one, for the calling thread."""
        return torch.cuda.device(self.device)

    def connect(self, peers: Peers) -> Group:
        return Group.nccl(dist.PrefixStore("nccl", peers.store), peers.place, peers.group.seconds)

    def pinned(self, values: Sequence[Any], dtype: torch.dtype) -> Tensor:
        """Makes a host tensor that can be copied without waiting. Torch reuses it only after the copy."""
        return torch.tensor(values, dtype=dtype, pin_memory=True)

    def mapped(self, values: Sequence[int]) -> Tensor:
        """Makes a host tensor that kernels read where it lies. The caller keeps it until they have run."""
        return torch.tensor(values, dtype=torch.int64, pin_memory=True)

    def download(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], Callable[[], None]]:
        """Gives host copies, and a function that waits for them but for nothing that was queued later."""
        copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        return copies, torch.cuda.current_stream(self.device).record_event().synchronize

    def matmul_to_float(self, left: Tensor, right: Tensor) -> Tensor:
        """Logits rounded to bfloat16 would often tie."""
        return torch.mm(left, right, out_dtype=torch.float32)

    def capture(self, forward: Callable[[], Outputs]) -> tuple[Replay, Outputs]:
        """`forward` must be safe to repeat. Graphs share memory: read the output before replaying another."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        self._capture_stream.wait_stream(current)
        with torch.cuda.stream(self._capture_stream):
            forward()  # Loading kernels and making cuBLAS workspaces are not allowed during capture.
            graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")
            try:
                output = forward()
            finally:
                graph.capture_end()
        current.wait_stream(self._capture_stream)
        return graph.replay, output

    def stopwatch(self) -> Callable[[], Reading]:
        stream = torch.cuda.current_stream(self.device)
        start = stream.record_event(torch.cuda.Event(enable_timing=True))

        def stop() -> Reading:
            end = stream.record_event(torch.cuda.Event(enable_timing=True))
            return lambda: start.elapsed_time(end) / 1000 if end.query() else None

        return stop

    def free_bytes(self) -> int:
        self.release_memory()
        return torch.cuda.mem_get_info(self.device)[0]

    def release_memory(self) -> None:
        torch.cuda.empty_cache()
