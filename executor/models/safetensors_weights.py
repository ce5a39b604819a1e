"""This module reads a description's weights from safetensors files: plain, stacked by expert, or NVFP4."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
from torch import Tensor

from executor.models.decoder import EMBEDDING, OUTPUT_HEAD
from executor.models.description import Precision
from executor.models.files import ModelFiles
from executor.models.formats.nvfp4 import BLOCK, Nvfp4
from executor.models.quantization import Quantization
from executor.models.weights import Stored, Weight, refuse_unused
from phases.errors import InvalidInputError

_FLOATS = ("BF16", "F16", "F32", "F64")
_BLOCK_SCALES = "weight_scale"
_ROWS = 256  # Two embedding tables are compared this many rows at a time, to keep memory small.
# What is read from an open file stays mapped, as a second copy; but each opening parses the whole header.
MAPPED_BYTES = 32 << 20


class _Header(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]


class SafetensorsWeights:
    """Every header is checked against `weights` first, so that a bad checkpoint fails before it loads."""

    def __init__(
        self, files: ModelFiles, weights: Sequence[Weight], quantization: Quantization | None = None
    ) -> None:
        self._quantization = quantization
        self._open: dict[Path, Any] = {}
        self._mapped = 0
        self._headers: dict[str, _Header] = {}
        for path in files.find_weights():
            self._headers |= _read_headers(path)
        self._expected: dict[str, None] = {}
        for weight in weights:
            self._check(weight)
        if missing := [name for name in self._expected if name not in self._headers]:
            raise InvalidInputError(f"{files.name} lacks {len(missing)} tensor(s), such as {missing[0]}")
        if OUTPUT_HEAD in self._headers and OUTPUT_HEAD not in self._expected:
            self._check_tied_head(files.name)
        refuse_unused(files.name, self._headers.keys() - {OUTPUT_HEAD, *self._expected})

    def read(self, weight: Weight) -> Stored:
        if form := self._form_of(weight):
            return self._read_nvfp4(_module(weight), form)
        if (place := weight.stacked) and weight.name not in self._headers:
            return self._read(
                place.name, (place.expert, slice(place.first_row, place.first_row + weight.shape[0]))
            )
        tensor = self._read(weight.name)
        return tensor.float() + weight.plus if weight.plus else tensor

    def _form_of(self, weight: Weight) -> Quantization | None:
        """Return None for a module that was left as floats."""
        if (form := self._quantization) is None or len(weight.shape) != 2:
            return None
        codes = self._headers.get(f"{_module(weight)}.{form.codes}")
        return form if codes and codes.dtype not in _FLOATS else None

    def _check(self, weight: Weight) -> None:
        if form := self._form_of(weight):
            module, (outputs, inputs) = _module(weight), weight.shape
            if inputs % BLOCK:
                raise InvalidInputError(
                    f"{module} has {inputs} inputs, and NVFP4 needs a multiple of {BLOCK}"
                )
            self._expect(f"{module}.{form.codes}", ("U8",), (outputs, inputs // 2))
            self._expect(f"{module}.{_BLOCK_SCALES}", ("F8_E4M3",), (outputs, inputs // BLOCK))
            self._expect(f"{module}.{form.global_scale}", _FLOATS, (), (1,))
            if form.precision is Precision.NVFP4:
                self._expect(f"{module}.{form.input_scale}", _FLOATS, (), (1,))
        elif (place := weight.stacked) and weight.name not in self._headers and place.name in self._headers:
            self._expect(place.name, _FLOATS, place.shape)
        else:
            self._expect(weight.name, _FLOATS, weight.shape)

    def _check_tied_head(self, model: str) -> None:
        """Transformers unties a stored head that differs from the embedding, so only a copy is dropped."""
        table = self._headers.get(EMBEDDING)
        if not (table and table.shape == self._headers[OUTPUT_HEAD].shape) or not all(
            self._read(EMBEDDING, rows).double().equal(self._read(OUTPUT_HEAD, rows).double())
            for rows in (slice(first, first + _ROWS) for first in range(0, table.shape[0], _ROWS))
        ):
            raise InvalidInputError(
                f"{model} has an {OUTPUT_HEAD} that differs from its embedding, though its config ties them: "
                "set tie_word_embeddings to false in config.json"
            )

    def _expect(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> None:
        self._expected[name] = None
        if (found := self._headers.get(name)) and (found.dtype not in dtypes or found.shape not in shapes):
            needed = f"{'floats' if dtypes is _FLOATS else ''.join(dtypes)} {' or '.join(map(str, shapes))}"
            raise InvalidInputError(
                f"{name} in {found.path} is {found.dtype} {found.shape}; the config needs {needed}"
            )

    def _read_nvfp4(self, module: str, form: Quantization) -> Nvfp4:
        calibrated = form.precision is Precision.NVFP4
        return Nvfp4(
            codes=self._read(f"{module}.{form.codes}"),
            block_scales=self._read(f"{module}.{_BLOCK_SCALES}"),
            global_scale=self._read_scale(f"{module}.{form.global_scale}"),
            input_scale=self._read_scale(f"{module}.{form.input_scale}") if calibrated else None,
            divides=form.divides,
        )

    def _read_scale(self, name: str) -> float:
        if not 0 < (scale := float(self._read(name))) < math.inf:
            raise InvalidInputError(
                f"{name} in {self._headers[name].path} must be above 0 and finite, not {scale}"
            )
        return scale

    def _read(self, name: str, part: Any = None) -> Tensor:
        if (path := self._headers[name].path) not in self._open:
            self._open[path] = safetensors.safe_open(path, "pt")
        file = self._open[path]
        tensor: Tensor = file.get_tensor(name) if part is None else file.get_slice(name)[part]
        self._mapped += tensor.nbytes
        if self._mapped > MAPPED_BYTES:
            self._open, self._mapped = {}, 0
        return tensor


def _module(weight: Weight) -> str:
    return weight.name.removesuffix(".weight")


def _read_headers(path: Path) -> dict[str, _Header]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 - It is no dict.
            return {name: _Header(path, s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
    except (safetensors.SafetensorError, OSError) as error:
        raise InvalidInputError(f"{path} is truncated or damaged: {error}") from error
