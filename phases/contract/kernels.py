"""Under the `kernel-phase` rule, a kernel says which phases and which weight layout it serves."""

from collections.abc import Sequence

import attrs

from phases.errors import Rule, RuleViolationError

# A layout gives the order of the two halves of a gated projection.
GATE_UP, UP_GATE = "gate-up", "up-gate"


@attrs.frozen
class Kernel:
    name: str
    phases: frozenset[str] | None = None  # None serves every phase, a table's own included.
    layout: str = GATE_UP

    def serves(self, phase: str, layout: str) -> bool:
        return (self.phases is None or phase in self.phases) and layout == self.layout

    def __str__(self) -> str:
        phases = "every phase" if self.phases is None else ", ".join(sorted(self.phases))
        return f"{self.name} serves {phases} with {self.layout} weights"


def choose_kernel(kernels: Sequence[Kernel], phase: str, layout: str) -> Kernel:
    """Return the first kernel that serves `phase` with weights in `layout`."""
    for kernel in kernels:
        if kernel.serves(phase, layout):
            return kernel
    raise unserved(kernels, phase, layout)


def unserved(kernels: Sequence[Kernel], phase: str, layout: str) -> RuleViolationError:
    offered = "; ".join(map(str, kernels))
    return RuleViolationError(
        Rule.KERNEL_PHASE, phase, f"no kernel serves it with {layout} weights: {offered}"
    )
