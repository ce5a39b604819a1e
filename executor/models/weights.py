"""A description names a checkpoint's tensors, and a back end reads them from a source."""

import re
from collections.abc import Iterable
from typing import Protocol

import attrs
from torch import Tensor

from executor.models.formats.base import Quantized
from phases.errors import InvalidInputError

_HARMLESS = re.compile(
    r"""
    .*rotary_emb\.(inv_freq|cos_cached|sin_cached)  # These follow from the config.
    | (model\.)?mtp[._].*                           # Multi-token prediction adds nothing to the logits.
    | .*\.[qkv]_(scale|zero_point) | .*\.kv_scale   # KV is never quantised.
    | .*\.input_(global_)?scale                     # Only 4-bit inputs need these.
    """,
    re.VERBOSE,
)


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


Stored = Tensor | Quantized


class WeightSource(Protocol):
    def read(self, weight: Weight) -> Stored:
        """Return the tensor as it is stored. Back ends read a few at a time and keep only their own form."""


def refuse_unused(model: str, names: Iterable[str]) -> None:
    """A tensor that no operation reads shows that the config describes another model than the weights do."""
    if unused := sorted(name for name in names if not _HARMLESS.fullmatch(name)):
        raise InvalidInputError(
            f"{model} has {len(unused)} tensor(s) such as {unused[0]}, which its config has no use for"
        )


def as_floats(stored: Stored) -> Tensor:
    return stored.decode() if isinstance(stored, Quantized) else stored.detach()
