"""Each model family is a small module that says how it differs from Llama, in `config.json` and in GGUF."""

from collections.abc import Mapping
from typing import Any

from executor.models.decoder import Decoder
from executor.models.families import (
    gemma2,
    gemma3,
    gemma4,
    gemma4_unified,
    gpt_oss,
    granitemoe,
    lfm2,
    llama,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen3_next,
    smollm3,
)
from executor.models.families.base import Family
from executor.models.families.config import config_of, text_settings
from executor.models.operations import GeluGate
from phases.errors import InvalidInputError

# The keys are the values of `model_type`. The text model of a multimodal family adds "_text" to its key.
FAMILIES: Mapping[str, Family] = {
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_next": qwen3_next.FAMILY,
    "qwen3_5": qwen3_5.FAMILY,
    "qwen3_5_moe": qwen3_5_moe.FAMILY,
    "gemma2": gemma2.FAMILY,
    "gemma3": gemma3.FAMILY,
    "gemma4": gemma4.FAMILY,
    "gemma4_unified": gemma4_unified.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "lfm2": lfm2.FAMILY,
    "smollm3": smollm3.FAMILY,
}


def decoder_of(settings: Mapping[str, Any]) -> Decoder:
    """Return the text model that a `config.json` stands for."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or not (family := FAMILIES.get(model_type.removesuffix("_text"))):
        raise InvalidInputError(
            f"the architecture {model_type!r:.40} is not supported; these are: {', '.join(FAMILIES)}"
        )
    config = config_of(text_settings(settings), family.defaults)
    decoder = family.decoder(config)
    is_gelu = isinstance(decoder.gate, GeluGate)
    name, supported = ("hidden_activation", "gelu_pytorch_tanh") if is_gelu else ("hidden_act", "silu")
    if getattr(config, name) != supported:
        raise InvalidInputError(f"{name}={getattr(config, name)!r:.60} is not supported")
    return decoder
