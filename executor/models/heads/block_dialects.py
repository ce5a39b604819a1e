"""A block drafter's `config.json` is in its authors' dialect or in `speculators`'. Both become one here."""

from collections.abc import Mapping
from typing import Any

from executor.models.files import section
from phases.errors import InvalidInputError

DFLASH, DFLASH2, DSPARK = KINDS = "dflash", "dflash2", "dspark"

_DEFAULTS = {
    "block_size": 16,
    "mask_token_id": None,
    "draft_vocab_size": None,
    "target_hidden_size": None,
    "num_target_layers": None,
    "target_layer_ids": None,  # These number the layers whose outputs it takes.
    "aux_hidden_state_layer_ids": None,  # These number the layers whose inputs it takes.
    "is_causal": None,  # Without it, only the layers of type "sliding_attention" are causal.
    "sample_from_anchor": False,
    "input_embedding_scale": 1.0,
    "output_multiplier": 1.0,
    "final_logit_softcapping": None,
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
    "markov_rank": 0,
    "markov_head_type": "vanilla",
    "enable_confidence_head": False,
    "confidence_head_with_markov": False,
}
_OF_SPECULATORS_DSPARK = {
    "markov_rank": 256,
    "enable_confidence_head": True,
    "confidence_head_with_markov": True,
}
# A setting that we misread would only lower acceptance, unseen. These others must have the usual values.
_FIXED = {
    "projector_type": (None, DSPARK),
    "rope_is_neox_style": (None, True),
    "shift_label": (None, False),
    "quantization_config": (None,),
}


def kind_of(settings: Mapping[str, Any]) -> str | None:
    if "speculators_model_type" in settings:
        return next((kind for kind in KINDS if kind == settings["speculators_model_type"]), None)
    names = str(settings.get("architectures")).lower()
    named = (kind for kind in (DSPARK, DFLASH2, DFLASH) if kind in names)
    return next(named, DFLASH if "dflash_config" in settings else None)


def in_one_dialect(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of Qwen3's layers, with each key of `_DEFAULTS` and the `kind`."""
    merged = (_of_speculators if "speculators_model_type" in settings else _of_authors)(settings)
    for name, usual in _FIXED.items():
        if merged.get(name) not in usual:
            raise InvalidInputError(f"a block drafter with {name}={merged[name]!r:.40} is not supported")
    if merged.get("model_type") != "qwen3":
        raise InvalidInputError(
            f"a block drafter of architecture {merged.get('model_type')!r:.40} is not supported; 'qwen3' is"
        )
    merged |= {name: default for name, default in _DEFAULTS.items() if merged.get(name) is None}
    for name in ("is_causal", *(name for name, default in _DEFAULTS.items() if default is False)):
        if not isinstance(merged[name], bool | None):
            raise InvalidInputError(f"{name} must be true or false, not {merged[name]!r:.40}")
    return merged


def _of_authors(settings: Mapping[str, Any]) -> dict[str, Any]:
    nested = section(settings, "dflash_config")
    for name, value in nested.items():
        if value is True and name not in {*_DEFAULTS, *_FIXED, "causal", "use_aux_hidden_state"}:
            raise InvalidInputError(f"dflash_config sets {name!r:.60}, a flag that is not supported")
    merged = {**settings, **nested}
    kind = DSPARK if merged.get("projector_type") == DSPARK else kind_of(settings)
    implied = {
        "is_causal": nested.get("causal"),
        "sample_from_anchor": kind == DSPARK,
        "enable_confidence_head": bool(merged.get("confidence_head_alpha")),  # It weighs that head's loss.
    }
    return implied | merged | {"kind": kind}


def _of_speculators(settings: Mapping[str, Any]) -> dict[str, Any]:
    kind, layer = kind_of(settings), dict(section(settings, "transformer_layer_config"))
    if layer.get("model_type") == "llama":  # Its layers are Qwen3's, whichever config gives their sizes.
        layer = {"head_dim": None, "sliding_window": None, **layer}
        layer |= {"model_type": "qwen3", "use_sliding_window": True}
    own = {name: settings[name] for name in (*_DEFAULTS, "quantization_config") if name in settings}
    if settings.get("sliding_window_non_causal", kind == DFLASH2):
        own["is_causal"] = False
    # The layer's config may be a copy of the target's, whose other keys the drafter ignores.
    layer = {name: value for name, value in layer.items() if name not in {*_DEFAULTS, *_FIXED}}
    return {
        **layer,
        "block_size": 8,
        **(_OF_SPECULATORS_DSPARK if kind == DSPARK else {}),
        **own,
        "kind": kind,
    }
