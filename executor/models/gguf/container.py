"""This module reads the headers of a GGUF file's parts, checks them against the files, and maps tensors."""

import itertools
import math
import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType
from torch import Tensor

from phases.errors import InvalidInputError

MAX_HEADER_BYTES = 64 << 20  # A vocabulary of 262,144 tokens with its merges takes a quarter of this.
MAX_KEYS = MAX_TENSORS = 1 << 16

FLOATS = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
}
_TYPES = {kind.value: kind.name for kind in GGMLQuantizationType}
_READABLE = {*FLOATS, *(kind for kind in GGMLQuantizationType if hasattr(gguf.quants, kind.name))}


@attrs.frozen
class FileTensor:
    path: Path
    version: tuple[int, int]  # The file had this size and time when its header was read.
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # The order is torch's, which is the reverse of the file's.
    start: int
    size: int  # This and `start` count bytes.

    def rows(self) -> Tensor:
        """Return [..., the bytes of a row] as uint8, or a tensor of floats as it is.

        Each call maps the file anew, so the pages that were read leave the process with the tensor.
        """
        if _version(self.path) != self.version:
            raise InvalidInputError(f"{self.path} has changed since it was opened")
        mapped = torch.from_file(str(self.path), shared=False, size=self.start + self.size, dtype=torch.uint8)
        return mapped[self.start :].view(FLOATS.get(self.kind, torch.uint8)).view(*self.shape[:-1], -1)


@attrs.frozen(eq=False)
class GgufFile:
    name: str
    metadata: Mapping[str, Any]
    tensors: Mapping[str, FileTensor]
    parts: Sequence[Path] = ()

    @classmethod
    def open(cls, name: str, parts: Sequence[Path]) -> "GgufFile":
        """The first part holds the metadata, and every part holds some of the tensors."""
        headers = [_read_header(path) for path in parts]
        for number, (path, (own, _)) in enumerate(zip(parts, headers, strict=True)):
            found = own.get("split.no", 0), own.get("split.count") or 1
            if found != (number, len(parts)):
                raise InvalidInputError(
                    f"{path} has split.no {found[0]!r:.20} and split.count {found[1]!r:.20}, but its name "
                    f"makes it part {number + 1} of {len(parts)}: parts are named NAME-00001-of-0000N.gguf"
                )
        metadata, tensors = headers[0][0], {name: t for _, own in headers for name, t in own.items()}
        listed = sum(len(own) for _, own in headers)
        if not len(tensors) == listed == metadata.get("split.tensors.count", listed):
            raise InvalidInputError(
                f"the parts of {name} do not belong together: tensors repeat or are absent"
            )
        return cls(name, metadata, tensors, parts)


class _Reader(gguf.GGUFReader):
    """The library's reader believes every size, and takes seconds and hundreds of MB over a vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.endianess is not gguf.GGUFEndian.LITTLE:
            raise ValueError("it is big-endian")
        return super()._build_fields(offs, _at_most(MAX_KEYS, count, "keys"))

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type not in (GGUFValueType.STRING, GGUFValueType.ARRAY):
            return super()._get_field_parts(orig_offs, raw_type)
        # It is private, so a release that moves it must not break the other formats.
        from transformers.integrations.gguf.reader import _read_value

        header: Any = self.data.data[:MAX_HEADER_BYTES]
        try:
            value, end = _read_value(header, orig_offs, int(raw_type), keep_strings=True)
        except (struct.error, OverflowError):
            end = math.inf
        if end > len(header):
            raise EOFError if len(header) == len(self.data) else ValueError("its metadata is over 64 MiB")
        return end - orig_offs, [value], [0], []

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        end, fields = super()._build_tensor_info(offs, _at_most(MAX_TENSORS, count, "tensors"))
        for field in fields:
            *_, sizes, (kind,), _ = field.parts
            if kind not in _READABLE:
                raise ValueError(
                    f"{field.name} has the ggml type {_TYPES.get(kind, kind)}, which is not supported"
                )
            if not (1 <= len(sizes) <= 4 and sizes.all()):
                raise ValueError(f"{field.name} has the sizes {sizes[:5].tolist()}")
        return end, fields

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.data_offset = start_offs = int(start_offs)
        for field in fields:
            *_, sizes, (kind,), (offset,) = field.parts
            block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            if sizes[0] % block or offset % 4 or start_offs % 4:
                raise ValueError(f"{field.name} is not made of whole, aligned {_TYPES[kind]} blocks")
            end = start_offs + int(offset) + math.prod(sizes.tolist()) // block * block_bytes
            if end > len(self.data):
                raise EOFError(f": {field.name} ends at byte {end:,}, and the file has {len(self.data):,}")
        super()._build_tensors(start_offs, fields)


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, FileTensor]]:
    version = _version(path)
    try:
        with path.open("rb") as file:
            if (start := file.read(4)) != b"GGUF":
                raise InvalidInputError(f"{path} is not a GGUF file: it begins with {start!r}")
        reader = _Reader(path)
    except InvalidInputError:
        raise
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be read: {error.strerror}") from error
    except EOFError as error:
        raise InvalidInputError(f"{path} is truncated{str(error) or ', within its header'}") from error
    except (ValueError, KeyError) as error:
        raise InvalidInputError(f"{path} is damaged or cannot be used: {error!s:.200}") from error
    for first, second in itertools.pairwise(sorted(reader.tensors, key=lambda tensor: tensor.data_offset)):
        if first.data_offset + first.n_bytes > second.data_offset:
            raise InvalidInputError(f"{path} is damaged: {first.name} overlaps {second.name}")
    metadata = {key: f.contents() if f.types else f.parts[-1] for key, f in reader.fields.items()}
    return metadata, {
        t.name: FileTensor(path, version, t.tensor_type, (*t.shape[::-1].tolist(),), t.data_offset, t.n_bytes)
        for t in reader.tensors
    }


def _at_most(limit: int, count: int, what: str) -> int:
    if count > limit:
        raise ValueError(f"it lists {count} {what}, and the limit is {limit}")
    return count


def _version(path: Path) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be read: {error.strerror}") from error
    return status.st_size, status.st_mtime_ns
