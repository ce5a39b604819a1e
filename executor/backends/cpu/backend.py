"""The back end holds the settings, the shared thread pool and the native sampler."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator, Set

import numpy as np
import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.backends.cpu.model import CpuModel, Loaded
from executor.backends.cpu.torch_threads import limit_torch_threads
from executor.backends.gumbel import Draws
from executor.backends.host import usable_cores
from executor.backends.kernel_table import Choice
from executor.backends.sizes import count_values
from executor.models.description import Description, Precision
from executor.models.operations import Embed, weight_groups
from executor.models.weights import Weight, WeightSource
from phases.errors import InvalidInputError

ISA_VARIABLE = "SPECPHASE_CPU_ISA"
KNOWN_INSTRUCTION_SETS = ("portable", "avx2", "avx512")
MAX_THREADS = 1024
PROBE_BYTES = 1 << 29  # The bandwidth probe reads far more than any cache holds.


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


def _stored_quantized(description: Description, matrices: Set[Weight]) -> Set[Weight]:
    match description.precision:
        case Precision.FLOAT:
            return set()
        case Precision.GGML:
            return matrices
        case Precision.MXFP4:
            return {w for mixture in description.mixtures for e in mixture.experts for w in e.matrices}
    # Only GGUF files quantise the embeddings and the head.
    first, *_, last = operations = description.operations
    ends = first, *(operation for operation in operations if isinstance(operation, Embed)), last
    return matrices - {weight for end in ends for group in weight_groups(end) for weight in group}


class CpuBackend(Backend):
    name = "cpu"
    kv_dtype = torch.bfloat16
    device = torch.device("cpu")
    quantizations = ("int8", "q4_k", "int4")
    draft_quantization = "int8"
    splits_sums = False

    def __init__(self, threads: int | None = None, isa: str | None = None) -> None:
        self.threads = _resolve_threads(threads)
        self.isa = _resolve_isa(isa)
        from executor.backends.cpu import _native

        self._context = _native.Context(self.isa, self.threads)

    def _load(
        self,
        description: Description,
        weights: WeightSource,
        quantize: str | None,
        kernels: Choice,
        target: CpuModel | None,
    ) -> CpuModel:
        from executor.backends.cpu.loading import build_program, float_formats
        from executor.backends.cpu.weights import HeldWeights

        context, for_floats = self._context, float_formats(description, quantize)
        held = HeldWeights(context, for_floats, description.borrowed, target.weights if target else None)
        held.write(description.weights, weights)

        def build() -> Loaded:
            return build_program(context, description, held, quantize, target.loaded if target else None)

        return CpuModel(description, kernels, held, build, self.group)

    def weight_bytes(self, description: Description, quantize: str | None) -> int:
        from executor.backends.cpu.loading import float_formats

        formats = float_formats(description, quantize)
        bits = {weight: formats[weight].bits for weight in formats.keys() - description.borrowed.keys()}
        bits |= dict.fromkeys(_stored_quantized(description, bits.keys()), description.stored_bits)
        return int(sum(count_values([weight]) * each for weight, each in bits.items())) // 8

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

    def read_bandwidth(self) -> float:
        """Measure the most bytes a second that its threads read, from pages like the weights'."""
        return self._context.read_bandwidth(PROBE_BYTES)

    def peak_arithmetic(self) -> dict[str, float]:
        """Measure the most multiply-adds a second on its threads, for each kind of operand."""
        kinds = {"float": 0, "int8": 8, "int16": 16}
        return {name: self._context.peak_arithmetic(bits) for name, bits in kinds.items()}

    def close(self) -> None:
        self._context.close()
