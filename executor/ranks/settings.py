"""All ranks must have these settings and weights in common."""

import math
import zlib
from collections.abc import Mapping, Sequence

import attrs
import torch

from executor.models.checkpoint import Checkpoint
from executor.models.formats.base import Quantized
from executor.models.shares import share_of
from executor.models.weights import WeightSource
from phases import Config

CHECKSUM_VALUES = 1 << 30  # A model with more weights than this is sampled.
_FIRST_ROWS = 8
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


def weights_checksum(checkpoint: Checkpoint, weights: WeightSource, *, lightly: bool = False) -> str:
    """Cover every tensor of the whole model, other ranks' experts included.

    A large model gives evenly spaced rows of each matrix. Files are mapped, so the others are not read.
    Ranks that each read just a share check `lightly`: a few rows of each tensor, and one expert of a layer.
    """
    listed, checksum = checkpoint.description.weights, 0
    stride = math.ceil(sum(math.prod(weight.shape) for weight in listed) / CHECKSUM_VALUES)
    if lightly:
        sampled = (weight for weight in listed if not (weight.stacked and weight.stacked.expert))
        listed, stride = tuple(share_of(w, range(w.shape[0])[:_FIRST_ROWS]) for w in sampled), 1
    for stored in map(weights.read, listed):
        if isinstance(stored, Quantized):
            parts = list(stored[::stride].tensors.values())
            others = [value for value in attrs.astuple(stored) if not isinstance(value, torch.Tensor)]
            checksum = zlib.crc32(repr(others).encode(), checksum)
        else:
            parts = [stored[::stride] if stored.dim() == 2 else stored]
        for part in parts:
            checksum = zlib.crc32(part.detach().cpu().contiguous().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _summary(model: object) -> str:
    if not isinstance(model, Checkpoint):
        return type(model).__name__
    description = model.description
    checksum = zlib.crc32(repr(description).encode())
    return f"{model.family} with {description.layers} layers of {description.hidden_size} ({checksum:08x})"
