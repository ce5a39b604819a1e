"""Small random models have the head sizes of today's families, and between them every newer operation."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs

from benchmarks.gpu_check import models
from executor import Checkpoint
from executor.models.weights import Stored, Weight, WeightSource, as_floats

_SIZES = {**models.FAMILIES["Qwen3"], "num_attention_heads": 4, "num_key_value_heads": 2}
_DELTA_NETS = {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 256, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}  # fmt: skip
_GEMMA_4 = {
    "model_type": "gemma4_text", "sliding_window": 7, "head_dim": 256, "global_head_dim": 512,
    "layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0,
}  # fmt: skip

# Every row takes every expert, so that rounding cannot change the routing.
CONFIGS: Mapping[str, Mapping[str, Any]] = {
    "Qwen3.5": {"model_type": "qwen3_5_text", **_DELTA_NETS},
    # FlashInfer has no kernel for these heads, so torch's operations serve every phase.
    "Qwen3.5 with experts": {
        "model_type": "qwen3_5_moe_text", **_DELTA_NETS, "linear_key_head_dim": 64, "num_experts": 4,
        "num_experts_per_tok": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128,
    },
    "Gemma 4 with shared KV": {
        **_GEMMA_4, "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": _SIZES["vocab_size"],
    },
    "Gemma 4 with experts": {
        **_GEMMA_4, "attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True,
        "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 128,
    },
    "gpt-oss": {
        "model_type": "gpt_oss", "sliding_window": 7, "num_local_experts": 4, "num_experts_per_tok": 4,
    },
    "LFM2": {"model_type": "lfm2", "full_attn_idxs": [1]},
}  # fmt: skip


def family_model(name: str) -> Checkpoint:
    model = models.random_model({**_SIZES, **CONFIGS[name]})
    return attrs.evolve(model, open_weights=functools.partial(_Tempered, model.open_weights, "Gemma" in name))


@attrs.frozen
class _Tempered:
    """Random vectors lie near 1. There states would forget at once, biases would drown the attention, and
    Gemma 4's attention would hang on rounding.
    """

    open_random: Callable[[], WeightSource]
    norms_scale_attention: bool

    def read(self, weight: Weight) -> Stored:
        values = as_floats(self.open_random().read(weight))
        if self.norms_scale_attention and weight.name.endswith("q_norm.weight"):
            return values / 16
        if weight.name.endswith("bias"):
            return values - 1
        return values - 4 if weight.name.endswith("A_log") else values
