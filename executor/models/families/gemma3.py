"""Gemma 3 has five windows to each global layer, a rope for each kind, and norms on queries and keys."""

from typing import Any

from executor.models.decoder import Decoder
from executor.models.families import gemma2, llama, qwen3
from executor.models.families.base import Family, GgufHeader, GgufLayout
from executor.models.families.config import all_but_every, factor, layers_of_type, windows
from executor.models.files import section
from executor.models.operations import Rope
from executor.models.rope import rope_of
from phases.errors import InvalidInputError

DEFAULTS = gemma2.DEFAULTS | {
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
    "final_logit_softcapping": None,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
OPTIONAL_KEYS = {"final_logit_softcapping": "final_logit_softcapping"}
TENSORS = qwen3.TENSORS | gemma2.TENSORS
SLIDING, FULL = "sliding_attention", "full_attention"


def rope_of_type(config: Any, kind: str, head_dim: int) -> Rope:
    """Older configs give the global layers' rope as Llama does, and only a base for the others."""
    by_type = section(vars(config), "rope_parameters")
    if not by_type.keys() <= {SLIDING, FULL}:
        raise InvalidInputError(f"rope_parameters must hold the settings of {SLIDING} and {FULL}")
    scaling = section(vars(config), "rope_scaling") if kind == FULL else {}
    theta = config.rope_theta if kind == FULL else config.rope_local_base_freq
    own = {"rope_theta": theta, **section(by_type, kind), **scaling}
    return rope_of(config, rope_parameters=own, rope_scaling=None, head_dim=head_dim)


def _decoder(config: Any) -> Decoder:
    sliding = layers_of_type(config, SLIDING, all_but_every(config, "sliding_window_pattern"))
    local, full = (rope_of_type(config, kind, config.head_dim) for kind in (SLIDING, FULL))
    return Decoder(
        **gemma2.base_fields(config),
        head_norms=True,
        windows=windows(config, sliding.__contains__),
        ropes=[local if layer in sliding else full for layer in range(config.num_hidden_layers)],
        attention_scale=factor(config, "query_pre_attn_scalar") ** -0.5,
        norm_offset=1.0,
    )


def implied_layers(header: GgufHeader) -> dict[str, Any]:
    """The file's rope is that of its global layers, which are all of them if it has no window."""
    keys, marks = header.keys, "attention.sliding_window_pattern"
    window, is_listed = keys.get("attention.sliding_window"), isinstance(keys.get(marks), list)
    return {
        "rope_parameters": {FULL: header.settings["rope_parameters"]},
        "rope_local_base_freq": keys.get("rope.freq_base_swa", 1e4),
        "sliding_window": window or None,
        "sliding_window_pattern": keys.get(marks, 6) if window and not is_listed else 1,
        "layer_types": header.layer_types(marks, SLIDING) if is_listed else None,
    }


FAMILY = Family(
    decoder=_decoder,
    defaults=DEFAULTS,
    gguf=GgufLayout(
        architecture="gemma3",
        keys=llama.KEYS,
        optional_keys=OPTIONAL_KEYS,
        tensors=TENSORS,
        implied=lambda header: implied_layers(header) | gemma2.implied_scale(header, layers_of_27b=62),
    ),
)
