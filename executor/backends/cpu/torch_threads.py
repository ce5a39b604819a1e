"""Keeps torch's own parallel loops within the back end's thread count."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def limit_torch_threads(threads: int) -> Iterator[None]:
    """Limits the calling thread alone, where `torch.set_num_threads` would change the whole process."""
    # Asking also makes torch set this thread up, which would otherwise undo the limit at the first loop.
    usual = torch.get_num_threads()
    if usual <= threads or not torch.backends.openmp.is_available():
        yield
        return
    _openmp().omp_set_num_threads(threads)
    try:
        yield
    finally:
        _openmp().omp_set_num_threads(usual)


@functools.cache
def _openmp() -> ctypes.CDLL:
    """A search from torch's extension finds the OpenMP that torch uses, even if others are loaded."""
    return ctypes.CDLL(torch._C.__file__)
