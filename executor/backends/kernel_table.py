"""Which kernel multiplies by a model's feed-forward weights, for each phase and device."""

from collections.abc import Collection, Mapping, Sequence

import attrs

from executor.models.description import Description, Precision
from phases.contract.kernels import GATE_UP, UP_GATE, Kernel
from phases.errors import InvalidInputError, Rule
from phases.machine.rows import Phase

Capability = tuple[int, int]  # A GPU's compute capability.

TARGET_PHASES = (Phase.EXTEND, Phase.DECODE, Phase.VERIFY)
DRAFTER_PHASES = (Phase.DRAFT, Phase.DRAFT_EXTEND)
MODEL_PHASES = TARGET_PHASES + DRAFTER_PHASES
_ALL = frozenset(MODEL_PHASES)
_UNGRAPHED = frozenset({Phase.EXTEND})
_FEW_ROWS = frozenset({Phase.DECODE, Phase.VERIFY, Phase.DRAFT})
_ANY_GPU, _SM_10X = ((8, 0), (99, 9)), ((10, 0), (10, 7))
FP4_MULTIPLE = 128  # FP4 kernels tile an expert's two sizes by this.


@attrs.frozen
class Entry:
    kernel: Kernel
    backend: str
    gpus: tuple[Capability, Capability] | None = None  # The first and the last.
    experts: bool | None = None  # Whether it is for models with experts or without; None for both.
    fp4: bool = False  # It multiplies in FP4, inputs included. The others on a GPU take dequantised weights.

    def unfit(self, description: Description, backend: str, gpu: Capability | None) -> str | None:
        """Why it cannot run this model here."""
        shapes = [expert.gate.shape for mixture in description.mixtures for expert in mixture.experts[:1]]
        if backend != self.backend:
            return f"is for the {self.backend} back end"
        if self.experts is not None and self.experts != bool(shapes):
            return f"is for models {'with' if self.experts else 'without'} experts"
        if self.gpus and not (gpu and self.gpus[0] <= gpu <= self.gpus[1]):
            return "needs a compute capability from {}.{} to {}.{}".format(*self.gpus[0], *self.gpus[1])
        if self.fp4 and description.precision is not Precision.NVFP4:
            return "needs NVFP4 weights with input scales"
        if self.fp4 and any(size % FP4_MULTIPLE for shape in shapes for size in shape):
            return f"needs expert sizes that are multiples of {FP4_MULTIPLE}"
        return None


# Best first.
KERNELS = (
    Entry(Kernel("cpu", _ALL, GATE_UP), "cpu"),
    Entry(Kernel("torch-float32", _ALL, GATE_UP), "reference"),
    Entry(Kernel("cublas", _ALL, GATE_UP), "cuda", _ANY_GPU, experts=False),
    # Every expert gets room for every row, which a prompt's chunk cannot afford.
    Entry(Kernel("cutedsl-nvfp4", _FEW_ROWS, GATE_UP), "cuda", _SM_10X, experts=True, fp4=True),
    # The same, swapping its activations' halves so that it can share CUTLASS's weights.
    Entry(Kernel("cutedsl-nvfp4-swapped", _FEW_ROWS, UP_GATE), "cuda", _SM_10X, experts=True, fp4=True),
    Entry(Kernel("cutlass-nvfp4", _ALL, UP_GATE), "cuda", ((10, 0), (12, 9)), experts=True, fp4=True),
    Entry(Kernel("grouped-mm", _ALL, GATE_UP), "cuda", ((9, 0), (10, 9)), experts=True),
    # On other GPUs torch reads the groups' sizes on the host, which a graph cannot.
    Entry(Kernel("grouped-mm-eager", _UNGRAPHED, GATE_UP), "cuda", _ANY_GPU, experts=True),
    Entry(Kernel("batched-mm", _ALL - _UNGRAPHED, GATE_UP), "cuda", _ANY_GPU, experts=True),
)  # fmt: skip

Choice = Mapping[str, Kernel]  # By phase. All take one order of weights, so that those are held once.


def choose_kernels(
    description: Description,
    backend: str,
    gpu: Capability | None = None,
    phases: Sequence[str] = MODEL_PHASES,
    allowed: Collection[str] | None = None,
) -> Choice:
    """The first kernel for each phase, in the order of weights that reaches least far down the table."""
    entries = [e for e in KERNELS if e.backend == backend] if allowed is None else _named(allowed)
    usable = [entry.kernel for entry in entries if entry.unfit(description, backend, gpu) is None]
    choices = [
        {phase: kernel for kernel in reversed(usable) for phase in phases if kernel.serves(phase, layout)}
        for layout in (GATE_UP, UP_GATE)
    ]
    best = min(choices, key=lambda own: (-len(own), max(map(usable.index, own.values()), default=0)))
    if missing := [phase for phase in phases if phase not in best]:
        reasons = (
            f"{e.kernel.name} {e.unfit(description, backend, gpu) or _serves(e.kernel)}" for e in entries
        )
        raise InvalidInputError(
            f"{Rule.KERNEL_PHASE}: no kernel is left for {missing[0]}: {'; '.join(reasons)}"
        )
    return {phase: best[phase] for phase in phases}


def keeps_nvfp4(kernel: Kernel) -> bool:
    """Whether its weights stay 4-bit in memory."""
    return any(entry.fp4 or entry.backend == "cpu" for entry in KERNELS if entry.kernel == kernel)


def _named(names: Collection[str]) -> list[Entry]:
    known = [entry.kernel.name for entry in KERNELS]
    if not isinstance(names, list | tuple) or not names or not all(name in known for name in names):
        raise InvalidInputError(f"kernels must be a list of some of {', '.join(known)}; not {names!r:.80}")
    return [entry for entry in KERNELS if entry.kernel.name in names]


def _serves(kernel: Kernel) -> str:
    return f"serves {', '.join(sorted(kernel.phases or ()))} with {kernel.layout} weights"
