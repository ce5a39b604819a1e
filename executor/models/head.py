"""This module reads an EAGLE-3 head's checkpoint, and pairs it with its target."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import safetensors.torch
import torch
from torch import Tensor

from executor.models.checkpoint import Checkpoint
from executor.models.eagle import EMBEDDING, OUTPUT_HEAD, HeadConfig, is_head
from executor.models.files import CONFIG, PICKLED_WEIGHTS, ModelFiles
from executor.models.operations import Embed, weight_groups
from executor.models.random import RandomWeights
from executor.models.weights import Stored, Weight, refuse_unused
from phases.errors import InvalidInputError

_OFFSETS = "d2t"
_FOR_TRAINING = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")


@attrs.frozen
class Head:
    name: str
    config: HeadConfig
    open_tensors: Callable[[], Mapping[str, Tensor]]  # This may download.

    @classmethod
    def open(cls, model: str | os.PathLike[str]) -> "Head":
        """Open a hub id or a directory, in any dialect. Only the config is read here."""
        files = ModelFiles.open(model)
        if not is_head(files.read_json(CONFIG) or {}):
            raise InvalidInputError(f"found no EAGLE-3 head at {files.name!r}")
        return head_of(files)

    @classmethod
    def random(cls, settings: Mapping[str, Any], *, seed: int = 0) -> "Head":
        """Draw seeded weights for the keys of a `config.json`. It drafts the target's first tokens."""
        config = HeadConfig.parse({"model_type": "llama", **settings})

        def tensors() -> dict[str, Tensor]:
            drawn = {weight.name: RandomWeights(seed).read(weight) for weight in config.describe().weights}
            return drawn | {_OFFSETS: torch.zeros(config.draft_vocab_size, dtype=torch.int64)}

        return cls("a random head", config, tensors)

    def pair_with(self, target: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
        """Return the target with this head's taps, and the head as a model that reads `HeadWeights`."""
        tapped = target.description.tapped(self.config.taps_in(target.description))
        own = Checkpoint(self.name, self.config.describe(), functools.partial(HeadWeights, self, target))
        return attrs.evolve(target, description=tapped), own


def head_of(files: ModelFiles) -> Head:
    return Head(files.name, HeadConfig.parse(files.read_config()), functools.partial(_read_tensors, files))


def _read_tensors(files: ModelFiles) -> dict[str, Tensor]:
    """A head is small, so all of it is read at once. Some trainers save it pickled."""
    paths = files.find_weights(PICKLED_WEIGHTS)
    try:
        if paths[0].name == PICKLED_WEIGHTS:
            tensors = torch.load(paths[0], map_location="cpu", weights_only=True)
        else:
            tensors = {name: t for path in paths for name, t in safetensors.torch.load_file(path).items()}
    except Exception as error:  # Unpickling raises many types.
        raise InvalidInputError(
            f"the weights of {files.name} are damaged, or hold more than tensors ({type(error).__name__})"
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InvalidInputError(f"{paths[0]} must hold tensors by name")
    return tensors


class HeadWeights:
    """Every tensor is checked first. An embedding or an output head that is left out is the target's."""

    def __init__(self, head: Head, target: Checkpoint) -> None:
        self._name, self._tensors, self._target = head.name, head.open_tensors(), target
        operations = target.description.operations
        *_, table = (operation.table for operation in operations if isinstance(operation, Embed))
        self._lent = {EMBEDDING: table, OUTPUT_HEAD: weight_groups(operations[-1])[0][0]}
        weights = head.config.describe().weights
        for weight in weights:
            self._check(weight)
        used = {_OFFSETS, *_FOR_TRAINING, *(weight.name for weight in weights)}
        refuse_unused(head.name, map(str, self._tensors.keys() - used))
        # These [draft vocab] ids give the target's token for each of the head's logits.
        self.token_ids = self._token_ids(head.config.draft_vocab_size, target.description.vocab_size)

    def read(self, weight: Weight) -> Stored:
        if weight.name in self._tensors:
            return self._tensors[weight.name].detach()
        return self._target.open_weights().read(self._lent[weight.name])

    def _check(self, weight: Weight) -> None:
        tensor, lent = self._tensors.get(weight.name), self._lent.get(weight.name)
        if tensor is None:
            if lent is None or lent.shape != weight.shape:
                raise InvalidInputError(f"{self._name} lacks the tensor {weight.name}")
        elif tensor.shape != weight.shape or not tensor.is_floating_point():
            found = f"{tensor.dtype} {tuple(tensor.shape)}"
            raise InvalidInputError(
                f"{weight.name} in {self._name} is {found}; the config needs floats {weight.shape}"
            )

    def _token_ids(self, count: int, vocab_size: int) -> Tensor:
        ids, offsets = torch.arange(count), self._tensors.get(_OFFSETS)
        if offsets is None:
            if count != vocab_size:
                raise InvalidInputError(f"{self._name} lacks the tensor {_OFFSETS}")
            return ids
        if offsets.shape == ids.shape and offsets.dtype in (torch.int32, torch.int64):
            ids += offsets
            if ids.min() >= 0 and ids.max() < vocab_size and len(ids.unique()) == count:
                return ids
        raise InvalidInputError(
            f"{_OFFSETS} in {self._name} must be {count} integer offsets to distinct tokens of the target"
        )
