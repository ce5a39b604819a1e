"""Holds the Triton kernels. Triton loads at the first launch, so the other back ends never import it."""

import importlib
from typing import Any


def launch(name: str, grid: tuple[int, ...], *arguments: Any, **constants: float) -> None:
    """Queues the kernel that is named as `module.function`."""
    module, function = name.split(".")
    getattr(importlib.import_module(f"{__name__}.{module}"), function)[grid](*arguments, **constants)


def power_of_two(count: int) -> int:
    """Rounds up, since Triton's blocks have no other sizes."""
    return 1 << (count - 1).bit_length()
