"""The Llama family."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from executor.models.description import (
    AddNorm,
    Attend,
    Description,
    Embed,
    KeepWanted,
    Linear,
    Operation,
    SiluGate,
    Weight,
)
from phases.errors import InvalidInputError
from phases.reports import AttentionSettings
from phases.validation import whole_number

MAX_LAYERS = 1024

# Settings that change the computation, and the one value of each that the description below has.
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "quantization_config": None}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)


def describe(settings: Mapping[str, Any]) -> Description:
    """The model that a `config.json` stands for."""
    config = checked_config(settings)
    table = Weight("model.embed_tokens.weight", (config.vocab_size, config.hidden_size))
    head = table if config.tie_word_embeddings else Weight("lm_head.weight", table.shape)
    operations: list[Operation] = [Embed(table)]
    for index in range(config.num_hidden_layers):
        prefix = f"model.layers.{index}"
        operations += [norm(config, f"{prefix}.input_layernorm"), *layer(config, prefix, index)]
    return description(config, [*operations, norm(config, "model.norm")], head)


def norm(config: Any, name: str) -> AddNorm:
    return AddNorm(Weight(f"{name}.weight", (config.hidden_size,)), config.rms_norm_eps)


def layer(config: Any, prefix: str, index: int, input_size: int | None = None) -> list[Operation]:
    """A decoder layer, from after its first norm."""
    hidden, inner, head_dim = config.hidden_size, config.intermediate_size, config.head_dim
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim

    def linear(module: str, inputs: int, **outputs: int) -> Linear:
        return Linear(
            tuple(Weight(f"{prefix}.{module}.{n}_proj.weight", (size, inputs)) for n, size in outputs.items())
        )

    return [
        linear("self_attn", input_size or hidden, q=queries, k=keys, v=keys),
        Attend(index, AttentionSettings(scale=head_dim**-0.5)),
        linear("self_attn", queries, o=hidden),
        norm(config, f"{prefix}.post_attention_layernorm"),
        linear("mlp", hidden, gate=inner, up=inner),
        SiluGate(),
        linear("mlp", inner, down=hidden),
    ]


def description(config: Any, body: Sequence[Operation], output_head: Weight) -> Description:
    return Description(
        operations=(*body, KeepWanted(), Linear((output_head,))),
        vocab_size=output_head.shape[0],
        max_context=config.max_position_embeddings,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        rope_frequencies=_rope_frequencies(config),
    )


def checked_config(settings: Mapping[str, Any]) -> Any:
    if (family := settings.get("model_type")) != "llama":
        raise InvalidInputError(f"the architecture {family!r} is not supported; 'llama' is")
    for name, supported in _FIXED.items():
        if settings.get(name, supported) != supported:
            raise InvalidInputError(f"{name}={settings[name]!r:.60} is not supported")
    try:
        config: Any = LlamaConfig.from_dict(dict(settings))
    except Exception as error:  # Its validators raise many types.
        raise InvalidInputError(f"the model's config is not valid: {' '.join(str(error).split())}") from error
    whole_number("num_hidden_layers", config.num_hidden_layers, 1, MAX_LAYERS)
    for name in _SIZES:
        whole_number(name, getattr(config, name), 1)
    if config.num_attention_heads % config.num_key_value_heads or config.head_dim % 2:
        raise InvalidInputError("num_key_value_heads must divide num_attention_heads, and head_dim be even")
    return config


def _rope_frequencies(config: Any) -> tuple[float, ...]:
    kind = config.rope_parameters["rope_type"]
    if kind == "default":
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
        frequencies = 1.0 / config.rope_parameters["rope_theta"] ** exponents
    elif kind in ("llama3", "linear"):
        frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config)
    else:
        raise InvalidInputError(f"rope scaling {kind!r} is not supported; 'llama3' and 'linear' are")
    return tuple(frequencies.tolist())
