"""Mistral has a sliding window. Its GGUF files have Llama's architecture, and no window."""

from typing import Any

from executor.models.decoder import Decoder
from executor.models.families import llama
from executor.models.families.base import Family
from executor.models.families.config import windows

_DEFAULTS = llama.DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
}


def _decoder(config: Any) -> Decoder:
    return Decoder(config=config, windows=windows(config, lambda layer: True))


FAMILY = Family(decoder=_decoder, defaults=_DEFAULTS)
