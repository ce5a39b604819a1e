"""A description names a checkpoint's tensors, and a back end reads them from a source."""

from typing import Protocol

import attrs
from torch import Tensor

from executor.models.nvfp4 import Nvfp4


@attrs.frozen
class Stacked:
    """This is a place in a tensor that holds all of a layer's experts."""

    name: str
    shape: tuple[int, int, int]  # [experts, rows, inputs]
    expert: int
    first_row: int = 0


@attrs.frozen
class Weight:
    name: str
    shape: tuple[int, ...]
    plus: float = 0.0  # This is added to what the file holds.
    stacked: Stacked | None = None  # The weight lies here if no tensor has its name.


Stored = Tensor | Nvfp4


class WeightSource(Protocol):
    def read(self, weight: Weight) -> Stored:
        """Return the tensor as it is stored. Back ends read a few at a time and keep only their own form."""


def as_floats(stored: Stored) -> Tensor:
    return stored.decode() if isinstance(stored, Nvfp4) else stored.detach()
