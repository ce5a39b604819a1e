"""All ranks must have these settings and weights in common."""

import zlib
from collections.abc import Mapping, Sequence

import attrs
import torch

from executor.models.checkpoint import Checkpoint
from executor.models.operations import Linear
from executor.models.weights import WeightSource, as_floats
from phases import Config

_OPTIONS = ("kv_tokens", "quantize", "draft_quantize", "kernels")


def settings_of(
    target: Checkpoint,
    drafters: Sequence[object],
    config: Config,
    backend: str,
    options: Mapping[str, object],
) -> dict[str, object]:
    """Models go by their descriptions, since a directory may have another name on another machine."""
    own = attrs.asdict(config, recurse=False, filter=lambda field, _: field.name not in ("pages", "adapt"))
    return {
        "the model": _summary(target),
        "draft": [_summary(drafter) for drafter in drafters],
        "backend": backend,
        **own,
        "shape": None if config.adapt else config.shape,
        "draft_len_schedule": sorted((config.draft_len_schedule or {}).items()),
        "eos_token_ids": sorted(config.eos_token_ids),
        **{name: options.get(name) for name in _OPTIONS},
    }


def weights_checksum(checkpoint: Checkpoint, weights: WeightSource) -> str:
    """Of the first projection, which tells a model from its fine-tunes."""
    first = next(op for op in checkpoint.description.operations if isinstance(op, Linear)).weights[0]
    values = as_floats(weights.read(first)).to("cpu", torch.float32).contiguous()
    return f"{zlib.crc32(values.numpy().data):08x}"


def _summary(model: object) -> str:
    if not isinstance(model, Checkpoint):
        return type(model).__name__
    description = model.description
    checksum = zlib.crc32(repr(description).encode())
    return f"{model.family} with {description.layers} layers of {description.hidden_size} ({checksum:08x})"
