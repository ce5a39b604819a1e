"""A model's weights are held apart from its program, so that they can change. It needs the extension."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from executor.backends.cpu import formats
from executor.backends.cpu._native import Context, Format, Program
from executor.backends.sizes import format_bytes
from executor.models.formats.base import Quantized
from executor.models.formats.ggml import GgmlBlocks
from executor.models.weights import Stored, Weight, WeightSource, as_floats
from phases.errors import InvalidInputError

_log = logging.getLogger("specphase")


class Matrix(NamedTuple):
    store: Program  # This program has no operations. Its memory is freed with the last of its matrices.
    number: int
    format: Format
    layout: object  # See `formats.layout_of`.

    @property
    def bytes(self) -> int:
        return self.store.matrix_bytes(self.number)


class HeldWeights:
    def __init__(
        self,
        context: Context,
        for_floats: Mapping[Weight, Format],
        borrowed: Mapping[Weight, Weight],
        lender: "HeldWeights | None",
    ) -> None:
        """`for_floats` lists the matrices, with the format for any that comes as floats or is widened."""
        self._context, self._for_floats = context, for_floats
        self._borrowed, self._lender = borrowed, lender
        self._matrices: dict[Weight, Matrix] = {}
        self._vectors: dict[Weight, Tensor] = {}

    @property
    def matrix_bytes(self) -> int:
        return sum(matrix.bytes for matrix in self._matrices.values())

    def write(self, weights: Iterable[Weight], source: WeightSource) -> None:
        """A matrix is packed over its old values, unless it is stored otherwise than they were."""
        store, widened = Program(self._context, 0), Counter[str]()
        for weight in weights:
            stored = source.read(weight)
            if stored.shape != weight.shape:
                raise InvalidInputError(f"{weight.name} has shape {tuple(stored.shape)}, not {weight.shape}")
            if weight not in self._for_floats:
                self._vectors[weight] = as_floats(stored).to("cpu", copy=True)
            elif (old := self._matrices.get(weight)) and old.layout == formats.layout_of(stored):
                formats.pack(old.store, old.number, stored)
            else:
                self._matrices[weight] = _new_matrix(store, stored, self._for_floats[weight], widened)
        if widened:
            names, more = ", ".join(sorted(widened)), format_bytes(max(0, widened.total()))
            _log.warning("no cpu kernel takes %s, so widening them takes %s more memory", names, more)

    def matrix(self, weight: Weight) -> Matrix:
        if self._lender and weight in self._borrowed:
            return self._lender.matrix(self._borrowed[weight])
        return self._matrices[weight]

    def lend(self, program: Program, weight: Weight) -> int:
        """Return the number by which the program knows the matrix."""
        matrix = self.matrix(weight)
        return program.borrow_matrix(matrix.store, matrix.number)

    def values(self, *weights: Weight | None) -> list[float]:
        """Join vectors. One that is absent has no values."""
        return [value for weight in weights if weight for value in self._vector(weight).tolist()]

    def taps(self, weight: Weight) -> list[float]:
        """Give a convolution's weights as [taps, channels], flattened."""
        return self._vector(weight).flatten(1).T.flatten().tolist()

    def side(self, weight: Weight, side: int) -> list[float]:
        return self._vector(weight)[side].flatten().tolist()

    def _vector(self, weight: Weight) -> Tensor:
        if self._lender and weight in self._borrowed:
            return self._lender._vector(self._borrowed[weight])
        return self._vectors[weight]


def _new_matrix(store: Program, stored: Stored, for_floats: Format, widened: Counter[str]) -> Matrix:
    """`widened` counts how many more bytes each type takes that no kernel reads as it is."""
    number, exact = formats.new_matrix(store, stored, for_floats), formats.exact_format(stored)
    matrix = Matrix(store, number, exact or for_floats, formats.layout_of(stored))
    if isinstance(stored, Quantized) and exact is None:
        name = stored.kind.name if isinstance(stored, GgmlBlocks) else "weights in small groups"
        widened[name] += matrix.bytes - sum(tensor.nbytes for tensor in stored.tensors.values())
    return matrix
