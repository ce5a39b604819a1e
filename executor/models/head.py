"""This module reads a draft head's checkpoint, and pairs it with its target."""

import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import safetensors.torch
import torch
from torch import Tensor

from executor.models.checkpoint import Checkpoint
from executor.models.description import Description
from executor.models.files import CONFIG, PICKLED_WEIGHTS, ModelFiles
from executor.models.heads import kind_of
from executor.models.heads.base import EMBEDDING, OUTPUT_HEAD, HeadConfig
from executor.models.heads.eagle import EagleConfig
from executor.models.random import RandomWeights
from executor.models.weights import Weight, refuse_unused
from phases.errors import InvalidInputError

_OFFSETS = "d2t"
_INTEGERS = (torch.int32, torch.int64)


@attrs.frozen
class Head:
    """A head with files of its own drafts from its target's hidden states."""

    name: str
    config: HeadConfig
    open_tensors: Callable[[], Mapping[str, Tensor]]  # This may download.

    @classmethod
    def open(cls, model: str | os.PathLike[str]) -> "Head":
        """Open a hub id or a directory, of any kind and dialect. Only the config is read here."""
        files = ModelFiles.open(model)
        if (head := head_of(files)) is None:
            raise InvalidInputError(f"found no draft head at {files.name!r}")
        return head

    @classmethod
    def random(cls, settings: Mapping[str, Any], *, seed: int = 0) -> "Head":
        """Draw seeded weights for the keys of a `config.json`. It drafts the target's first tokens."""
        settings = {"model_type": "llama", **settings}
        config = (kind_of(settings) or EagleConfig).parse(settings)

        def tensors() -> dict[str, Tensor]:
            weights = (*config.describe().weights, *config.small_weights())
            own = (weight for weight in weights if weight.name not in config.usually_borrowed)
            drawn = {weight.name: RandomWeights(seed).read(weight) for weight in own}
            offsets = torch.zeros(config.draft_vocab_size, dtype=torch.int64)
            return drawn | config.index_tensors() | {_OFFSETS: offsets}

        return cls("a random head", config, tensors)

    def pair_with(self, target: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
        """Return the target with this head's taps, and the head as a model that reads `HeadWeights`."""
        tapped = self.config.tap(target.description)
        weights = HeadWeights(self, target.description)
        own = Checkpoint(self.name, weights.description, lambda: weights)
        return attrs.evolve(target, description=tapped), own


@attrs.frozen
class MtpHead:
    """This stands for the head in the target's own checkpoint."""

    name = "mtp"

    def pair_with(self, target: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
        if target.open_mtp is None:
            raise InvalidInputError(f"{target.name} has no MTP head")
        return attrs.evolve(target, description=target.description.tapped_at_the_end()), target.open_mtp()


def head_of(files: ModelFiles) -> Head | None:
    """Return None for the files of a whole model."""
    settings = files.read_json(CONFIG) or {}
    if (kind := kind_of(settings)) is None:
        return None
    return Head(files.name, kind.parse(settings), functools.partial(_read_tensors, files))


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
    return {str(name): tensor for name, tensor in tensors.items()}


class HeadWeights:
    """Every tensor is checked first. An embedding or an output head that is left out is the target's."""

    def __init__(self, head: Head, target: Description) -> None:
        self._name, self._tensors = head.name, head.open_tensors()
        self.held: dict[Weight, Tensor] = {}
        self.config = config = head.config.fitted_to(target, self._tensors.keys())
        alone, lent = config.describe(), {EMBEDDING: target.embedding, OUTPUT_HEAD: target.output_head}
        absent = (w for w in alone.weights if w.name in lent and w.name not in self._tensors)
        borrowed = {w: lent[w.name] for w in absent if lent[w.name].shape == w.shape}
        self.description = attrs.evolve(alone, borrowed=borrowed)

        weights, indices = (*self.description.weights, *config.small_weights()), config.index_tensors()
        for weight in weights:
            self._check(weight.name, weight.shape, is_float=True)
        for name, example in indices.items():
            self._check(name, tuple(example.shape), is_float=False)
        used = {_OFFSETS, *config.unused_tensors, *indices, *(weight.name for weight in weights)}
        refuse_unused(head.name, self._tensors.keys() - used)
        # These [draft vocab] ids give the target's token for each of the head's logits.
        self.token_ids = self._token_ids(config.draft_vocab_size, target.vocab_size)

    def read(self, weight: Weight) -> Tensor:
        return self.tensor(weight.name)

    def tensor(self, name: str) -> Tensor:
        return self._tensors[name].detach()

    def hold(self, device: torch.device, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        """Give the drafter its own copy of a small weight."""
        self.held[weight] = self.read(weight).to(device=device, dtype=dtype, copy=True)
        return self.held[weight]

    def fixed_tensors(self) -> dict[str, Tensor | None]:
        """Give the indices, which the drafter reads once. The tensors that nothing reads are None."""
        used = {weight.name for weight in (*self.description.weights, *self.config.small_weights())}
        unused = dict.fromkeys(name for name in self.config.unused_tensors if name not in used)
        indices = {_OFFSETS, *self.config.index_tensors()} & self._tensors.keys()
        return unused | {name: self.tensor(name).clone() for name in indices}

    def _check(self, name: str, shape: tuple[int, ...], *, is_float: bool) -> None:
        if (tensor := self._tensors.get(name)) is None:
            raise InvalidInputError(f"{self._name} lacks the tensor {name}")
        if tensor.shape != shape or not (
            tensor.is_floating_point() if is_float else tensor.dtype in _INTEGERS
        ):
            found, kind = f"{tensor.dtype} {tuple(tensor.shape)}", "floats" if is_float else "integers"
            raise InvalidInputError(f"{name} in {self._name} is {found}; the config needs {kind} {shape}")

    def _token_ids(self, count: int, vocab_size: int) -> Tensor:
        ids, offsets = torch.arange(count), self._tensors.get(_OFFSETS)
        if offsets is None:
            if count != vocab_size:
                raise InvalidInputError(f"{self._name} lacks the tensor {_OFFSETS}")
            return ids
        if offsets.shape == ids.shape and offsets.dtype in _INTEGERS:
            ids += offsets
            if ids.min() >= 0 and ids.max() < vocab_size and len(ids.unique()) == count:
                return ids
        raise InvalidInputError(
            f"{_OFFSETS} in {self._name} must be {count} integer offsets to distinct tokens of the target"
        )
