"""This is Qwen3 with experts, in all layers or some."""

from typing import Any

from executor.models.decoder import Decoder, Experts
from executor.models.families import llama, qwen2, qwen3
from executor.models.families.base import Family, GgufLayout
from executor.models.families.config import ATTENTION, expert_counts, size, whole_numbers, windows

_DEFAULTS = qwen2.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
KEYS = llama.KEYS | llama.EXPERT_KEYS | {"moe_intermediate_size": "expert_feed_forward_length"}
TENSORS = qwen3.TENSORS | llama.expert_tensors("mlp.experts", "mlp.gate")


def experts(config: Any) -> Experts:
    step, dense = size(config, "decoder_sparse_step"), whole_numbers(config, "mlp_only_layers") or []
    # Transformers reads either name, and saves the longer one.
    count = "num_local_experts" if hasattr(config, "num_local_experts") else "num_experts"
    return Experts(
        **expert_counts(config, count),
        inner=size(config, "moe_intermediate_size"),
        normalized=config.norm_topk_prob,
        layers=set(range(step - 1, config.num_hidden_layers, step)).difference(dense),
    )


def _decoder(config: Any) -> Decoder:
    return Decoder(
        config=config,
        biased=ATTENTION * config.attention_bias,
        head_norms=True,
        windows=windows(config, lambda layer: True, enabled=config.use_sliding_window),
        experts=experts(config),
    )


FAMILY = Family(
    decoder=_decoder,
    defaults=_DEFAULTS,
    gguf=GgufLayout(
        architecture="qwen3moe", keys=KEYS, tensors=TENSORS, implied=lambda _: {"norm_topk_prob": True}
    ),
)
