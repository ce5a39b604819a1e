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
    # The towers of a multimodal model, and their projections, see no text.
    | (model\.)?(visual|(vision|audio)_tower|embed_(vision|audio)|vision_embedder|multi_modal_projector)\..*
    | .*\.[qkv]_(scale|zero_point) | .*\.kv_scale   # KV is never quantised.
    | .*\.input_(global_)?scale                     # Only 4-bit inputs need these.
    """,
    re.VERBOSE,
)


@attrs.frozen
class Stacked:
    """This is a place in a tensor that holds all of a layer's experts."""

    name: str
    shape: tuple[int, ...]  # [experts, rows, inputs], or [experts, rows] for biases
    expert: int
    first_row: int = 0
    step: int = 1  # The weight has one in each this many rows.
    transposed: bool = False  # The shape is [experts, inputs, rows].

    def rows(self, count: int) -> slice:
        return slice(self.first_row, self.first_row + count * self.step, self.step)

    def view(self, of_expert: Tensor, count: int) -> Tensor:
        """Return the weight's `count` rows, from its expert's part of the tensor."""
        return (of_expert.T if self.transposed else of_expert)[self.rows(count)]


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
