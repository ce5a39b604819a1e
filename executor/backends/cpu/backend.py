"""The back end holds the settings, the shared thread pool and the native sampler."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from executor.backends.base import Backend
from executor.backends.cpu.model import CpuModel
from executor.backends.cpu.torch_threads import limit_torch_threads
from executor.backends.gumbel import Draws
from executor.backends.host import usable_cores
from executor.backends.kernel_table import Choice
from executor.backends.sizes import count_values
from executor.models.description import Description, Precision
from executor.models.operations import weight_groups
from executor.models.weights import WeightSource
from phases.errors import InvalidInputError

ISA_VARIABLE = "SPECPHASE_CPU_ISA"
KNOWN_INSTRUCTION_SETS = ("portable", "avx2", "avx512")
MAX_THREADS = 1024
# A weight takes this many bits in memory, with its share of the scales.
_BITS = {None: 16, "int8": 8.5, "int4": 4.5}
_NVFP4_BITS = 5


def is_built() -> bool:
    return importlib.util.find_spec("executor.backends.cpu._native") is not None


def instruction_sets() -> tuple[str, ...]:
    """Lists the paths that this machine can run, best last. Without the extension there are none."""
    if not is_built():
        return ()
    from executor.backends.cpu import _native

    return tuple(_native.instruction_sets())


def _resolve_isa(isa: str | None) -> str:
    offered = instruction_sets()
    if not offered:
        raise InvalidInputError(
            "the cpu back end's extension is not built: run `pip install -e .`, or use the reference back end"
        )
    setting = "isa"
    if isa is None:
        setting, isa = ISA_VARIABLE, os.environ.get(ISA_VARIABLE) or offered[-1]
    if isa not in KNOWN_INSTRUCTION_SETS:
        raise InvalidInputError(f"{setting} must be one of {', '.join(KNOWN_INSTRUCTION_SETS)}, not {isa!r}")
    if isa not in offered:
        raise InvalidInputError(f"{setting} is {isa}, but this processor runs only {', '.join(offered)}")
    return isa


def _resolve_threads(threads: int | None) -> int:
    if threads is None:
        return min(usable_cores(), MAX_THREADS)
    if isinstance(threads, bool) or not isinstance(threads, int) or not 1 <= threads <= MAX_THREADS:
        raise InvalidInputError(f"threads must be an integer from 1 to {MAX_THREADS}, not {threads!r}")
    return threads


class CpuBackend(Backend):
    name = "cpu"
    kv_dtype = torch.bfloat16
    device = torch.device("cpu")
    quantizations = ("int8", "int4")
    draft_quantization = "int8"

    def __init__(self, threads: int | None = None, isa: str | None = None) -> None:
        self.threads = _resolve_threads(threads)
        self.isa = _resolve_isa(isa)
        from executor.backends.cpu import _native

        self._context = _native.Context(self.isa, self.threads)

    def _load(
        self, description: Description, weights: WeightSource, quantize: str | None, kernels: Choice
    ) -> CpuModel:
        from executor.backends.cpu.loading import build_program

        program = build_program(self._context, description, weights, quantize)
        return CpuModel(description, kernels, program, self.group)

    def weight_bytes(self, description: Description, quantize: str | None) -> int:
        # The first and last operations hold the embedding and the output head, which keep 8 bits or more.
        first, *_, last = description.operations
        vocabulary = count_values({w for end in (first, last) for group in weight_groups(end) for w in group})
        layers = count_values(description.weights) - vocabulary
        bits = _BITS[quantize] if description.precision is Precision.FLOAT else _NVFP4_BITS
        return int(layers * bits + vocabulary * _BITS["int8" if quantize else None]) // 8

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with super().in_use(), limit_torch_threads(self.threads):
            yield

    def choose(self, logits: Tensor, draws: Draws | None, count: int) -> Tensor:
        if not 1 <= count <= logits.shape[1]:
            raise ValueError(f"cannot choose {count} of {logits.shape[1]} tokens")
        chosen = np.empty((logits.shape[0], count), np.int64)
        if draws is None:
            self._context.choose(logits.numpy(), chosen)
        else:
            self._context.choose(
                logits.numpy(),
                chosen,
                draws.keys.numpy(),
                draws.temperature.numpy(),
                None if draws.min_p is None else draws.min_p.numpy(),
                None if draws.top_k is None else draws.top_k.numpy(),
                None if draws.top_p is None else draws.top_p.numpy(),
            )
        return torch.from_numpy(chosen)

    def log_normalizers(self, logits: Tensor) -> Tensor:
        normalizers = np.empty(logits.shape[0], np.float32)
        self._context.log_normalizers(logits.numpy(), normalizers)
        return torch.from_numpy(normalizers)

    def finite_rows(self, logits: Tensor) -> Tensor:
        # Numpy takes the maximum in one vectorised pass, on this thread.
        return torch.from_numpy(np.isfinite(logits.numpy().max(-1)))

    def read_memory(self, words: NDArray[np.uint64], streams: int) -> int:
        """Fetch each cache line on the back end's threads, and return the sum of one word from each."""
        return self._context.read_memory(words, streams)

    def close(self) -> None:
        self._context.close()
