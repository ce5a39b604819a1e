"""Gemma 2 has alternating windows, soft caps, GELU and a norm after each branch."""

from typing import Any

from executor.models.decoder import Decoder
from executor.models.families import llama
from executor.models.families.base import Family, GgufHeader, GgufLayout
from executor.models.families.config import ATTENTION, factor, optional_factor, windows
from executor.models.operations import GeluGate
from phases.errors import InvalidInputError

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "use_bidirectional_attention": None,
}
_KEYS = llama.KEYS | {
    "sliding_window": "attention.sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
TENSORS = llama.TENSORS | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def base_fields(config: Any) -> dict[str, Any]:
    """Every Gemma's decoder has these."""
    # Gemma 4 may name "vision" here, which leaves text causal.
    if config.use_bidirectional_attention not in (None, False, "vision"):
        raise InvalidInputError("use_bidirectional_attention is not supported")
    return {
        "config": config,
        "biased": ATTENTION * config.attention_bias,
        "gate": GeluGate(),
        "output_norms": True,
        "embedding_scale": config.hidden_size**0.5,
        "logit_cap": optional_factor(config, "final_logit_softcapping"),
    }


def _decoder(config: Any) -> Decoder:
    return Decoder(
        **base_fields(config),
        windows=windows(config, lambda layer: layer % 2 == 0),
        attention_scale=factor(config, "query_pre_attn_scalar") ** -0.5,
        attention_cap=optional_factor(config, "attn_logit_softcapping"),
        norm_offset=1.0,
    )


def implied_scale(header: GgufHeader, layers_of_27b: int = 46) -> dict[str, Any]:
    """GGUF has no key for the scale of attention. Only the 27B model's does not follow from its heads."""
    width = header.settings["hidden_size"] // header.settings["num_attention_heads"]
    return {"query_pre_attn_scalar": width if header.layers == layers_of_27b else header.settings["head_dim"]}


FAMILY = Family(
    decoder=_decoder,
    defaults=DEFAULTS,
    gguf=GgufLayout(architecture="gemma2", keys=_KEYS, tensors=TENSORS, implied=implied_scale),
)
