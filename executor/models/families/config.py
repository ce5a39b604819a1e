"""This module completes and checks a `config.json`.

Transformers' class for each family would do that too, but importing one takes as long as importing torch.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers.configuration_utils import PreTrainedConfig

from phases.errors import InvalidInputError
from phases.host.validation import real_number, whole_number

MAX_LAYERS = 1024
MAX_EXPERTS = 1 << 16  # This counts all layers together.
MAX_HEAD_DIM = 1 << 16

ATTENTION, MLP = ("q", "k", "v", "o"), ("gate", "up", "down")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "max_position_embeddings")


@strict
class _Config(PreTrainedConfig):
    """With these fields, the base class reads and checks every spelling of the rope settings."""

    rope_parameters: dict | None = None  # type: ignore[type-arg]
    max_position_embeddings: int = 0


def config_of(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> Any:
    values = {**defaults, **settings}
    whole_number("num_hidden_layers", values["num_hidden_layers"], 1, MAX_LAYERS)
    for name in _SIZES:
        whole_number(name, values[name], 1)
    for name, default in defaults.items():
        if isinstance(default, bool) and not isinstance(values[name], bool):
            raise InvalidInputError(f"{name} must be true or false, not {values[name]!r:.40}")
    real_number("rms_norm_eps", values["rms_norm_eps"], 0, 1e9)

    heads = values["num_attention_heads"]
    for name, derived in (("num_key_value_heads", heads), ("head_dim", values["hidden_size"] // heads)):
        if values.get(name) is None:
            values[name] = derived
    if (
        heads % whole_number("num_key_value_heads", values["num_key_value_heads"], 1)
        or whole_number("head_dim", values["head_dim"], 1, MAX_HEAD_DIM) % 2
    ):
        raise InvalidInputError("num_key_value_heads must divide num_attention_heads, and head_dim be even")
    try:
        config: Any = _Config(**copy.deepcopy(values))  # It writes into the nested objects.
    except Exception as error:  # Its validators raise many types.
        raise InvalidInputError(f"the model's config is not valid: {' '.join(str(error).split())}") from error
    real_number("rope_theta", config.rope_parameters.get("rope_theta"), 0, 1e30, above=True)
    return config


def windows(config: Any, slides: Callable[[int], bool], *, enabled: bool = True) -> list[int | None]:
    """Return each layer's window. `slides` says which layers have one, unless `layer_types` does."""
    window, layers = config.sliding_window if enabled else None, range(config.num_hidden_layers)
    window = None if window is None else whole_number("sliding_window", window, 1)
    if not (types := getattr(config, "layer_types", None)):
        return [window if slides(layer) else None for layer in layers]
    by_type = {"sliding_attention": window, "full_attention": None}
    if len(types) != len(layers) or not all(str(kind) in by_type for kind in types):
        raise InvalidInputError(f"layer_types must give each layer {' or '.join(by_type)}, not {types!r:.80}")
    return [by_type[kind] for kind in types]


def expert_counts(config: Any, name: str) -> dict[str, Any]:
    count = whole_number(name, getattr(config, name), 1, MAX_EXPERTS // config.num_hidden_layers)
    return {
        "count": count,
        "top_k": whole_number("num_experts_per_tok", config.num_experts_per_tok, 1, count),
    }


def factor(config: Any, name: str) -> float:
    return real_number(name, getattr(config, name), 1e-9, 1e9)


def whole_numbers(config: Any, name: str) -> list[int] | None:
    if (listed := getattr(config, name)) is None:
        return None
    if not isinstance(listed, list):
        raise InvalidInputError(f"{name} must be a list, not {listed!r:.40}")
    return [whole_number(f"each of {name}", number, 0) for number in listed]
