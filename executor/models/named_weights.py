"""This module finds weights among transformers' tensors: plain, stacked by expert, or quantised."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from executor.models.decoder import EMBEDDING, OUTPUT_HEAD
from executor.models.formats.scheme import FLOATS, Expected, Scheme
from executor.models.quantization import Quantization
from executor.models.weights import Stored, Weight, refuse_unused
from phases.errors import InvalidInputError

# Kernels that round their inputs to eight bits scale each row as it comes, so calibrated ranges are not read.
_INPUT_RANGES = (".input_zero_point", ".activation_scale")
_ROWS = 256  # Two embedding tables are compared this many rows at a time, to keep memory small.
# A multimodal model holds its text model's tensors under one of these prefixes.
_WRAPPER = re.compile(r"^language_model\.|(?<=^model\.)language_model\.|^model\.(?=mtp\.)")


class Header(NamedTuple):
    origin: str  # This is the tensor's file, or whatever else a message should name.
    dtype: str  # It is spelt as in safetensors.
    shape: tuple[int, ...]


def unwrapped(name: str) -> str:
    return _WRAPPER.sub("", name)


class NamedWeights(ABC):
    """Every header is checked against `weights` first, so that a bad checkpoint fails before it loads."""

    def __init__(
        self,
        name: str,
        headers: Mapping[str, Header],
        weights: Sequence[Weight],
        quantization: Quantization | None,
        idle_modules: Collection[str],
        prefix: str,
    ) -> None:
        """With a `prefix`, the other tensors are another model's."""
        self._name, self._quantization, self.weights = name, quantization, weights
        self._schemes: dict[str, Scheme] = {}  # Each quantised weight has one, under its name.
        self._headers = {name: header for name, header in headers.items() if name.startswith(prefix)}
        self._expected: dict[str, None] = {}
        for weight in weights:
            self._check(weight)
        if missing := [name for name in self._expected if name not in self._headers]:
            raise InvalidInputError(f"{self._name} lacks {len(missing)} tensor(s), such as {missing[0]}")
        if OUTPUT_HEAD in self._headers and OUTPUT_HEAD not in self._expected:
            self._check_tied_head(self._name)
        unused = self._headers.keys() - {OUTPUT_HEAD, *self._expected}
        unused = {name for name in unused if name.rpartition(".")[0] not in idle_modules}
        refuse_unused(
            self._name, (name.removeprefix(prefix) for name in unused if not name.endswith(_INPUT_RANGES))
        )

    def read(self, weight: Weight) -> Stored:
        if scheme := self._schemes.get(weight.name):
            return self._read_quantized(weight, scheme)
        if (place := weight.stacked) and weight.name not in self._headers:
            return place.view(self._read(place.name, place.expert), weight.shape[0]).contiguous()
        tensor = self._read(weight.name)
        return tensor.float() + weight.plus if weight.plus else tensor

    def read_outputs(self, weight: Weight, outputs: range) -> Stored:
        """Read a run of a weight's outputs. Many schemes unpack their tensors, so those are cut first."""
        if scheme := self._schemes.get(weight.name):
            return self._read_quantized(weight, scheme, outputs)
        return self.read(weight)[outputs.start : outputs.stop]

    def _check(self, weight: Weight) -> None:
        if scheme := self._scheme_of(weight):
            self._schemes[weight.name] = scheme
            for name, expected in _tensors_of(weight, scheme).items():
                self._expect(name, expected)
        elif (place := weight.stacked) and weight.name not in self._headers and place.name in self._headers:
            self._expect(place.name, Expected(FLOATS, (place.shape,)))
        else:
            self._expect(weight.name, Expected(FLOATS, (weight.shape,)))

    def _scheme_of(self, weight: Weight) -> Scheme | None:
        """Give the scheme that the module's tensors fit best, or None if it was left as floats."""
        header, module = self._headers.get(weight.name), _module(weight)
        if self._quantization is None or len(weight.shape) != 2 or (header and header.dtype in FLOATS):
            return None
        fits: dict[Scheme, tuple[int, int]] = {}
        refusal = None
        for scheme in self._quantization.schemes:
            if _prefix(weight, scheme) + scheme.codes in self._headers:
                try:
                    tensors = _tensors_of(weight, scheme)
                except InvalidInputError as error:
                    refusal = InvalidInputError(f"{module} cannot be quantised as the config says: {error}")
                    continue
                good = [self._fits(name, expected) for name, expected in tensors.items()]
                fits[scheme] = sum(good), -len(good)
        if refusal and not fits:
            raise refusal
        return max(fits, key=fits.__getitem__, default=None)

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

    def _fits(self, name: str, expected: Expected) -> bool:
        found = self._headers.get(name)
        return found is not None and found.dtype in expected.dtypes and found.shape in expected.shapes

    def _expect(self, name: str, expected: Expected) -> None:
        self._expected[name] = None
        if (found := self._headers.get(name)) and not self._fits(name, expected):
            dtypes = "floats" if expected.dtypes == FLOATS else " or ".join(expected.dtypes)
            needed = f"{dtypes} {' or '.join(map(str, expected.shapes))}"
            raise InvalidInputError(
                f"{name} in {found.origin} is {found.dtype} {found.shape}; the config needs {needed}"
            )

    def _read_quantized(self, weight: Weight, scheme: Scheme, kept: range | None = None) -> Stored:
        prefix, place = _prefix(weight, scheme), weight.stacked
        part = (place.expert, place.rows(weight.shape[0])) if place and scheme.is_stacked else None
        tensors = {name: self._read(prefix + name, part) for name in scheme.expected(*weight.shape)}
        outputs, inputs = weight.shape
        try:
            if kept and (parts := scheme.cut(tensors, outputs, inputs, kept)):
                return scheme.assemble(parts, len(kept), inputs)
            whole = scheme.assemble(tensors, outputs, inputs)
            return whole[kept.start : kept.stop] if kept else whole
        except InvalidInputError as error:
            raise InvalidInputError(f"in {self._name}, {prefix}{error}") from error

    @abstractmethod
    def _read(self, name: str, part: Any = None) -> Tensor:
        """Give a tensor, or else what the index `part` takes of it."""


def is_named(weight: Weight, names: Collection[str], quantization: Quantization | None) -> bool:
    """Say whether one of the tensors holds the weight, or its codes."""
    codes = (
        (_prefix(weight, scheme) + scheme.codes for scheme in quantization.schemes) if quantization else ()
    )
    return any(name in names for name in (weight.name, weight.stacked and weight.stacked.name, *codes))


def _module(weight: Weight) -> str:
    return weight.name.removesuffix(".weight")


def _prefix(weight: Weight, scheme: Scheme) -> str:
    """The names of a quantised weight's tensors begin with this."""
    return f"{weight.stacked.name}_" if weight.stacked and scheme.is_stacked else f"{_module(weight)}."


def _tensors_of(weight: Weight, scheme: Scheme) -> dict[str, Expected]:
    prefix, (outputs, inputs) = _prefix(weight, scheme), weight.shape
    experts: tuple[int, ...] = ()
    if (place := weight.stacked) and scheme.is_stacked:  # A quantised stack is never transposed.
        experts, outputs = place.shape[:1], place.shape[2 if place.transposed else 1]
    return {
        prefix + name: Expected(dtypes, tuple((*experts, *shape) for shape in shapes))
        for name, (dtypes, shapes) in scheme.expected(outputs, inputs).items()
    }
