"""A checkpoint is a model that no back end has loaded yet."""

import functools
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs

from executor.models import quantization
from executor.models.decoder import Decoder
from executor.models.description import Description
from executor.models.families import decoder_of
from executor.models.families.config import text_settings
from executor.models.files import ModelFiles
from executor.models.gguf.config import describe, family_of
from executor.models.gguf.container import GgufFile
from executor.models.gguf.locate import open_files
from executor.models.gguf.tokenizer import GgufVocabulary
from executor.models.gguf.weights import GgufWeights
from executor.models.heads import kind_of, mtp
from executor.models.quantization import Quantization
from executor.models.random import RandomWeights
from executor.models.safetensors_weights import SafetensorsWeights
from executor.models.sampling_defaults import sampling_defaults
from executor.models.siblings import origin_of
from executor.models.tokenization import Tokenizer
from executor.models.weights import WeightSource
from phases.errors import InvalidInputError
from phases.host.validation import whole_number


@attrs.frozen
class Checkpoint:
    name: str
    description: Description
    open_weights: Callable[[], WeightSource]  # This may download, so every cheaper check comes first.
    eos_token_ids: frozenset[int] = frozenset()
    family: str = "llama"  # This is the config's `model_type`.
    origin: str | None = None  # A GGUF file seems to be made from the model with this hub id.
    # Its authors recommend these keywords of `SamplingParams`.
    sampling_defaults: Mapping[str, Any] = attrs.field(factory=dict, hash=False)
    # This opens the MTP head in the same files, or says why it cannot. It may download the head's files.
    open_mtp: Callable[[], "Checkpoint"] | None = None
    # New tensors for its weights may come in these schemes, and beside these modules that nothing reads.
    quantization: Quantization | None = None
    idle_modules: Collection[str] = attrs.field(default=(), hash=False)

    @classmethod
    def open(cls, model: str | os.PathLike[str]) -> "Checkpoint":
        """Open a hub id, a directory or a GGUF file. Only configs and headers are read here."""
        return checkpoint_of(open_files(model))

    @classmethod
    def random(cls, config: Mapping[str, Any], *, seed: int = 0, device: str = "cpu") -> "Checkpoint":
        """Draw seeded weights for the keys of a `config.json`. `model_type` defaults to Llama."""
        config = {"model_type": "llama", **config}
        name, decoder = "a random model", decoder_of(config)
        description, weights = decoder.whole_model(), functools.partial(RandomWeights, seed, device)
        head = functools.partial(_open_mtp, name, decoder, description, lambda _: weights())
        eos, has_head = _eos_token_ids(config, description), mtp.listed_layers(text_settings(config))
        return cls(name, description, weights, eos, config["model_type"], open_mtp=head if has_head else None)

    def with_eos_of(self, tokenizer: Tokenizer | None) -> "Checkpoint":
        """The tokenizer's EOS ends a request too, since a fine-tune's configs often name the base model's."""
        eos = None if tokenizer is None else tokenizer.eos_token_id
        if not isinstance(eos, int) or eos >= self.description.vocab_size:
            return self
        return attrs.evolve(self, eos_token_ids=self.eos_token_ids | {eos})


def _of_gguf(file: GgufFile) -> Checkpoint:
    (family, layout), (decoder, description) = family_of(file), describe(file)
    weights = GgufWeights(file, layout, description, decoder.idle_modules)
    eos = GgufVocabulary(file).eos_token_ids()
    origin = origin_of(file.metadata, description)
    defaults = sampling_defaults(file.metadata)
    head = functools.partial(
        _open_mtp, file.name, decoder, description, functools.partial(GgufWeights, file, layout)
    )
    return Checkpoint(
        file.name,
        description,
        lambda: weights,
        eos,
        family,
        origin,
        defaults,
        head,
        None,
        decoder.idle_modules,
    )


def checkpoint_of(files: ModelFiles | GgufFile) -> Checkpoint:
    if isinstance(files, GgufFile):
        return _of_gguf(files)
    return checkpoint_from(
        files.name, files.read_config(), files.read_json, functools.partial(SafetensorsWeights, files)
    )


def checkpoint_from(
    name: str,
    config: Mapping[str, Any],
    read_json: Callable[[str], Mapping[str, Any] | None],
    open_weights: Callable[..., WeightSource],
) -> Checkpoint:
    """`open_weights` takes the arguments of `SafetensorsWeights` that follow the files."""
    if kind_of(config):
        raise InvalidInputError(f"{name!r} is a draft head, not a whole model: give its path as `draft`")
    text = text_settings(config)
    form, decoder = quantization.parse(text, read_json("hf_quant_config.json")), decoder_of(config)
    description = decoder.whole_model()
    if form:
        description = form.describe(description)
    generation = read_json("generation_config.json") or {}
    eos = _eos_token_ids(generation, description) or _eos_token_ids(text, description)
    weights = functools.partial(open_weights, description.weights, form, decoder.idle_modules)
    defaults = sampling_defaults(generation)

    def head_weights(head: Description) -> WeightSource:
        return open_weights(head.weights, form, prefix=mtp.PREFIX)

    head = functools.partial(_open_mtp, name, decoder, description, head_weights)
    return Checkpoint(
        name,
        description,
        weights,
        eos,
        config["model_type"],
        None,
        defaults,
        head,
        form,
        decoder.idle_modules,
    )


def _open_mtp(
    name: str, decoder: Decoder, target: Description, open_weights: Callable[[Description], WeightSource]
) -> Checkpoint:
    weights = open_weights(description := mtp.describe(name, decoder, target))
    return Checkpoint(f"the MTP head of {name}", description, lambda: weights)


def _eos_token_ids(config: Mapping[str, Any], description: Description) -> frozenset[int]:
    listed = config.get("eos_token_id")
    ids = [] if listed is None else listed if isinstance(listed, list) else [listed]
    return frozenset(whole_number("eos_token_id", token, 0, description.vocab_size - 1) for token in ids)
