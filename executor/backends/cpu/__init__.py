"""The `cpu` back end runs native kernels whose results do not depend on the batch."""

from executor.backends.cpu.backend import CpuBackend, instruction_sets, is_built

__all__ = ["CpuBackend", "instruction_sets", "is_built"]
