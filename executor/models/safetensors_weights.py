"""This module reads weights from safetensors files."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from executor.models.files import ModelFiles
from executor.models.named_weights import Header, NamedWeights, unwrapped
from executor.models.quantization import Quantization
from executor.models.weights import Weight
from phases.errors import InvalidInputError

# What is read from an open file stays mapped, as a second copy; but each opening parses the whole header.
MAPPED_BYTES = 32 << 20


class SafetensorsWeights(NamedWeights):
    def __init__(
        self,
        files: ModelFiles,
        weights: Sequence[Weight],
        quantization: Quantization | None = None,
        idle_modules: Collection[str] = (),
        prefix: str = "",
    ) -> None:
        self._open: dict[Path, Any] = {}
        self._mapped = 0
        self._places: dict[str, tuple[Path, str]] = {}  # Each tensor has a file, and that file's spelling.
        headers = {}
        for path in files.find_weights(naming=prefix):
            for name, header in _read_headers(path).items():
                self._places[unwrapped(name)], headers[unwrapped(name)] = (path, name), header
        super().__init__(files.name, headers, weights, quantization, idle_modules, prefix)

    def _read(self, name: str, part: Any = None) -> Tensor:
        path, name = self._places[name]
        if path not in self._open:
            self._open[path] = safetensors.safe_open(path, "pt")
        file = self._open[path]
        tensor: Tensor = file.get_tensor(name) if part is None else file.get_slice(name)[part]
        self._mapped += tensor.nbytes
        if self._mapped > MAPPED_BYTES:
            self._open, self._mapped = {}, 0
        return tensor


def _read_headers(path: Path) -> dict[str, Header]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - It is no dict.
            return {
                name: Header(str(path), part.get_dtype(), tuple(part.get_shape()))
                for name, part in slices.items()
            }
    except (safetensors.SafetensorError, OSError) as error:
        raise InvalidInputError(f"{path} is truncated or damaged: {error}") from error
