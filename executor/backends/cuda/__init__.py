"""The `cuda` back end replays FlashInfer's kernels from CUDA graphs. It imports without a GPU."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.backends.cuda import kernels, sampling
from executor.backends.cuda.gpu import Gpu, missing_gpu
from executor.backends.cuda.graphs import Graphs
from executor.backends.cuda.layers import Layers
from executor.backends.cuda.linear_kernels import LINEAR_KERNELS
from executor.backends.cuda.mixture import MixtureLayer
from executor.backends.cuda.model import CudaModel
from executor.backends.gumbel import Draws
from executor.backends.kernel_table import BATCH_INVARIANT, Choice, entry_named, kept_matrices
from executor.backends.picks import FusedSampler
from executor.backends.sizes import count_values
from executor.models.description import Description, Precision
from executor.models.weights import WeightSource
from executor.ranks.peers import Peers
from executor.ranks.watchdog import Watchdog
from phases.contract.buckets import Buckets
from phases.contract.kernels import Kernel
from phases.errors import InvalidInputError
from phases.host.shapes import DraftShape
from phases.loop import Reading
from phases.machine.rows import Phase

POOL_SHARE = 0.85  # The rest of the free memory is for activations, graphs and the sampler.
RESERVED_BYTES = 1 << 30


def why_unusable() -> str | None:
    """Says what this machine lacks for the back end, or gives None if it has everything."""
    return missing_gpu() or kernels.missing_software()


def gpu_weight_bytes(description: Description, kernel: Kernel) -> int:
    """What the kernel takes quantised keeps its stored size. Everything else becomes bfloat16."""
    parts = (weight for matrix in kept_matrices(description, kernel) for weight in matrix)
    kept = count_values(weight for weight in parts if weight not in description.borrowed)
    widened = count_values(description.weights) - kept
    return int(kept * description.stored_bits / 8) + widened * kernels.DTYPE.itemsize


class CudaBackend(Backend):
    name = "cuda"
    kv_dtype = kernels.DTYPE
    default_max_batch = 64
    default_chunk_tokens = 2048
    is_asynchronous = True
    supports_mixed = False  # No graph holds a chunk, so a round would lose its graph by taking one along.

    def __init__(self, *, graphs: bool = True, gpu: Gpu | None = None) -> None:
        self.gpu = gpu or Gpu()
        if reason := kernels.missing_software():
            raise InvalidInputError(reason)
        self.device, self.gpu_capability = self.gpu.device, self.gpu.capability
        self._timeout: float | None = None  # A step among several ranks may take this long.
        self._watchdog: Watchdog | None = None
        self._use_graphs = graphs
        self._graphs = Graphs()
        self.fused_sampler: FusedSampler = sampling.TritonSampler(self.gpu)

    @property
    def replayed(self) -> Counter[str]:
        """Counts the forwards since warm-up that ran from a graph, by phase."""
        return self._graphs.replayed

    @property
    def eager(self) -> Counter[str]:
        """Counts the forwards since warm-up that had no graph, by phase. `EXTEND` never has one."""
        return self._graphs.eager

    def prepare(self, descriptions: Sequence[Description]) -> None:
        super().prepare(descriptions)
        kernels.check_head_sizes(descriptions)
        kernels.compile_for(descriptions)

    def connect(self, peers: Peers) -> None:
        self.group, self._timeout = self.gpu.connect(peers), peers.timeout

    def _load(
        self,
        description: Description,
        weights: WeightSource,
        quantize: str | None,
        kernels: Choice,
        target: CudaModel | None,
    ) -> CudaModel:
        for_floats = kernels
        if any(entry_named(kernel.name).keeps for kernel in kernels.values()):
            for_floats = self.choose_kernels(
                attrs.evolve(description, precision=Precision.FLOAT), tuple(kernels)
            )
        # Under tensor parallelism every rank has the rows already, so a mixture exchanges none.
        group = self.group if description.is_sharded and not description.is_divided else None
        mixtures = [
            (
                target
                and m.router in description.borrowed
                and target.layers.lend_experts(m, kernels, for_floats)
            )
            or MixtureLayer(m, weights, self.gpu, kernels, for_floats, group)
            for m in description.mixtures
        ]
        # A kernel for a model without experts serves every phase.
        kernel = next(iter(kernels.values()))
        linear = LINEAR_KERNELS.get(kernel.name)
        kept = {w: linear for matrix in kept_matrices(description, kernel) for w in matrix} if linear else {}
        lender = target.layers if target else None
        layers = Layers(description, weights, self.gpu, mixtures, kept, lender, self.group)
        layers.is_invariant = kernel.name == BATCH_INVARIANT
        if not layers.quantized and all(mixture.kernels is for_floats for mixture in mixtures):
            kernels = for_floats
        return CudaModel(layers, kernels, self._graphs)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        watching = self._watchdog.watching() if self._watchdog else contextlib.nullcontext()
        with super().in_use(), self.gpu.as_current(), watching:
            yield

    def weight_bytes(self, description: Description, quantize: str | None) -> int:
        return gpu_weight_bytes(description, self.choose_kernels(description, [Phase.DECODE])[Phase.DECODE])

    def free_bytes(self) -> int:
        return self.gpu.free_bytes()

    def _pool_bytes(self, free: int, context_bytes: int) -> int:
        return int(free * POOL_SHARE - RESERVED_BYTES)

    @property
    def buckets(self) -> Buckets:
        return self._graphs.buckets

    @contextlib.contextmanager
    def warming_up(
        self, shape: DraftShape | None, max_batch: int, narrower: Sequence[DraftShape] = ()
    ) -> Iterator[Sequence[int]]:
        with self._graphs.capturing(shape, max_batch if self._use_graphs else 0, narrower) as batch_sizes:
            yield batch_sizes
        if self.group and self._timeout:  # It starts only now, since warming up may have to compile.
            self._watchdog = Watchdog(self.group, self._timeout)

    def choose(self, logits: Tensor, draws: Draws | None, count: int) -> Tensor:
        if draws is None and count <= self.fused_sampler.max_count:
            return self.fused_sampler.pick(logits, count).tokens
        return super().choose(logits, draws, count)

    def log_normalizers(self, logits: Tensor) -> Tensor:
        return sampling.log_normalizers(logits)

    def upload(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        return self.gpu.pinned(values, dtype).to(self.device, non_blocking=True)

    def download(self, *tensors: Tensor) -> Callable[[], list[Any]]:
        copies, wait = self.gpu.download(tensors)

        def read() -> list[Any]:
            wait()
            return [copy.tolist() for copy in copies]

        return read

    def stopwatch(self) -> Callable[[], Reading]:
        return self.gpu.stopwatch()

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.close()
        if self.group:
            self.group.close()
        self.gpu.release_memory()
