"""These small models draft for their larger siblings, which have the same tokenizer."""

import re
from collections.abc import Mapping
from typing import Any

from executor.models.description import Description

_LARGER_SIBLINGS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": r"HuggingFaceTB/SmolLM2-(360M|1\.7B)-Instruct",
    "HuggingFaceTB/SmolLM2-135M": r"HuggingFaceTB/SmolLM2-(360M|1\.7B)",
    "Qwen/Qwen2.5-0.5B-Instruct": r"Qwen/Qwen2\.5-(3|7|14|32|72)B-Instruct",
    "Qwen/Qwen3-0.6B": r"Qwen/Qwen3-(4|8|14|32)B",
    "meta-llama/Llama-3.2-1B-Instruct": r"meta-llama/Llama-3\.[13]-(8|70)B-Instruct",
}
# The keys are the vocabulary's size, the hidden size and the layers.
_BY_SIZES = {(49152, 960, 32): "SmolLM2-360M", (49152, 2048, 24): "SmolLM2-1.7B"}


def small_sibling(model: str) -> str | None:
    """The hub ignores the letter case of an id, so this does too."""
    matches = (
        small for small, larger in _LARGER_SIBLINGS.items() if re.fullmatch(larger, model, re.IGNORECASE)
    )
    return next(matches, None)


def origin_of(metadata: Mapping[str, Any], description: Description) -> str | None:
    """Return the hub id of the model with a known sibling that a GGUF file seems to be made from.

    The converter takes the name from a folder or a training run, so known sizes come first.
    A file can only point at a sibling of this module, and a wrong one costs speed alone.
    """
    if name := _BY_SIZES.get((description.vocab_size, description.hidden_size, description.layers)):
        name += "-Instruct" * ("tokenizer.chat_template" in metadata)
    else:
        name = str(metadata.get("general.name")).replace(" ", "-").removeprefix("Meta-")
    ids = (f"{small.partition('/')[0]}/{name}" for small in _LARGER_SIBLINGS)
    return next(filter(small_sibling, ids), None)
