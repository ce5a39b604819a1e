"""This is Qwen3 with experts, in all layers or some."""

from typing import Any

from executor.models.decoder import Decoder, Experts
from executor.models.families import llama, qwen2, qwen3
from executor.models.families.base import Family, GgufLayout
from executor.models.families.config import ATTENTION, expert_counts, whole_numbers, windows
from phases.host.validation import whole_number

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
_KEYS = llama.KEYS | {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_TENSORS = qwen3.TENSORS | {
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}


def _decoder(config: Any) -> Decoder:
    step = whole_number("decoder_sparse_step", config.decoder_sparse_step, 1)
    dense = whole_numbers(config, "mlp_only_layers") or []
    # Transformers reads either name, and saves the longer one.
    count = "num_local_experts" if hasattr(config, "num_local_experts") else "num_experts"
    return Decoder(
        config=config,
        biased=ATTENTION * config.attention_bias,
        head_norms=True,
        windows=windows(config, lambda layer: True, enabled=config.use_sliding_window),
        experts=Experts(
            **expert_counts(config, count),
            inner=whole_number("moe_intermediate_size", config.moe_intermediate_size, 1),
            normalized=config.norm_topk_prob,
            layers=set(range(step - 1, config.num_hidden_layers, step)).difference(dense),
            module="mlp",
            router="gate",
            stacks=("experts.gate_up_proj", "experts.down_proj"),
        ),
    )


FAMILY = Family(
    decoder=_decoder,
    defaults=_DEFAULTS,
    gguf=GgufLayout(
        architecture="qwen3moe", keys=_KEYS, tensors=_TENSORS, implied=lambda _: {"norm_topk_prob": True}
    ),
)
