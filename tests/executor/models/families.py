"""A small model of each family, as transformers builds and saves it."""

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
}  # fmt: skip
IDS = [(7 * n + 3) % 61 for n in range(40)]


def build(family, **changes):
    """Transformers starts norms at one and biases at zero, which would hide mistakes in both."""
    config = AutoConfig.for_model(**SIZES | FAMILIES[family] | changes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        values = parameter + noise / 4 if parameter.dim() == 1 else noise * parameter.shape[-1] ** -0.5
        parameter.copy_(values.bfloat16())
    return model


def their_logits(model):
    return model(torch.tensor([IDS])).logits[0]


def row_errors(logits, expected):
    return ((logits - expected).norm(dim=1) / expected.norm(dim=1)).nan_to_num(torch.inf)
