"""Every quantised format gives its weights as floats. A back end may also take the stored form as it is."""

from abc import ABC, abstractmethod
from typing import Self

import attrs
import torch
from torch import Tensor


@attrs.frozen(eq=False)
class Quantized(ABC):
    """A subclass holds one matrix. The first dimension of each of its tensors is the outputs."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abstractmethod
    def decode(self) -> Tensor:
        """Return [outputs, inputs] in float32."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        values = attrs.asdict(self, recurse=False)
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    @property
    def layout(self) -> list[object]:
        """Say how it is stored, without its values. Another of the same layout fits into its place."""
        fields = attrs.astuple(self, recurse=False)
        kinds = ((own.shape, own.dtype) if isinstance(own, Tensor) else own for own in fields)
        return [type(self), *(kind for kind in kinds if not isinstance(kind, float))]

    def __getitem__(self, outputs: slice | Tensor) -> Self:
        return attrs.evolve(self, **{name: tensor[outputs] for name, tensor in self.tensors.items()})

    def to(self, device: torch.device) -> Self:
        return attrs.evolve(self, **{name: tensor.to(device) for name, tensor in self.tensors.items()})
