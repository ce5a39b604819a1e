"""This module turns the three dialects of an EAGLE-3 head's `config.json` into operations."""

from collections.abc import Mapping
from typing import Any

import attrs

from executor.models.decoder import Decoder
from executor.models.description import Description
from executor.models.families import decoder_of
from executor.models.families.config import MAX_LAYERS
from executor.models.files import section
from executor.models.operations import RESIDUAL, JoinEmbedding, Operation, Restore, Save, TakeStates, Tap
from executor.models.weights import Weight
from phases.errors import InvalidInputError
from phases.host.validation import whole_number

EMBEDDING, OUTPUT_HEAD = "embed_tokens.weight", "lm_head.weight"

_TAPS = "eagle_aux_hidden_state_layer_ids"
_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "use_aux_hidden_state")
_TRAINING_FLAGS = ("embed_requires_grad", "gradient_checkpointing")
_SPECFORGE = "LlamaForCausalLMEagle3"


def is_head(settings: Mapping[str, Any]) -> bool:
    names = str(settings.get("architectures"))
    return "draft_vocab_size" in settings or "speculators_model_type" in settings or "Eagle3" in names


@attrs.frozen
class HeadConfig:
    """This holds what the dialects say, in one form."""

    decoder: Decoder  # Its vocabulary is the target's.
    prefixes: tuple[str, ...]  # The names of each layer's tensors begin with these.
    draft_vocab_size: int
    target_hidden_size: int
    taps: tuple[int, ...] | None  # It takes the inputs of these target layers, or of the usual three.
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    normed_state: bool  # The next step takes the state from after the last norm.
    normed_logits: bool

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> "HeadConfig":
        speculators = "speculators_model_type" in settings
        specforge = not speculators and _SPECFORGE in str(settings.get("architectures"))
        if speculators and (kind := settings["speculators_model_type"]) != "eagle3":
            raise InvalidInputError(f"speculators_model_type={kind!r:.40} is not supported; 'eagle3' is")
        layer_settings = section(settings, "transformer_layer_config") if speculators else settings
        if (family := layer_settings.get("model_type")) != "llama":
            raise InvalidInputError(f"a head of architecture {family!r:.40} is not supported; 'llama' is")
        decoder, nested = decoder_of(layer_settings), section(settings, "eagle_config")
        layer = decoder.config
        flags = _flags({**layer_settings, **settings, **nested})
        if not speculators and layer.num_hidden_layers != 1:
            raise InvalidInputError(f"num_hidden_layers={layer.num_hidden_layers}: this kind of head has one")

        def size(name: str, default: int, high: int | None = None) -> int:
            return default if settings.get(name) is None else whole_number(name, settings[name], 1, high)

        numbered = tuple(f"layers.{index}" for index in range(layer.num_hidden_layers))
        return cls(
            decoder=decoder,
            prefixes=numbered if speculators else ("midlayer",),
            draft_vocab_size=size("draft_vocab_size", layer.vocab_size, layer.vocab_size),
            target_hidden_size=size("target_hidden_size", layer.hidden_size),
            # Under `eagle_config` the numbers are of layers' outputs.
            taps=_taps(settings.get(_TAPS), 0) or _taps(nested.get(_TAPS), 1),
            norm_before_residual=flags.get("norm_before_residual", False),
            norm_before_fc=flags.get("norm_before_fc", False),
            fc_norm=flags.get("fc_norm", False),
            # SpecForge gives `norm_output` another meaning, and another default.
            normed_state=not specforge and flags.get("norm_output", False),
            normed_logits=not specforge or flags.get("norm_output", True),
        )

    def taps_in(self, target: Description) -> tuple[int, ...]:
        """Return the layers to tap, or refuse a target that the head was not made for."""
        for name, own, theirs in (
            ("hidden size", self.target_hidden_size, target.hidden_size),
            ("vocabulary size", self.decoder.config.vocab_size, target.vocab_size),
        ):
            if own != theirs:
                raise InvalidInputError(f"the head is for a target with {name} {own}, and this has {theirs}")
        layers = target.layers
        taps = self.taps or (2, layers // 2, layers - 3)
        if list(taps) != sorted(set(taps)) or taps[-1] > layers:
            raise InvalidInputError(
                f"the head taps layers {list(taps)}, which does not suit the target's layer count of {layers}"
            )
        return taps

    def describe(self) -> Description:
        decoder, config, first = self.decoder, self.decoder.config, self.prefixes[0]
        hidden = config.hidden_size
        taps = len(self.taps) if self.taps else 3
        features = taps * self.target_hidden_size
        norms = [Weight("input_norm.weight", (features,))] if self.norm_before_fc else []
        if self.fc_norm:
            norms = [Weight(f"fc_norm.{tap}.weight", (self.target_hidden_size,)) for tap in range(taps)]
        embedding_norm = decoder.add_norm(f"{first}.input_layernorm")

        operations: list[Operation] = [
            TakeStates(Weight("fc.weight", (hidden, features)), tuple(norms), config.rms_norm_eps),
            decoder.add_norm(f"{first}.hidden_norm", starts_layer=True),
            *([Save(RESIDUAL)] if self.norm_before_residual else []),
            JoinEmbedding(
                Weight(EMBEDDING, (config.vocab_size, hidden)), embedding_norm.weight, embedding_norm.eps
            ),
            *decoder.layer(first, 0, input_size=2 * hidden),
        ]
        for index, prefix in enumerate(self.prefixes[1:], 1):
            operations += [
                decoder.add_norm(f"{prefix}.input_layernorm", starts_layer=True),
                *decoder.layer(prefix, index),
            ]
        operations += [
            decoder.add_norm("norm"),
            Tap(None if self.normed_state else RESIDUAL),
            *([] if self.normed_logits else [Restore(RESIDUAL)]),
        ]
        return decoder.around(operations, Weight(OUTPUT_HEAD, (self.draft_vocab_size, hidden)))


def _flags(settings: Mapping[str, Any]) -> dict[str, bool]:
    """A flag that we misread would only lower acceptance, unseen, so an unknown one must be off."""
    from transformers import LlamaConfig  # This is slow, and only a head needs it.

    known = {*_FLAGS, *_TRAINING_FLAGS, *LlamaConfig().to_dict()}
    for name, value in settings.items():
        if value is True and name not in known:
            raise InvalidInputError(f"the head's config sets {name!r:.60}, a flag that is not supported")
    flags = {name: settings[name] for name in _FLAGS if settings.get(name) is not None}
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise InvalidInputError(f"{name} must be true or false, not {value!r:.40}")
    rope = section(settings, "rope_parameters")
    for unsupported, what in (
        (not flags.get("use_aux_hidden_state", True), "use_aux_hidden_state=false"),
        (flags.get("norm_before_fc") and flags.get("fc_norm"), "norm_before_fc together with fc_norm"),
        *((settings.get(name), name) for name in ("attention_bias", "mlp_bias", "quantization_config")),
        ("sliding" in str(settings.get("layer_types")), "sliding attention in layer_types"),
        ({**settings, **rope}.get("partial_rotary_factor") not in (None, 1), "partial_rotary_factor"),
    ):
        if unsupported:
            raise InvalidInputError(f"a head with {what} is not supported")
    return flags


def _taps(listed: object, offset: int) -> tuple[int, ...] | None:
    if listed is None:
        return None
    if not isinstance(listed, list) or not 1 <= len(listed) <= MAX_LAYERS:
        raise InvalidInputError(f"{_TAPS} must be a list of layer numbers, not {listed!r:.40}")
    return tuple(whole_number(_TAPS, layer, 0) + offset for layer in listed)
