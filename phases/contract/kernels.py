"""The `kernel-phase` rule: a kernel says which phases and which weight layout it serves."""

from collections.abc import Sequence

import attrs

from phases.errors import Rule, RuleViolationError
from phases.table import Phase

# The order of the two halves of a gated projection.
GATE_UP, UP_GATE = "gate-up", "up-gate"


@attrs.frozen
class Kernel:
    name: str
    phases: frozenset[str] = frozenset(Phase) - {Phase.IDLE}
    layout: str = GATE_UP

    def serves(self, phase: str, layout: str) -> bool:
        return phase in self.phases and layout == self.layout


def choose_kernel(kernels: Sequence[Kernel], phase: str, layout: str) -> Kernel:
    """The first kernel that serves `phase` with weights in `layout`."""
    for kernel in kernels:
        if kernel.serves(phase, layout):
            return kernel
    offered = "; ".join(f"{k.name} serves {', '.join(sorted(k.phases))} in {k.layout}" for k in kernels)
    raise RuleViolationError(
        Rule.KERNEL_PHASE, phase, f"no kernel serves it with {layout} weights: {offered}"
    )
