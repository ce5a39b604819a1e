"""A checkpoint's authors recommend sampling options, which a server or a chat starts from."""

import logging
from collections.abc import Mapping
from typing import Any

from phases import InvalidInputError, SamplingParams

# Each option has this key in generation_config.json, and this one in a GGUF file. vLLM reads the same.
_KEYS = {
    "temperature": ("temperature", "general.sampling.temp"),
    "top_k": ("top_k", "general.sampling.top_k"),
    "top_p": ("top_p", "general.sampling.top_p"),
    "min_p": ("min_p", "general.sampling.min_p"),
    "repetition_penalty": ("repetition_penalty", "general.sampling.penalty_repeat"),
    "max_tokens": ("max_new_tokens",),
}


def sampling_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return keywords of `SamplingParams`. A wrong recommendation must not keep a model from loading."""
    defaults = {}
    for option, value in ((option, settings.get(key)) for option, keys in _KEYS.items() for key in keys):
        try:
            if value is not None:
                defaults[option] = getattr(SamplingParams(**{option: value}), option)
        except InvalidInputError as error:
            logging.getLogger("specphase").warning(
                "a sampling default of the checkpoint is ignored: %s", error
            )
    return defaults
