"""Gemma 2 has alternating windows, soft caps, GELU and a norm after each branch."""

from collections.abc import Mapping
from typing import Any

from executor.models.decoder import Decoder
from executor.models.families import llama
from executor.models.families.base import Family, GgufLayout
from executor.models.families.config import ATTENTION, factor, windows
from executor.models.operations import GeluGate
from phases.errors import InvalidInputError

_DEFAULTS = llama.DEFAULTS | {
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
_TENSORS = llama.TENSORS | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_LAYERS_OF_27B = 46


def _decoder(config: Any) -> Decoder:
    if config.use_bidirectional_attention:
        raise InvalidInputError("use_bidirectional_attention is not supported")
    return Decoder(
        config=config,
        biased=ATTENTION * config.attention_bias,
        windows=windows(config, lambda layer: layer % 2 == 0),
        attention_scale=factor(config, "query_pre_attn_scalar") ** -0.5,
        attention_cap=_cap(config, "attn_logit_softcapping"),
        gate=GeluGate(),
        norm_offset=1.0,
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=_cap(config, "final_logit_softcapping"),
    )


def _cap(config: Any, name: str) -> float | None:
    return None if getattr(config, name) is None else factor(config, name)


def _implied(settings: Mapping[str, Any]) -> dict[str, Any]:
    """GGUF has no key for the scale of attention. Only the 27B model's does not follow from its heads."""
    width = settings["hidden_size"] // settings["num_attention_heads"]
    is_27b = settings["num_hidden_layers"] == _LAYERS_OF_27B
    return {"query_pre_attn_scalar": width if is_27b else settings["head_dim"]}


FAMILY = Family(
    decoder=_decoder,
    defaults=_DEFAULTS,
    gguf=GgufLayout(architecture="gemma2", keys=_KEYS, tensors=_TENSORS, implied=_implied),
)
