"""This module reads a description's weights from a GGUF file, in transformers' order of rows."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from executor.models.description import Description
from executor.models.families.base import GgufLayout
from executor.models.formats.ggml import GgmlBlocks
from executor.models.gguf.container import FLOATS, GgufFile
from executor.models.weights import Stored, Weight, refuse_unused
from phases.errors import InvalidInputError

EMBEDDING, OUTPUT_HEAD, ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"

_ROTATED = re.compile(r".*\.attn_[qk]\.\w+")
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)\.(\w+)")
# The converter may join the rows of these tensors into one, in this order.
_JOINED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
_MTP = {
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
}


class _Place(NamedTuple):
    tensor: str
    rows: int  # The tensor has this many, or this many for each expert.
    first_row: int = 0


class GgufWeights:
    """Every tensor is checked against the description first, so that a bad file fails before it loads."""

    def __init__(
        self, file: GgufFile, layout: GgufLayout, description: Description, idle_modules: Iterable[str] = ()
    ) -> None:
        self._tensors, self._layout, self._description = file.tensors, layout, description
        # An MTP head is the last block.
        self._last_block = f"blk.{file.metadata[f'{layout.architecture}.block_count'] - 1}."
        weights = {self._name(weight.name): weight for weight in description.weights}
        self._places = {name: self._place(name, weights) for name in weights}
        if missing := [name for name, place in self._places.items() if place.tensor not in file.tensors]:
            raise InvalidInputError(f"{file.name} lacks {len(missing)} tensor(s), such as {missing[0]}")
        for name, weight in weights.items():
            place, experts = self._places[name], weight.stacked.shape[:1] if weight.stacked else ()
            found, shape = file.tensors[place.tensor], (*experts, place.rows, *weight.shape[1:])
            if _squeezed(found.shape) != _squeezed(shape):
                raise InvalidInputError(
                    f"{place.tensor} in {found.path} is {found.shape}; its metadata needs {shape}"
                )
        known = {ROPE_DIVISORS, *(place.tensor for place in self._places.values())}
        known |= {self._name(f"{module}.weight") for module in idle_modules}
        refuse_unused(file.name, (name for name in file.tensors.keys() - known if self._is_own(name, file)))

    def read(self, weight: Weight) -> Stored:
        """`weight.plus` is left out, since the converter has added it."""
        place = self._places[name := self._name(weight.name)]
        tensor = self._tensors[place.tensor]
        rows = tensor.rows()
        if weight.stacked:
            rows = rows.view(weight.stacked.shape[0], -1)[weight.stacked.expert]
        if tensor.kind not in FLOATS and len(weight.shape) != 2:
            rows = GgmlBlocks(rows.view(1, -1), tensor.kind).decode()
        rows = rows.view(place.rows, -1)[place.first_row : place.first_row + weight.shape[0]]
        if self._layout.interleaves_rope and _ROTATED.fullmatch(name):
            rows = self._in_halves(rows)
        if rows.dtype is torch.uint8:
            return GgmlBlocks(rows, tensor.kind)
        if name.endswith(".ssm_a"):  # The converter stores -exp(A_log).
            rows = rows.float().neg().log()
        # A back end may keep float32 as it is, and must not keep the file mapped.
        return (rows.clone() if rows.dtype is torch.float32 else rows).view(weight.shape)

    def _in_halves(self, rows: Tensor) -> Tensor:
        """Part the neighbours that turn together in each head. Whole rows move, so blocks survive."""
        attend = self._description.attentions[0]
        turned = 2 * len(attend.rope.frequencies) if attend.rope else attend.head_dim
        order = [*range(0, turned, 2), *range(1, turned, 2), *range(turned, attend.head_dim)]
        return torch.unflatten(rows, 0, (-1, attend.head_dim))[:, order].flatten(0, 1)

    def _name(self, name: str) -> str:
        words, layer = name.split("."), ""
        if own_name := _MTP.get(name.removesuffix(".weight")):
            return f"{self._last_block}{own_name}.weight"
        if words[1] == "layers":
            layer = self._last_block if words[0] == "mtp" else f"blk.{words[2]}."
            words = [word for word in words[3:] if not word.isdigit()]
        own = self._layout.tensors
        return layer + (own.get(".".join(words)) or f"{own['.'.join(words[:-1])]}.{words[-1]}")

    def _place(self, name: str, weights: Mapping[str, Weight]) -> _Place:
        if name not in self._tensors and (match := _IN_LAYER.fullmatch(name)):
            for joined, parts in _JOINED.items():
                whole, *names = (f"blk.{match[1]}.{part}.{match[3]}" for part in (joined, *parts))
                if whole in self._tensors and name in names and all(part in weights for part in names):
                    rows = [weights[part].shape[0] for part in names]
                    return _Place(whole, sum(rows), sum(rows[: names.index(name)]))
        return _Place(name, weights[name].shape[0])

    def _is_own(self, name: str, file: GgufFile) -> bool:
        """Layers for multi-token prediction follow the model's own, and add nothing to its logits."""
        if self._description.borrowed:
            return name.startswith(self._last_block)
        match, count = _IN_LAYER.fullmatch(name), file.metadata[f"{self._layout.architecture}.block_count"]
        return match is None or not self._description.layers <= int(match[1]) < count


def _squeezed(shape: Iterable[int]) -> list[int]:
    """The converter drops most dimensions of size 1."""
    return [size for size in shape if size != 1]
