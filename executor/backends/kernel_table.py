"""Chooses the kernel that multiplies by the weights of a model's layers, for each phase and device."""

from collections.abc import Collection, Mapping, Sequence

import attrs

from executor.backends.kept_weights import FP8_BLOCKS, FP8_CHANNELS, INT4, INT8_CHANNELS, NVFP4, Kept
from executor.models.description import Description
from executor.models.operations import Mixture, SiluGate
from executor.models.weights import Weight
from phases.contract.kernels import GATE_UP, UP_GATE, Kernel
from phases.errors import InvalidInputError, Rule
from phases.machine.rows import Phase

Capability = tuple[int, int]  # This is a GPU's compute capability, such as (9, 0).
# A choice has a kernel for each phase. They all take one layout, so that the weights are held only once.
Choice = Mapping[str, Kernel]

TARGET_PHASES = (Phase.EXTEND, Phase.DECODE, Phase.VERIFY)
DRAFTER_PHASES = (Phase.DRAFT, Phase.DRAFT_EXTEND)
MODEL_PHASES = TARGET_PHASES + DRAFTER_PHASES
BATCH_INVARIANT = "batch-invariant"  # This kernel brings its own attention and norms too.
_ALL = frozenset(MODEL_PHASES)
_UNGRAPHED = frozenset({Phase.EXTEND})
_FEW_ROWS = frozenset({Phase.DECODE, Phase.VERIFY, Phase.DRAFT})


@attrs.frozen
class GpuRange:
    """This range of compute capabilities includes both its ends."""

    first: Capability
    last: Capability = (99, 9)
    without: Capability | None = None

    def __contains__(self, gpu: Capability | None) -> bool:
        return gpu is not None and self.first <= gpu <= self.last and gpu != self.without

    def __str__(self) -> str:
        gap = ", but not {}.{}".format(*self.without) if self.without else ""
        return "from {}.{} to {}.{}".format(*self.first, *self.last) + gap


@attrs.frozen
class Entry:
    """Says what a kernel needs of the device and the model."""

    kernel: Kernel
    backend: str
    gpus: GpuRange | None = None
    experts: bool | None = None  # It is for models with experts, for those without, or with None for both.
    keeps: Kept | None = None  # It takes these quantised weights. The others on a GPU take dequantised ones.

    def unfit(self, description: Description, backend: str, gpu: Capability | None) -> str | None:
        """Says why the kernel cannot run this model on this device, or gives None if it can."""
        if backend != self.backend:
            return f"is for the {self.backend} back end"
        if self.experts is not None and self.experts != bool(description.mixtures):
            return f"is for models {'with' if self.experts else 'without'} experts"
        if self.gpus is not None and gpu not in self.gpus:
            return f"needs a compute capability {self.gpus}"
        if self.kernel.name == BATCH_INVARIANT and (part := _varies_with_the_batch(description)):
            return f"cannot keep {part} independent of the batch"
        if self.keeps and not self.keeps.is_stored_in(description):
            return f"needs {self.keeps.words}"
        if self.keeps and not all(map(_is_plain, description.mixtures)):
            return "needs experts with SiLU and without biases"
        if self.keeps and not self.keeps.matrices(description):
            whose = "expert" if self.experts else "layer"
            return f"needs {whose} sizes that are multiples of {self.keeps.multiple}"
        return None


def _varies_with_the_batch(description: Description) -> str | None:
    """A recurrence has other arithmetic in each phase, and sums across ranks are not ours to order."""
    if kinds := sorted({type(operation).__name__ for operation in description.recurrences}):
        return f"recurrent layers ({', '.join(kinds)})"
    if description.is_divided:
        return "the sums of tensor parallelism"
    return "experts that ranks share" if description.is_sharded else None


def _is_plain(mixture: Mixture) -> bool:
    return mixture.gate == SiluGate() and not mixture.experts[0].biases


def _for_dense(name: str, gpus: GpuRange, keeps: Kept | None = None) -> Entry:
    return Entry(Kernel(name, _ALL, GATE_UP), "cuda", gpus, experts=False, keeps=keeps)


def _for_experts(kernel: Kernel, gpus: GpuRange, keeps: Kept | None = None) -> Entry:
    return Entry(kernel, "cuda", gpus, experts=True, keeps=keeps)


_ANY_GPU = GpuRange((8, 0))
_SM_90 = GpuRange((9, 0), (9, 0))
_SM_10X = GpuRange((10, 0), (10, 7))

# The best kernels come first.
KERNELS = (
    Entry(Kernel("cpu", _ALL, GATE_UP), "cpu"),
    Entry(Kernel("torch-float32", _ALL, GATE_UP), "reference"),
    _for_dense("deepgemm-fp8", _SM_90, FP8_BLOCKS),
    _for_dense("groupwise-fp8", GpuRange((10, 0), (12, 1), without=(11, 0)), FP8_BLOCKS),
    _for_dense("scaled-mm-fp8", GpuRange((8, 9), (12, 1), without=(11, 0)), FP8_CHANNELS),
    _for_dense("int-mm-int8", _ANY_GPU, INT8_CHANNELS),
    _for_dense("tinygemm-int4", _ANY_GPU, INT4),
    _for_dense("cublas", _ANY_GPU),
    # Every expert gets room for every row, which a prompt's chunk cannot afford.
    _for_experts(Kernel("cutedsl-nvfp4", _FEW_ROWS, GATE_UP), _SM_10X, NVFP4),
    # This is the same kernel. It swaps its activations' halves, so that it can share CUTLASS's weights.
    _for_experts(Kernel("cutedsl-nvfp4-swapped", _FEW_ROWS, UP_GATE), _SM_10X, NVFP4),
    _for_experts(Kernel("cutlass-nvfp4", _ALL, UP_GATE), GpuRange((10, 0), (12, 9)), NVFP4),
    _for_experts(Kernel("cutlass-fp8", _ALL, UP_GATE), _SM_90, FP8_BLOCKS),
    _for_experts(Kernel("grouped-mm", _ALL, GATE_UP), GpuRange((9, 0), (10, 9))),
    # On other GPUs torch reads the groups' sizes on the host, which a graph cannot.
    _for_experts(Kernel("grouped-mm-eager", _UNGRAPHED, GATE_UP), _ANY_GPU),
    _for_experts(Kernel("batched-mm", _ALL - _UNGRAPHED, GATE_UP), _ANY_GPU),
    # The rows above leave no gap, so only `kernels=` chooses this one.
    Entry(Kernel(BATCH_INVARIANT, _ALL, GATE_UP), "cuda", _ANY_GPU),
)


def choose_kernels(
    description: Description,
    backend: str,
    gpu: Capability | None = None,
    phases: Sequence[str] = MODEL_PHASES,
    allowed: Collection[str] | None = None,
) -> Choice:
    """Takes the layout whose worst kernel stands highest in the table, and its best kernel for each phase."""
    entries = [entry for entry in KERNELS if entry.backend == backend] if allowed is None else _named(allowed)
    usable = [entry.kernel for entry in entries if entry.unfit(description, backend, gpu) is None]
    choices = [_best_for_each_phase(usable, phases, layout) for layout in (GATE_UP, UP_GATE)]

    complete = [choice for choice in choices if all(phase in choice for phase in phases)]
    if complete:
        return min(complete, key=lambda choice: max(usable.index(kernel) for kernel in choice.values()))

    closest = max(choices, key=len)
    missing = next(phase for phase in phases if phase not in closest)
    reasons = "; ".join(
        f"{entry.kernel.name} {entry.unfit(description, backend, gpu) or _what_it_serves(entry.kernel)}"
        for entry in entries
    )
    raise InvalidInputError(f"{Rule.KERNEL_PHASE}: no kernel is left for {missing}: {reasons}")


def entry_named(name: str) -> Entry:
    return next(entry for entry in KERNELS if entry.kernel.name == name)


def kept_matrices(description: Description, kernel: Kernel) -> list[tuple[Weight, ...]]:
    """Lists the fused matrices that stay quantised on a GPU, if the checkpoint has quantised them."""
    keeps = entry_named(kernel.name).keeps
    return keeps.matrices(description) if keeps else []


def _best_for_each_phase(kernels: Sequence[Kernel], phases: Sequence[str], layout: str) -> Choice:
    """A phase that no kernel serves in `layout` is left out."""
    choice = {}
    for phase in phases:
        if serving := [kernel for kernel in kernels if kernel.serves(phase, layout)]:
            choice[phase] = serving[0]
    return choice


def _named(names: Collection[str]) -> list[Entry]:
    known = [entry.kernel.name for entry in KERNELS]
    if not isinstance(names, list | tuple) or not names or not all(name in known for name in names):
        raise InvalidInputError(f"kernels must be a list of some of {', '.join(known)}; not {names!r:.80}")
    if BATCH_INVARIANT in names and len(set(names)) > 1:
        raise InvalidInputError(f"{BATCH_INVARIANT} must be the only one of the kernels, to keep its promise")
    return [entry for entry in KERNELS if entry.kernel.name in names]


def _what_it_serves(kernel: Kernel) -> str:
    return f"serves {', '.join(sorted(kernel.phases or ()))} with {kernel.layout} weights"
