"""This module completes and checks a `config.json`.

Transformers' class for each family would do that too, but importing one takes as long as importing torch.
"""

import types
from collections.abc import Callable, Mapping
from typing import Any

from executor.models.files import section
from phases.errors import InvalidInputError
from phases.host.validation import real_number, whole_number

MAX_LAYERS = MAX_HEADS = 1024
MAX_EXPERTS = 1 << 16  # This counts all layers together.
MAX_HEAD_DIM = 1 << 16

ATTENTION, MLP = ("q", "k", "v", "o"), ("gate", "up", "down")
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings")
_OF_WHOLE_MODEL = ("tie_word_embeddings", "eos_token_id", "quantization_config")


def text_settings(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """A multimodal model nests its text model's settings, but has the last word on a few."""
    if not (nested := section(settings, "text_config")):
        return settings
    return {**nested, **{name: settings[name] for name in _OF_WHOLE_MODEL if settings.get(name) is not None}}


def config_of(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> Any:
    values = {**defaults, **settings}
    whole_number("num_hidden_layers", values["num_hidden_layers"], 1, MAX_LAYERS)
    for name in _SIZES:
        whole_number(name, values[name], 1)
    for name, default in defaults.items():
        if isinstance(default, bool) and not isinstance(values[name], bool):
            raise InvalidInputError(f"{name} must be true or false, not {values[name]!r:.40}")
    real_number("rms_norm_eps", values["rms_norm_eps"], 0, 1e9)

    heads = whole_number("num_attention_heads", values["num_attention_heads"], 1, MAX_HEADS)
    for name, derived in (("num_key_value_heads", heads), ("head_dim", values["hidden_size"] // heads)):
        if values.get(name) is None:
            values[name] = derived
    if (
        heads % whole_number("num_key_value_heads", values["num_key_value_heads"], 1)
        or whole_number("head_dim", values["head_dim"], 1, MAX_HEAD_DIM) % 2
    ):
        raise InvalidInputError("num_key_value_heads must divide num_attention_heads, and head_dim be even")
    return types.SimpleNamespace(**values)


def changed(config: Any, **changes: Any) -> Any:
    return types.SimpleNamespace(**vars(config) | changes)


def layers_of_type(config: Any, kind: str, usual: Callable[[int], bool]) -> set[int]:
    """The other layers have full attention. `usual` picks the layers, unless `layer_types` does."""
    layers, known = range(config.num_hidden_layers), (kind, "full_attention")
    if not (listed := getattr(config, "layer_types", None)):
        return set(filter(usual, layers))
    if not isinstance(listed, list) or len(listed) != len(layers) or not all(t in known for t in listed):
        raise InvalidInputError(f"layer_types must give each layer {' or '.join(known)}, not {listed!r:.80}")
    return {layer for layer in layers if listed[layer] == kind}


def all_but_every(config: Any, name: str) -> Callable[[int], bool]:
    """The setting is the length of a run of layers, whose last one differs."""
    period = size(config, name)
    return lambda layer: (layer + 1) % period != 0


def windows(config: Any, slides: Callable[[int], bool], *, enabled: bool = True) -> list[int | None]:
    """Return each layer's window. `slides` says which layers have one, unless `layer_types` does."""
    window = size(config, "sliding_window") if enabled and config.sliding_window is not None else None
    sliding = layers_of_type(config, "sliding_attention", slides)
    return [window if layer in sliding else None for layer in range(config.num_hidden_layers)]


def expert_counts(config: Any, name: str, top_k: str = "num_experts_per_tok") -> dict[str, Any]:
    count = size(config, name, MAX_EXPERTS // config.num_hidden_layers)
    return {"count": count, "top_k": size(config, top_k, count)}


def size(config: Any, name: str, high: int | None = None) -> int:
    return whole_number(name, getattr(config, name), 1, high)


def factor(config: Any, name: str) -> float:
    return real_number(name, getattr(config, name), 1e-9, 1e9)


def optional_factor(config: Any, name: str) -> float | None:
    return None if getattr(config, name) is None else factor(config, name)


def whole_numbers(config: Any, name: str) -> list[int] | None:
    if (listed := getattr(config, name)) is None:
        return None
    if not isinstance(listed, list):
        raise InvalidInputError(f"{name} must be a list, not {listed!r:.40}")
    return [whole_number(f"each of {name}", number, 0) for number in listed]
