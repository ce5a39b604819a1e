"""Captured graphs hold the addresses of a quantised kernel's tensors, so new values must fit those."""

from collections.abc import Callable, Mapping, Set

import attrs
from torch import Tensor

from executor.models.formats.base import Quantized
from executor.models.weights import Stored, Weight, WeightSource
from phases.errors import InvalidInputError


class KeptForm:
    """This says how the weights were stored that one kernel has fused and keeps quantised."""

    def __init__(self, parts: Mapping[Weight, Stored], takes: Callable[[Stored], bool]) -> None:
        self._layouts, self._takes = {weight: _layout(part) for weight, part in parts.items()}, takes

    def check(self, weights: Set[Weight], source: WeightSource) -> None:
        if (named := next((weight for weight in self._layouts if weight in weights), None)) is None:
            return
        for weight, layout in self._layouts.items():
            if weight not in weights:
                raise InvalidInputError(
                    f"a quantised kernel has fused {named.name} with {weight.name}, so they change together"
                )
            if _layout(part := source.read(weight)) != layout or not self._takes(part):
                raise InvalidInputError(
                    f"a quantised kernel holds {weight.name}, so it must come in the checkpoint's own scheme"
                )


def overwrite(held: object, new: object) -> None:
    """Copy each tensor of `new` into the same attribute of `held`."""
    if isinstance(held, Tensor) and isinstance(new, Tensor):
        held.copy_(new)
    elif not isinstance(held, int | str):
        kind = type(held)
        for name in attrs.fields_dict(kind) if attrs.has(kind) else vars(held):
            overwrite(getattr(held, name), getattr(new, name))


def _layout(part: Stored) -> object:
    return part.layout if isinstance(part, Quantized) else None
