"""Qwen2 has biases on queries, keys and values, and may have windows in its later layers."""

from typing import Any

from executor.models.decoder import Decoder
from executor.models.families import llama
from executor.models.families.base import Family, GgufLayout
from executor.models.families.config import windows
from phases.host.validation import whole_number

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def later_windows(config: Any) -> list[int | None]:
    first = whole_number("max_window_layers", config.max_window_layers, 0)
    return windows(config, lambda layer: layer >= first, enabled=config.use_sliding_window)


def _decoder(config: Any) -> Decoder:
    return Decoder(config=config, biased=("q", "k", "v"), windows=later_windows(config))


FAMILY = Family(
    decoder=_decoder,
    defaults=DEFAULTS,
    gguf=GgufLayout(architecture="qwen2", keys=llama.KEYS, tensors=llama.TENSORS),
)
