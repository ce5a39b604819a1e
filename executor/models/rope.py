"""This module turns a config's rope settings, in any spelling that transformers reads, into frequencies."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch
from huggingface_hub.dataclasses import strict
from transformers.configuration_utils import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from executor.models.operations import Rope
from phases.errors import InvalidInputError
from phases.host.validation import real_number

# The others change their frequencies with the length of the text, which cached keys could not follow.
_SCALINGS = ("linear", "llama3", "yarn", "proportional")
_KEYS = (
    "rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor", "head_dim", "hidden_size",
    "num_attention_heads", "max_position_embeddings", "original_max_position_embeddings",
)  # fmt: skip


@strict
class _RopeConfig(PreTrainedConfig):
    """With these fields, the base class reads and checks every spelling of the rope settings."""

    rope_parameters: dict | None = None  # type: ignore[type-arg]
    max_position_embeddings: int = 0
    # Multimodal rope gives a token three positions, which are equal for text.
    ignore_keys_at_rope_validation = frozenset(("mrope_section", "mrope_interleaved"))  # type: ignore[assignment]


def rope_of(config: Any, **changes: Any) -> Rope:
    settings: Mapping[str, Any] = vars(config) | changes
    try:
        # It writes into the nested objects.
        checked: Any = _RopeConfig(**copy.deepcopy({key: settings[key] for key in _KEYS if key in settings}))
        kind = checked.rope_parameters["rope_type"]
    except Exception as error:  # Its validators raise many types.
        raise _invalid(error) from error
    if kind != "default" and kind not in _SCALINGS:
        raise InvalidInputError(
            f"rope scaling {kind!r:.40} is not supported; these are: {', '.join(_SCALINGS)}"
        )
    theta = real_number("rope_theta", checked.rope_parameters.get("rope_theta"), 0, 1e30, above=True)
    share = checked.rope_parameters.get("partial_rotary_factor", 1)
    turned = int(checked.head_dim * real_number("partial_rotary_factor", share, 0, 1))
    if not turned or turned % 2:
        raise InvalidInputError(f"partial_rotary_factor must turn an even number of dimensions, not {turned}")
    frequencies, factor = 1.0 / theta ** (torch.arange(0, turned, 2, dtype=torch.float32) / turned), 1.0
    if kind != "default":
        try:
            frequencies, factor = ROPE_INIT_FUNCTIONS[kind](checked)
        except (ArithmeticError, TypeError, ValueError, RuntimeError) as error:
            raise _invalid(error) from error
    if not math.isfinite(frequencies.sum()):
        raise InvalidInputError(f"the settings of rope scaling {kind!r} give frequencies that are not finite")
    return Rope(tuple(frequencies.tolist()), real_number("attention_factor", factor, 0, 1e9, above=True))


def _invalid(error: Exception) -> InvalidInputError:
    return InvalidInputError(f"the model's rope settings are not valid: {' '.join(str(error).split()):.300}")
