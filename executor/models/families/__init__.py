"""Each model family is a small module that says how it differs from Llama, in `config.json` and in GGUF."""

from collections.abc import Mapping
from typing import Any

from executor.models.decoder import Decoder
from executor.models.families import gemma2, granitemoe, llama, mistral, qwen2, qwen3, qwen3_moe, smollm3
from executor.models.families.base import Family
from executor.models.families.config import config_of
from executor.models.operations import GeluGate
from phases.errors import InvalidInputError

# The keys are the values of `model_type`.
FAMILIES: Mapping[str, Family] = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "gemma2": gemma2.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "smollm3": smollm3.FAMILY,
}


def decoder_of(settings: Mapping[str, Any]) -> Decoder:
    """Return the model that a `config.json` stands for."""
    if not isinstance(family := settings.get("model_type"), str) or family not in FAMILIES:
        raise InvalidInputError(
            f"the architecture {family!r:.40} is not supported; these are: {', '.join(FAMILIES)}"
        )
    config = config_of(settings, FAMILIES[family].defaults)
    decoder = FAMILIES[family].decoder(config)
    is_gelu = isinstance(decoder.gate, GeluGate)
    name, supported = ("hidden_activation", "gelu_pytorch_tanh") if is_gelu else ("hidden_act", "silu")
    if getattr(config, name) != supported:
        raise InvalidInputError(f"{name}={getattr(config, name)!r:.60} is not supported")
    return decoder
