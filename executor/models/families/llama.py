"""Llama, from which the other families take what they do not change."""

from typing import Any

from executor.models.decoder import Decoder
from executor.models.families.base import Family, GgufLayout
from executor.models.families.config import ATTENTION, MLP

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}
KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
TENSORS = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
EXPERT_KEYS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}


def expert_tensors(module: str, router: str) -> dict[str, str]:
    stacks = {f"{module}.{name}_proj": f"ffn_{name}_exps" for name in MLP}
    return {router: "ffn_gate_inp", **stacks}


def decoder(config: Any) -> Decoder:
    return Decoder(config=config, biased=ATTENTION * config.attention_bias + MLP * config.mlp_bias)


FAMILY = Family(
    decoder=decoder,
    defaults=DEFAULTS,
    gguf=GgufLayout(architecture="llama", keys=KEYS, tensors=TENSORS, interleaves_rope=True),
)
