"""Each model family is a function that says how its decoder differs from Llama's."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
from transformers import AutoConfig

from executor.models.decoder import Decoder, Experts
from executor.models.operations import GeluGate
from phases.errors import InvalidInputError
from phases.host.validation import real_number, whole_number

MAX_LAYERS = 1024
MAX_EXPERTS = 1 << 16  # This counts all layers together.

_ATTENTION, _MLP = ("q", "k", "v", "o"), ("gate", "up", "down")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")


def _llama(config: Any) -> Decoder:
    return Decoder(config=config, biased=_ATTENTION * config.attention_bias + _MLP * config.mlp_bias)


def _mistral(config: Any) -> Decoder:
    return Decoder(config=config, windows=_windows(config))


def _qwen2(config: Any) -> Decoder:
    return Decoder(config=config, biased=("q", "k", "v"), windows=_windows(config))


def _qwen3(config: Any) -> Decoder:
    biased = _ATTENTION * config.attention_bias
    return Decoder(config=config, biased=biased, head_norms=True, windows=_windows(config))


def _qwen3_moe(config: Any) -> Decoder:
    step = whole_number("decoder_sparse_step", config.decoder_sparse_step, 1)
    experts = Experts(
        **_expert_counts(config, "num_experts"),
        inner=whole_number("moe_intermediate_size", config.moe_intermediate_size, 1),
        normalized=config.norm_topk_prob,
        layers=set(range(step - 1, config.num_hidden_layers, step)).difference(config.mlp_only_layers),
        module="mlp",
        router="gate",
        stacks=("experts.gate_up_proj", "experts.down_proj"),
    )
    return attrs.evolve(_qwen3(config), experts=experts)


def _gemma2(config: Any) -> Decoder:
    if config.use_bidirectional_attention:
        raise InvalidInputError("use_bidirectional_attention is not supported")
    return Decoder(
        config=config,
        biased=_ATTENTION * config.attention_bias,
        windows=_windows(config),
        attention_scale=_factor(config, "query_pre_attn_scalar") ** -0.5,
        attention_cap=_cap(config, "attn_logit_softcapping"),
        gate=GeluGate(),
        norm_offset=1.0,
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=_cap(config, "final_logit_softcapping"),
    )


def _granite_moe(config: Any) -> Decoder:
    return Decoder(
        config=config,
        biased=_ATTENTION * config.attention_bias,
        attention_scale=_factor(config, "attention_multiplier"),
        embedding_scale=_factor(config, "embedding_multiplier"),
        branch_scale=_factor(config, "residual_multiplier"),
        logit_scale=1 / _factor(config, "logits_scaling"),
        experts=Experts(
            **_expert_counts(config, "num_local_experts"),
            inner=config.intermediate_size,
            normalized=True,
            layers=range(config.num_hidden_layers),
            module="block_sparse_moe",
            router="router.layer",
            stacks=("input_linear.weight", "output_linear.weight"),
        ),
    )


FAMILIES: Mapping[str, Callable[[Any], Decoder]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "gemma2": _gemma2,
    "granitemoe": _granite_moe,
}


def decoder_of(settings: Mapping[str, Any]) -> Decoder:
    """Return the model that a `config.json` stands for."""
    if not isinstance(family := settings.get("model_type"), str) or family not in FAMILIES:
        raise InvalidInputError(
            f"the architecture {family!r:.40} is not supported; these are: {', '.join(FAMILIES)}"
        )
    # This comes first, since transformers makes a list of this length.
    whole_number("num_hidden_layers", settings.get("num_hidden_layers", 1), 1, MAX_LAYERS)
    try:
        config: Any = AutoConfig.for_model(**settings)
    except Exception as error:  # Its validators raise many types.
        raise InvalidInputError(f"the model's config is not valid: {' '.join(str(error).split())}") from error
    for name in (*_SIZES, "max_position_embeddings"):
        whole_number(name, getattr(config, name), 1)
    if getattr(config, "head_dim", None) is None:
        config.head_dim = config.hidden_size // config.num_attention_heads
    if (
        config.num_attention_heads % config.num_key_value_heads
        or whole_number("head_dim", config.head_dim, 1) % 2
    ):
        raise InvalidInputError("num_key_value_heads must divide num_attention_heads, and head_dim be even")

    decoder = FAMILIES[family](config)
    is_gelu = isinstance(decoder.gate, GeluGate)
    name, supported = ("hidden_activation", "gelu_pytorch_tanh") if is_gelu else ("hidden_act", "silu")
    if getattr(config, name) != supported:
        raise InvalidInputError(f"{name}={getattr(config, name)!r:.60} is not supported")
    return decoder


def _windows(config: Any) -> list[int | None]:
    window = (
        None if config.sliding_window is None else whole_number("sliding_window", config.sliding_window, 1)
    )
    by_type = {"sliding_attention": window, "full_attention": None}
    types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    if len(types) != config.num_hidden_layers or not all(str(kind) in by_type for kind in types):
        raise InvalidInputError(f"layer_types must give each layer {' or '.join(by_type)}, not {types!r:.80}")
    return [by_type[kind] for kind in types]


def _expert_counts(config: Any, name: str) -> dict[str, Any]:
    count = whole_number(name, getattr(config, name), 1, MAX_EXPERTS // config.num_hidden_layers)
    return {
        "count": count,
        "top_k": whole_number("num_experts_per_tok", config.num_experts_per_tok, 1, count),
    }


def _factor(config: Any, name: str) -> float:
    return real_number(name, getattr(config, name), 1e-9, 1e9)


def _cap(config: Any, name: str) -> float | None:
    return None if getattr(config, name) is None else _factor(config, name)
