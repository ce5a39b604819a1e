"""LFM2 and LFM2.5 have a gated short convolution in most layers, and attention in the others."""

from typing import Any

import attrs

from executor.models import operations as op
from executor.models.decoder import Decoder
from executor.models.families import llama
from executor.models.families.base import Family, GgufHeader, GgufLayout
from executor.models.families.config import changed, config_of, factor, layers_of_type, size, whole_numbers

_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 65536,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128000,
    "tie_word_embeddings": True,
    "rope_theta": 1e6,
    "norm_eps": 1e-5,
    "conv_bias": False,
    "conv_L_cache": 3,
    "full_attn_idxs": None,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
# Where a config has one of these keys, it stands for Llama's.
_SPELLINGS = {
    "norm_eps": "rms_norm_eps",
    "block_ff_dim": "intermediate_size",
    "tie_embedding": "tie_word_embeddings",
}
_RENAMED = {
    "input_layernorm": "operator_norm",
    "q_norm": "q_layernorm",
    "k_norm": "k_layernorm",
    "o_proj": "out_proj",
    "post_attention_layernorm": "ffn_norm",
    "mlp": "feed_forward",
    "gate_proj": "w1",
    "up_proj": "w3",
    "down_proj": "w2",
    "norm": "embedding_norm",
}
_KEYS = llama.KEYS | {"norm_eps": "attention.layer_norm_rms_epsilon", "conv_L_cache": "shortconv.l_cache"}
_TENSORS = llama.TENSORS | {
    "model.embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
}
_INPUT, _OUTPUT_GATE = 1, 2  # These are buffers.


@attrs.frozen(kw_only=True)
class _ConvolvingDecoder(Decoder):
    recurrent: set[int]  # These layers have a convolution in place of attention.

    def mixer(self, prefix: str, index: int, inputs: int) -> list[op.Operation]:
        if index not in self.recurrent:
            return super().mixer(prefix, index, inputs)
        module, config, hidden = f"{prefix}.conv", self.config, self.config.hidden_size
        return [
            # This gives [the input's gate | the output's gate | the input].
            *self.linear(module, inputs, **{"in": 3 * hidden}),
            op.Split(_INPUT, hidden),
            op.Split(_OUTPUT_GATE, hidden),
            op.Multiply(_INPUT),
            op.Convolve(index, self.weight(f"{module}.conv.weight", hidden, 1, size(config, "conv_L_cache"))),
            *([op.Bias((self.weight(f"{module}.conv.bias", hidden),))] if config.conv_bias else []),
            op.Multiply(_OUTPUT_GATE),
            *self.linear(module, hidden, out=hidden),
        ]


def _mlp_size(config: Any) -> int:
    inner: int = config.intermediate_size
    if not config.block_auto_adjust_ff_dim:
        return inner
    multiple = size(config, "block_multiple_of")
    return -(-int(factor(config, "block_ffn_dim_multiplier") * (2 * inner // 3)) // multiple) * multiple


def _decoder(config: Any) -> Decoder:
    settings = vars(config)
    respelled = {usual: settings[own] for own, usual in _SPELLINGS.items() if own in settings}
    config, attending = config_of(settings | respelled, _DEFAULTS), whole_numbers(config, "full_attn_idxs")
    return _ConvolvingDecoder(
        config=changed(config, intermediate_size=_mlp_size(config)),
        renamed=_RENAMED,
        biased=("in", "out") * config.conv_bias,
        head_norms=True,
        recurrent=layers_of_type(
            config, "conv", lambda layer: attending is not None and layer not in attending
        ),
    )


def _implied(header: GgufHeader) -> dict[str, Any]:
    """A layer without KV heads is a convolution."""
    kv_heads = header.for_each_layer("attention.head_count_kv")
    return {
        "num_key_value_heads": max(kv_heads),
        "full_attn_idxs": [layer for layer, count in enumerate(kv_heads) if count],
        "block_auto_adjust_ff_dim": False,
    }


FAMILY = Family(
    decoder=_decoder,
    defaults=_DEFAULTS,
    gguf=GgufLayout(architecture="lfm2", keys=_KEYS, tensors=_TENSORS, implied=_implied),
)
