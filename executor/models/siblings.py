"""These small models draft for their larger siblings, which have the same tokenizer."""

import re

_LARGER_SIBLINGS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": r"HuggingFaceTB/SmolLM2-(360M|1\.7B)-Instruct",
    "HuggingFaceTB/SmolLM2-135M": r"HuggingFaceTB/SmolLM2-(360M|1\.7B)",
    "Qwen/Qwen2.5-0.5B-Instruct": r"Qwen/Qwen2\.5-(3|7|14|32|72)B-Instruct",
    "Qwen/Qwen3-0.6B": r"Qwen/Qwen3-(4|8|14|32)B",
    "meta-llama/Llama-3.2-1B-Instruct": r"meta-llama/Llama-3\.[13]-(8|70)B-Instruct",
}


def small_sibling(model: str) -> str | None:
    """The hub ignores the letter case of an id, so this does too."""
    matches = (
        small for small, larger in _LARGER_SIBLINGS.items() if re.fullmatch(larger, model, re.IGNORECASE)
    )
    return next(matches, None)
