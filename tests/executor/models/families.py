"""A small model of each family, as transformers builds and saves it."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.executor.tiny import CONFIG

SIZES = CONFIG | {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 128,
}
SIZES |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
DELTA_NETS = {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}  # fmt: skip
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1000.0, "factor": 3.0, "original_max_position_embeddings": 32}
GEMMA_4 = {
    "model_type": "gemma4_text", "sliding_window": 5, "global_head_dim": 128,
    "layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0,
}  # fmt: skip
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_key_value_heads": 2, "num_global_key_value_heads": 1}

# Every setting that a description reads is away from its default somewhere.
FAMILIES = {
    "llama-biased": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {"model_type": "qwen2", **WINDOW, "max_window_layers": 1, "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", **WINDOW, "max_window_layers": 1, "num_attention_heads": 4},
    "gemma2": {
        "model_type": "gemma2", "sliding_window": 5, "query_pre_attn_scalar": 20,
        "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0,
    },
    "granitemoe": {
        "model_type": "granitemoe", "num_local_experts": 6, "num_experts_per_tok": 3,
        "attention_multiplier": 0.2, "embedding_multiplier": 3.0, "residual_multiplier": 0.6,
        "logits_scaling": 0.7, "tie_word_embeddings": True,
    },
    "smollm3": {"model_type": "smollm3", **WINDOW, "no_rope_layers": [0, 1], "mlp_bias": True},
    "qwen3_moe": {"model_type": "qwen3_moe", **EXPERTS, "norm_topk_prob": True},
    "qwen3_moe-sparse": {
        "model_type": "qwen3_moe", **EXPERTS, **WINDOW, "attention_bias": True,
        "num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3],
    },
    "qwen3_5": {"model_type": "qwen3_5_text", **DELTA_NETS, "tie_word_embeddings": True},
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe_text", **DELTA_NETS, **SHARED_EXPERT, "rope_parameters": YARN,
        "linear_conv_kernel_dim": 3,
    },
    "qwen3_next": {
        "model_type": "qwen3_next", **DELTA_NETS, **SHARED_EXPERT, "norm_topk_prob": False,
        "mlp_only_layers": [1], "attention_bias": True, "partial_rotary_factor": 0.5,
    },
    "gemma3": {
        "model_type": "gemma3_text", "sliding_window": 5, "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 40, "rope_local_base_freq": 100.0, "rope_theta": 3000.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4-small": {
        **GEMMA_4, "num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
        "layer_types": ["sliding_attention", *["sliding_attention", "full_attention"] * 2],
        "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 61, "final_logit_softcapping": 30.0,
    },
    "gemma4-experts": {
        **GEMMA_4, **KEYS_AS_VALUES, "enable_moe_block": True, "num_experts": 6, "top_k_experts": 2,
        "moe_intermediate_size": 64,
    },
    "gemma4_unified": {**GEMMA_4, **KEYS_AS_VALUES, "model_type": "gemma4_unified_text"},
    "gpt_oss": {
        "model_type": "gpt_oss", "sliding_window": 5, "num_local_experts": 6, "num_experts_per_tok": 2,
        "intermediate_size": 96, "rope_parameters": YARN | {"truncate": False}, "swiglu_limit": 1.0,
        "swiglu_alpha": 1.3,
    },
    "lfm2": {
        "model_type": "lfm2", "num_hidden_layers": 3, "full_attn_idxs": [1], "conv_bias": True,
        "norm_eps": 1e-3, "block_ff_dim": 160, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.3,
    },
}  # fmt: skip
IDS = [(7 * n + 3) % 61 for n in range(40)]


def build(family, **changes):
    config = AutoConfig.for_model(**copy.deepcopy(SIZES | FAMILIES[family] | changes))
    return randomized(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))


def randomized(model):
    """Transformers starts norms at one and biases at zero, which would hide mistakes in both."""
    generator = torch.Generator().manual_seed(0)
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, parameter in [*model.eval().requires_grad_(False).named_parameters(), *scalars]:
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(("A_log", "sinks")):  # States must last for many tokens, and sinks weigh as several.
            values = noise + (-2.5 if name.endswith("A_log") else 1)
        elif name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            values = (parameter + noise / 4) / 8  # This family leaves the scale of attention to its norms.
        elif parameter.dim() == 1:
            values = noise / 4 + (0 if name.endswith(".bias") else parameter)
        else:
            values = noise / 4 if name.endswith("_bias") else noise * parameter.shape[-1] ** -0.5
        parameter.copy_(values.bfloat16())
    return model


def their_logits(model):
    return model(torch.tensor([IDS])).logits[0]


def row_errors(logits, expected):
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(torch.inf)
