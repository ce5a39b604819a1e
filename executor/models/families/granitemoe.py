"""Granite-MoE has experts, and multipliers on the embedding, attention, branches and logits."""

from typing import Any

from executor.models.decoder import Decoder, Experts
from executor.models.families import llama
from executor.models.families.base import Family, GgufLayout
from executor.models.families.config import ATTENTION, expert_counts, factor

_DEFAULTS = llama.DEFAULTS | {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}
_KEYS = {
    **llama.KEYS,
    **llama.EXPERT_KEYS,
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
_EXPERTS, _ROUTER = "block_sparse_moe.experts", "block_sparse_moe.router.layer"
_STACKS = "block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"
_TENSORS = llama.TENSORS | llama.expert_tensors(_EXPERTS, _ROUTER)


def _decoder(config: Any) -> Decoder:
    return Decoder(
        config=config,
        biased=ATTENTION * config.attention_bias,
        attention_scale=factor(config, "attention_multiplier"),
        embedding_scale=factor(config, "embedding_multiplier"),
        branch_scale=factor(config, "residual_multiplier"),
        logit_scale=1 / factor(config, "logits_scaling"),
        experts=Experts(
            **expert_counts(config, "num_local_experts"),
            inner=config.intermediate_size,
            layers=range(config.num_hidden_layers),
            module=_EXPERTS,
            router=_ROUTER,
            stacks=_STACKS,
        ),
    )


FAMILY = Family(
    decoder=_decoder,
    defaults=_DEFAULTS,
    gguf=GgufLayout(architecture="granitemoe", keys=_KEYS, tensors=_TENSORS, interleaves_rope=True),
    saved_names={
        f"{_EXPERTS}.gate_up_proj": _STACKS[0],
        f"{_EXPERTS}.down_proj": _STACKS[1],
        "block_sparse_moe.router.weight": f"{_ROUTER}.weight",
    },
)
