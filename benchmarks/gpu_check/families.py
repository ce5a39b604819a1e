"""Each family has a small random model with its published head sizes."""

import functools
from collections.abc import Callable, Mapping

import attrs
from torch import Tensor

from benchmarks.gpu_check.rig import Rig, Settings
from executor import Checkpoint, Head
from executor.models.families import FAMILIES
from executor.models.weights import Stored, Weight, WeightSource, as_floats

SIZES: Settings = {
    "vocab_size": 128256, "max_position_embeddings": 131072, "hidden_size": 1024, "intermediate_size": 512,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64,
}  # fmt: skip
_DELTA_NETS = {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 256, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    "linear_key_head_dim": 128, "linear_value_head_dim": 128,
}  # fmt: skip
_WINDOWS = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA_4 = {**_WINDOWS, "head_dim": 256, "global_head_dim": 512, "hidden_size_per_layer_input": 0}
# Every row takes every expert, so that rounding cannot change the routing.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 128}

# A family that is not listed here runs with its own defaults.
_DIFFERENCES: Mapping[str, Settings] = {
    "mistral": {"sliding_window": 7},
    "qwen3_moe": _EXPERTS,
    "qwen3_next": {**_DELTA_NETS, **_SHARED_EXPERT},
    "qwen3_5": {**_DELTA_NETS, "mtp_num_hidden_layers": 1},
    # FlashInfer has no kernel for these heads, so torch's operations serve every phase.
    "qwen3_5_moe": {**_DELTA_NETS, **_SHARED_EXPERT, "linear_key_head_dim": 64},
    "gemma2": {**_WINDOWS, "final_logit_softcapping": 3.0},
    "gemma3": {**_WINDOWS, "head_dim": 256},
    "gemma4": {
        **_GEMMA_4, "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": SIZES["vocab_size"],
    },
    "gemma4 with experts": {
        **_GEMMA_4, "attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True,
        "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 128,
    },
    "gemma4_unified": _GEMMA_4,
    "gpt_oss": {**_WINDOWS, **_LOCAL_EXPERTS},
    "granitemoe": {**_LOCAL_EXPERTS, "attention_multiplier": 0.125},
    "lfm2": {"full_attn_idxs": [1]},
    "smollm3": {"no_rope_layers": [0, 1]},
}  # fmt: skip
NAMES = tuple(dict.fromkeys([*FAMILIES, *_DIFFERENCES]))


def settings(name: str) -> Settings:
    return {**SIZES, "model_type": name.split()[0], **_DIFFERENCES.get(name, {})}


def model(rig: Rig, name: str, seed: int = 0) -> Checkpoint:
    drawn = rig.model(settings(name), seed)
    return attrs.evolve(
        drawn, open_weights=functools.partial(_Tempered, drawn.open_weights, "gemma4" in name)
    )


def tempered_head(head: Head) -> Head:
    """Temper a head of Gemma 4's layers."""

    def tensors() -> dict[str, Tensor]:
        return {name: _tempered(name, values, True) for name, values in head.open_tensors().items()}

    return attrs.evolve(head, open_tensors=tensors)


def _tempered(name: str, values: Tensor, norms_scale_attention: bool) -> Tensor:
    """Random vectors lie near 1. There states would forget at once, biases would drown the attention, and
    Gemma 4's attention would hang on rounding.
    """
    if norms_scale_attention and name.endswith("q_norm.weight"):
        return values / 16
    if name.endswith("bias"):
        return values - 1
    return values - 4 if name.endswith("A_log") else values


@attrs.frozen
class _Tempered:
    open_random: Callable[[], WeightSource]
    norms_scale_attention: bool

    def read(self, weight: Weight) -> Stored:
        return _tempered(weight.name, as_floats(self.open_random().read(weight)), self.norms_scale_attention)
