"""Chooses a back end by name."""

import logging

import torch

from executor.backends.base import Backend
from executor.backends.host import usable_cores
from executor.ranks.place import Place
from phases.errors import InvalidInputError

_log = logging.getLogger("specphase")


def resolve_backend(name: str) -> str:
    from executor.backends import cpu, cuda

    if name not in ("auto", "cpu", "cuda", "reference"):
        raise InvalidInputError(f"backend must be auto, cpu, cuda or reference, not {name!r:.40}")
    if name != "auto":
        return name
    if (reason := cuda.why_unusable()) is None:
        _log.info("backend='auto' took the cuda back end")
        return "cuda"
    if not cpu.is_built():
        _log.warning("backend='auto' took the reference back end: cpu is not built, and %s", reason)
        return "reference"
    # Whoever has a GPU expects it to be used.
    level = logging.WARNING if torch.cuda.is_available() else logging.INFO
    _log.log(level, "backend='auto' took the cpu back end: %s", reason)
    return "cpu"


def open_backend(name: str, place: Place | None = None, threads: int | None = None) -> Backend:
    """Ranks on one machine share its cores and its memory, or take a GPU each."""
    from executor.backends import cpu, cuda, reference
    from executor.backends.cuda.gpu import Gpu

    name, place = resolve_backend(name), place or Place()
    if threads is not None and name != "cpu":
        raise InvalidInputError(f"threads must be left out on the {name} back end: it is an option of cpu")
    if name == "cuda":
        return cuda.CudaBackend(gpu=Gpu(place.local_rank) if place.ranks > 1 else None)
    if threads is None and place.ranks > 1:
        threads = max(1, usable_cores() // place.local_ranks)
    backend = cpu.CpuBackend(threads) if name == "cpu" else reference.ReferenceBackend()
    backend.local_ranks = place.local_ranks
    return backend
