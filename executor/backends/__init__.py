"""Chooses a back end by name."""

import logging

from executor.backends.base import Backend
from executor.backends.cpu.cores import usable_cores
from executor.ranks.place import Place
from phases.errors import InvalidInputError

_log = logging.getLogger("specphase")


def resolve_backend(name: str) -> str:
    from executor.backends import cpu, cuda

    if name not in ("auto", "cpu", "cuda", "reference"):
        raise InvalidInputError(f"backend must be auto, cpu, cuda or reference, not {name!r:.40}")
    if name == "auto":
        name = "cuda" if cuda.is_usable() else "cpu" if cpu.is_built() else "reference"
        level = logging.WARNING if name == "reference" else logging.INFO
        _log.log(level, "backend='auto' took the %s back end", name)
    return name


def open_backend(name: str, place: Place | None = None) -> Backend:
    """Ranks on one machine share its cores, and take a GPU each."""
    from executor.backends import cpu, cuda, reference
    from executor.backends.cuda.gpu import Gpu

    name = resolve_backend(name)
    if name == "reference":
        return reference.ReferenceBackend()
    if place is None or place.ranks == 1:
        return cpu.CpuBackend() if name == "cpu" else cuda.CudaBackend()
    if name == "cpu":
        return cpu.CpuBackend(threads=max(1, usable_cores() // place.local_ranks))
    return cuda.CudaBackend(gpu=Gpu(place.local_rank))
