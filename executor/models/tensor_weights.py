"""This module reads weights from tensors in memory, as a `state_dict()` names them."""

import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import attrs
import torch
from torch import Tensor

from executor.models.checkpoint import Checkpoint
from executor.models.decoder import EMBEDDING, OUTPUT_HEAD
from executor.models.description import Description
from executor.models.families import FAMILIES
from executor.models.named_weights import Header, NamedWeights, is_named, unwrapped
from executor.models.operations import DeltaRule
from executor.models.quantization import Quantization
from executor.models.weights import Weight
from phases.errors import InvalidInputError

Tensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]

_DTYPES = {
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3", torch.int64: "I64", torch.int32: "I32", torch.int8: "I8",
    torch.uint8: "U8",
}  # fmt: skip


def saved_name(name: str, family: str) -> str:
    """Return the name that a checkpoint's text model has for a tensor in memory."""
    for end, saved in FAMILIES[family.removesuffix("_text")].saved_names.items():
        if name.endswith(end):
            return name.removesuffix(end) + saved
    return unwrapped(name)


def by_saved_name(tensors: Tensors, family: str) -> dict[str, Tensor]:
    wanted = "weights must be a mapping, or pairs, of names and tensors"
    if isinstance(tensors, str) or not isinstance(tensors, Iterable):
        raise InvalidInputError(f"{wanted}, as state_dict() gives them, not {type(tensors).__name__}")
    found: dict[str, Tensor] = {}
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        match pair:
            case (str(name), Tensor() as tensor):
                # A sharded tensor, for one, has a dispatcher of its own.
                is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
                if tensor.is_meta or tensor.layout is not torch.strided or not is_plain:
                    raise InvalidInputError(
                        f"{name} is sparse, sharded or on the meta device: give its values"
                    )
                if found.setdefault(saved_name(name, family), tensor) is not tensor:
                    raise InvalidInputError(f"{name} is given twice")
            case _:
                raise InvalidInputError(f"{wanted}, and one is {pair!r:.60}")
    return found


class TensorWeights(NamedWeights):
    def __init__(
        self,
        name: str,
        tensors: Mapping[str, Tensor],
        weights: Sequence[Weight],
        quantization: Quantization | None = None,
        idle_modules: Collection[str] = (),
        prefix: str = "",
    ) -> None:
        self._tensors = {own: tensor.detach() for own, tensor in tensors.items()}
        headers = {
            own: Header(name, _DTYPES.get(tensor.dtype, str(tensor.dtype)), tuple(tensor.shape))
            for own, tensor in tensors.items()
        }
        super().__init__(name, headers, weights, quantization, idle_modules, prefix)

    def _check_tied_head(self, model: str) -> None:
        """Comparing the values would take as long as packing them."""
        table, head = self._tensors.get(EMBEDDING), self._tensors[OUTPUT_HEAD]
        if table is None or (table.data_ptr(), table.shape) != (head.data_ptr(), head.shape):
            super()._check_tied_head(model)

    def _read(self, name: str, part: Any = None) -> Tensor:
        return self._tensors[name] if part is None else self._tensors[name][part]


class WatchedTensors:
    """An adapter may be merged into a model's tensors later, but that is no reason to keep them alive."""

    def __init__(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        self._name, self._count = name, len(tensors)
        self._tensors = weakref.WeakValueDictionary(tensors)

    def open(self, *arguments: Any, **keywords: Any) -> TensorWeights:
        if len(tensors := dict(self._tensors)) < self._count:
            raise InvalidInputError(f"the tensors that {self._name} had when the engine was built are gone")
        return TensorWeights(self._name, tensors, *arguments, **keywords)


@attrs.frozen
class Naming:
    """This is what a loaded model needs of its checkpoint, to tell which weights some tensors replace."""

    description: Description
    family: str
    quantization: Quantization | None
    idle_modules: Collection[str]
    # Only a head has these two: see `HeadWeights.hold` and `HeadWeights.fixed_tensors`.
    small: Mapping[Weight, Tensor] = attrs.field(factory=dict)
    fixed: Mapping[str, Tensor | None] = attrs.field(factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return cls(
            checkpoint.description, checkpoint.family, checkpoint.quantization, checkpoint.idle_modules
        )

    @property
    def is_tied(self) -> bool:
        return self.description.output_head.name == EMBEDDING

    def match(self, name: str, given: Tensors) -> TensorWeights:
        """The result's `weights` are those that the tensors name. Any other tensor is refused."""
        tensors = by_saved_name(given, self.family)
        for own, old in self.fixed.items():
            if (new := tensors.pop(own, None)) is not None and old is not None and not old.equal(new.to(old)):
                raise InvalidInputError(f"{own} cannot change once the head is loaded")
        if self.is_tied and OUTPUT_HEAD in tensors:
            tensors.setdefault(EMBEDDING, tensors[OUTPUT_HEAD])
        for weight in self.description.borrowed:
            if is_named(weight, tensors, None):
                raise InvalidInputError(f"the drafter shares the target's {weight.name}, so leave it out")
        weights = [
            w for w in (*self.description.weights, *self.small) if is_named(w, tensors, self.quantization)
        ]
        self.check_order(weights)
        return TensorWeights(name, tensors, weights, self.quantization, self.idle_modules)

    def check_order(self, weights: Iterable[Weight]) -> None:
        rules = (rule for rule in self.description.recurrences if isinstance(rule, DeltaRule))
        if any(rule.tiled and 1 < rule.key_heads < rule.value_heads for rule in rules):
            for name in (weight.name for weight in weights if ".linear_attn." in weight.name):
                raise InvalidInputError(
                    f"{name} cannot change, since a GGUF file has its heads in another order"
                )
