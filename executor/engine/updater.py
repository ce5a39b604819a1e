"""New weights and adapters are checked whole, and only then written into the loaded models."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs

from executor.backends.base import Model
from executor.models.checkpoint import Checkpoint
from executor.models.head import HeadWeights
from executor.models.lora import Adapter, Lora
from executor.models.tensor_weights import Naming, Tensors, TensorWeights
from executor.models.weights import Stored, Weight, WeightSource, as_floats
from phases import InvalidInputError

_UPDATE = "the update"


@attrs.frozen
class _Merged:
    adapter: Adapter
    base: WeightSource

    def read(self, weight: Weight) -> Stored:
        return self.adapter.merge(weight, self.base)


@attrs.frozen
class _Chosen:
    sources: Mapping[Weight, WeightSource]

    def read(self, weight: Weight) -> Stored:
        return self.sources[weight].read(weight)


class Updater:
    """A back end keeps no copy of a weight before its merge, so an adapter's base is read again."""

    def __init__(self, target: Checkpoint) -> None:
        self._open_base = target.open_weights
        self._namings = [Naming.of(target)]  # This is the whole model's, where a rank holds a share.
        self._models: list[Model[Any]] = []
        self._adapted = frozenset[Weight]()  # These have an adapter merged into them.
        self._replaced = frozenset[Weight]()  # These have changed since the checkpoint.

    @classmethod
    def starting_with(cls, target: Checkpoint, lora: Lora | None) -> tuple[Self, Checkpoint]:
        """Also return the checkpoint to load, which has the adapter merged."""
        updater = cls(target)
        if lora is None:
            return updater, target
        adapter = Adapter(lora, Naming.of(target))
        updater._adapted = adapter.weights
        return updater, attrs.evolve(target, open_weights=lambda: _Merged(adapter, target.open_weights()))

    def add(self, checkpoint: Checkpoint, weights: WeightSource, model: Model[Any]) -> None:
        """The target comes first."""
        if self._models:
            naming = Naming.of(checkpoint)
            if isinstance(weights, HeadWeights):
                naming = attrs.evolve(naming, small=weights.held, fixed=weights.fixed_tensors())
            self._namings.append(naming)
        self._models.append(model)

    def prepare(self, tensors: Tensors, lora: Lora | None, *, drafter: bool) -> Callable[[], None]:
        """Make every refusal, and return the function that writes."""
        if drafter and len(self._models) < 2:
            raise InvalidInputError("this engine has no drafter with weights of its own")
        if drafter and lora is not None:
            raise InvalidInputError("an adapter merges only into the target")
        naming, model = self._namings[bool(drafter)], self._models[bool(drafter)]
        given, adapter = naming.match(_UPDATE, tensors), None if lora is None else Adapter(lora, naming)
        sources: dict[Weight, WeightSource] = dict.fromkeys(given.weights, given)
        if not sources and not adapter:
            raise InvalidInputError(f"{_UPDATE} has none of the model's weights")
        source: WeightSource = given
        named = set(given.weights)
        if adapter:
            # What only the adapter before has changed goes back to its base.
            named |= adapter.weights | self._adapted
            bases = self._bases(named - adapter.replaced - sources.keys())
            source = _Merged(adapter, _Chosen(sources | bases))
        held = [weight for weight in model.description.weights if weight in named]
        model.check_update(held, source)
        if drafter:
            return functools.partial(self._write_drafter, held, given)
        return functools.partial(self._write_target, held, source, given.weights, adapter)

    def _bases(self, weights: set[Weight]) -> dict[Weight, WeightSource]:
        if lost := [weight.name for weight in weights & self._replaced]:
            raise InvalidInputError(
                f"an earlier update replaced {min(lost)}, and no copy is kept to merge into: "
                "give the base model's tensors with the adapter"
            )
        return dict.fromkeys(weights, self._open_base()) if weights else {}

    def _write_drafter(self, weights: Sequence[Weight], given: TensorWeights) -> None:
        self._models[1].update(weights, given)
        for weight, tensor in self._namings[1].small.items():
            if weight in given.weights:
                tensor.copy_(as_floats(given.read(weight)))

    def _write_target(
        self,
        weights: Sequence[Weight],
        source: WeightSource,
        given: Sequence[Weight],
        adapter: Adapter | None,
    ) -> None:
        target, *drafters = self._models
        target.update(weights, source)
        for drafter in drafters:
            if drafter.description.borrowed or drafter.description.reads_target_kv:
                drafter.update((), source)
        self._replaced = self._replaced.union(given)
        self._adapted = adapter.weights if adapter else self._adapted.difference(given)
