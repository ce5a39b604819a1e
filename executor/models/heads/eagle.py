"""This module turns the dialects of an EAGLE-3 head's `config.json` into operations."""

from collections.abc import Collection, Mapping
from typing import Any, Self

import attrs

from executor.models.decoder import Decoder
from executor.models.description import Description
from executor.models.families import decoder_of
from executor.models.families.config import MAX_LAYERS
from executor.models.files import section
from executor.models.heads.base import EMBEDDING, OUTPUT_HEAD, HeadConfig, check_sizes
from executor.models.operations import RESIDUAL, Add, JoinEmbedding, Operation, Restore, Save, TakeStates, Tap
from executor.models.weights import Weight
from phases.errors import InvalidInputError
from phases.host.validation import whole_number

_TAPS = "eagle_aux_hidden_state_layer_ids"
_FAMILIES = ("llama", "qwen2", "qwen3")
_MUST_BE_ON = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "next_layer_regular")
_FLAGS = (
    "norm_before_residual",
    "norm_before_fc",
    "fc_norm",
    "norm_output",
    "use_last_layernorm",
    *_MUST_BE_ON,
)
# These matter only in training, or else the tensors show them.
_IDLE_FLAGS = ("embed_requires_grad", "gradient_checkpointing", "has_lm_head", "qkv_bias")
_SPECFORGE = "LlamaForCausalLMEagle3"  # ModelOpt uses this name too.


@attrs.frozen
class EagleConfig(HeadConfig):
    """This holds what the dialects say, in one form."""

    decoder: Decoder  # Its vocabulary is the target's.
    speculators: bool
    first_layer: str  # The names of its tensors begin with this.
    draft_vocab_size: int
    target_hidden_size: int
    taps: tuple[int, ...] | None  # It takes the inputs of these target layers, or of the usual three.
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool
    normed_state: bool  # The next step takes the state from after the last norm.
    normed_logits: bool
    has_last_norm: bool

    unused_tensors = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")

    @staticmethod
    def recognises(settings: Mapping[str, Any]) -> bool:
        names = str(settings.get("architectures"))
        return "draft_vocab_size" in settings or "speculators_model_type" in settings or "Eagle3" in names

    @classmethod
    def parse(cls, settings: Mapping[str, Any]) -> Self:
        speculators = "speculators_model_type" in settings
        specforge = not speculators and _SPECFORGE in str(settings.get("architectures"))
        if speculators and (kind := settings["speculators_model_type"]) != "eagle3":
            raise InvalidInputError(f"speculators_model_type={kind!r:.40} is not supported")
        layer_settings = section(settings, "transformer_layer_config") if speculators else settings
        if (family := layer_settings.get("model_type")) not in _FAMILIES:
            raise InvalidInputError(
                f"a head of architecture {family!r:.40} is not supported; these are: {', '.join(_FAMILIES)}"
            )
        # ModelOpt writes null for each setting that it does not know.
        decoder = decoder_of({name: value for name, value in layer_settings.items() if value is not None})
        nested = section(settings, "eagle_config")
        layer = decoder.config
        flags = _flags({**layer_settings, **settings, **nested})
        if not (speculators or "use_last_layernorm" in nested) and layer.num_hidden_layers != 1:
            raise InvalidInputError(f"num_hidden_layers={layer.num_hidden_layers}: this kind of head has one")

        def size(name: str, default: int, high: int | None = None) -> int:
            return default if settings.get(name) is None else whole_number(name, settings[name], 1, high)

        return cls(
            decoder=decoder,
            speculators=speculators,
            first_layer="layers.0" if speculators else "midlayer",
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
            has_last_norm=flags.get("use_last_layernorm", True),
        )

    def tap(self, target: Description) -> Description:
        check_sizes(target, self.target_hidden_size, self.decoder.config.vocab_size)
        layers = target.layers
        taps = self.taps or (2, layers // 2, layers - 3)
        if list(taps) != sorted(set(taps)) or taps[-1] > layers:
            raise InvalidInputError(
                f"the head taps layers {list(taps)}, which does not suit the target's layer count of {layers}"
            )
        return target.tapped(taps)

    def fitted_to(self, target: Description, tensors: Collection[str]) -> Self:
        """Some trainers copy a Qwen target's `model_type` into the config of a plain Llama layer."""
        if self.speculators:
            return self
        first = "layers.0" if "layers.0.hidden_norm.weight" in tensors else self.first_layer
        decoder = attrs.evolve(
            self.decoder,
            biased=self.decoder.biased if f"{first}.self_attn.q_proj.bias" in tensors else (),
            head_norms=self.decoder.head_norms and f"{first}.self_attn.q_norm.weight" in tensors,
        )
        return attrs.evolve(self, decoder=decoder, first_layer=first)

    def describe(self) -> Description:
        decoder, config, first = self.decoder, self.decoder.config, self.first_layer
        hidden = config.hidden_size
        taps = len(self.taps) if self.taps else 3
        features = taps * self.target_hidden_size
        norms = [Weight("input_norm.weight", (features,))] if self.norm_before_fc else []
        if self.fc_norm:
            norms = [Weight(f"fc_norm.{tap}.weight", (self.target_hidden_size,)) for tap in range(taps)]
        embedding_norm = decoder.add_norm(f"{first}.input_layernorm")

        operations: list[Operation] = [
            TakeStates(hidden, Weight("fc.weight", (hidden, features)), tuple(norms), config.rms_norm_eps),
            decoder.add_norm(f"{first}.hidden_norm", starts_layer=True),
            *([Save(RESIDUAL)] if self.norm_before_residual else []),
            JoinEmbedding(
                Weight(EMBEDDING, (config.vocab_size, hidden)), embedding_norm.weight, embedding_norm.eps
            ),
            *decoder.layer(first, 0, input_size=2 * hidden),
        ]
        for index in range(1, config.num_hidden_layers):
            prefix = f"layers.{index}"
            operations += [
                decoder.add_norm(f"{prefix}.input_layernorm", starts_layer=True),
                *decoder.layer(prefix, index),
            ]
        if self.has_last_norm:
            operations += [
                decoder.add_norm("norm"),
                Tap(None if self.normed_state else RESIDUAL),
                *([] if self.normed_logits else [Restore(RESIDUAL)]),
            ]
        else:
            operations += [Add(RESIDUAL), Tap()]
        return decoder.around(operations, Weight(OUTPUT_HEAD, (self.draft_vocab_size, hidden)))


def _flags(settings: Mapping[str, Any]) -> dict[str, bool]:
    """A flag that we misread would only lower acceptance, unseen, so an unknown one must be off."""
    from transformers import LlamaConfig  # This is slow, and only a head needs it.

    known = {*_FLAGS, *_IDLE_FLAGS, *LlamaConfig().to_dict()}
    for name, value in settings.items():
        if value is True and name not in known:
            raise InvalidInputError(f"the head's config sets {name!r:.60}, a flag that is not supported")
    flags = {name: settings[name] for name in _FLAGS if settings.get(name) is not None}
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise InvalidInputError(f"{name} must be true or false, not {value!r:.40}")
    rope = section(settings, "rope_parameters")
    for unsupported, what in (
        *((not flags.get(name, True), f"{name}=false") for name in _MUST_BE_ON),
        (settings.get("parallel_draft_step") not in (None, 1), "parallel_draft_step above 1"),
        (flags.get("norm_before_fc") and flags.get("fc_norm"), "norm_before_fc together with fc_norm"),
        *((settings.get(name), name) for name in ("attention_bias", "mlp_bias", "quantization_config")),
        ("sliding" in str(settings.get("layer_types")), "sliding attention in layer_types"),
        ({**settings, **rope}.get("partial_rotary_factor") not in (None, 1), "partial_rotary_factor"),
    ):
        if unsupported:
            raise InvalidInputError(f"a head with {what} is not supported")
    return flags


def _taps(listed: object, offset: int) -> tuple[int, ...] | None:
    if listed is None or listed == []:
        return None
    if not isinstance(listed, list) or not 1 <= len(listed) <= MAX_LAYERS:
        raise InvalidInputError(f"{_TAPS} must be a list of layer numbers, not {listed!r:.40}")
    return tuple(whole_number(_TAPS, layer, 0) + offset for layer in listed)
