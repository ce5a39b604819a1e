"""Choosing a back end by name."""

import logging

from executor.backends.base import Backend
from phases.errors import InvalidInputError

_log = logging.getLogger("specphase")


def open_backend(name: str) -> Backend:
    from executor.backends import cpu, cuda, reference

    if name == "auto":
        name = "cuda" if cuda.is_usable() else "cpu" if cpu.is_built() else "reference"
        level = logging.WARNING if name == "reference" else logging.INFO
        _log.log(level, "backend='auto' took the %s back end", name)
    for backend in (cpu.CpuBackend, cuda.CudaBackend, reference.ReferenceBackend):
        if backend.name == name:
            return backend()
    raise InvalidInputError(f"backend must be auto, cpu, cuda or reference, not {name!r:.40}")
