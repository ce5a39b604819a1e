"""This module reads a description's weights from a GGUF file, in transformers' order of rows."""

import re

import torch

from executor.models import decoder
from executor.models.description import Description
from executor.models.families.base import GgufLayout
from executor.models.formats.ggml import GgmlBlocks
from executor.models.gguf.container import FLOATS, GgufFile
from executor.models.weights import Stored, Weight, refuse_unused
from phases.errors import InvalidInputError

EMBEDDING, OUTPUT_HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"

_OUTSIDE_LAYERS = {
    decoder.EMBEDDING: EMBEDDING,
    decoder.OUTPUT_HEAD: OUTPUT_HEAD,
    "model.norm.weight": "output_norm.weight",
}
_ROTATED = re.compile(r".*\.attn_[qk]\.\w+")


class GgufWeights:
    """Every tensor is checked against the description first, so that a bad file fails before it loads."""

    def __init__(self, file: GgufFile, layout: GgufLayout, description: Description) -> None:
        self._tensors, self._layout, self._head_dim = file.tensors, layout, description.head_dim
        shapes = {
            self._name(weight): (weight.stacked.shape[0], *weight.shape) if weight.stacked else weight.shape
            for weight in description.weights
        }
        if missing := [name for name in shapes if name not in file.tensors]:
            raise InvalidInputError(f"{file.name} lacks {len(missing)} tensor(s), such as {missing[0]}")
        for name, shape in shapes.items():
            if (found := file.tensors[name]).shape != shape:
                raise InvalidInputError(
                    f"{name} in {found.path} is {found.shape}; its metadata needs {shape}"
                )
        refuse_unused(file.name, file.tensors.keys() - {ROPE_DIVISORS, *shapes})

    def read(self, weight: Weight) -> Stored:
        """`weight.plus` is left out, since the converter has added it."""
        tensor = self._tensors[name := self._name(weight)]
        rows = tensor.rows()[weight.stacked.expert] if weight.stacked else tensor.rows()
        if tensor.kind not in FLOATS and len(weight.shape) == 1:
            rows = GgmlBlocks(rows[None], tensor.kind).decode()[0]
        if self._layout.interleaves_rope and _ROTATED.fullmatch(name):
            # Whole rows move, so blocks stay as they are.
            rows = rows.unflatten(0, (-1, self._head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        if rows.dtype is torch.uint8:
            return GgmlBlocks(rows, tensor.kind)
        # A back end may keep float32 as it is, and must not keep the file mapped.
        return rows.clone() if rows.dtype is torch.float32 else rows

    def _name(self, weight: Weight) -> str:
        if weight.name in _OUTSIDE_LAYERS:
            return _OUTSIDE_LAYERS[weight.name]
        _, _, layer, *module, suffix = weight.name.split(".")
        return f"blk.{layer}.{self._layout.tensors['.'.join(w for w in module if not w.isdigit())]}.{suffix}"
