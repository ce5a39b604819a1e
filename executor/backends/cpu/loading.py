"""Turns a description and its weights into a native program. This module needs the extension."""

from typing import assert_never

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from executor.backends.cpu._native import Context, Format, Program
from executor.models import operations as op
from executor.models.description import Description
from executor.models.formats.nvfp4 import Nvfp4
from executor.models.weights import Stored, Weight, WeightSource, as_floats
from phases.errors import InvalidInputError

_FORMATS = {None: Format.BF16, "int8": Format.INT8, "int4": Format.INT4}


def build_program(
    context: Context, description: Description, source: WeightSource, quantize: str | None
) -> Program:
    """`quantize` applies to the weights that are stored as floats."""
    d, layers = description, _FORMATS[quantize]
    program = Program(context, d.layers, d.heads, d.kv_heads, d.rope_frequencies, d.logit_cap or 0)
    loader = _Loader(program, source)
    matrix, values = loader.matrix, loader.values
    # No later layer averages out the errors of the head, and tying makes it the embedding too.
    vocabulary = Format.INT8 if quantize else Format.BF16
    for operation in d.operations:
        match operation:
            case op.Embed(table):
                program.embed(matrix((table,), vocabulary, is_table=True))
            case op.AddNorm(weight, eps):
                program.add_norm(values(weight), eps)
            case op.Norm(weight, eps):
                program.norm(values(weight), eps)
            case op.Linear(weights):
                program.linear(matrix(weights, vocabulary if operation is d.operations[-1] else layers))
            case op.Bias(weights):
                program.bias(values(*weights))
            case op.Scale(factor):
                program.scale(factor)
            case op.HeadNorm(queries, keys, eps):
                program.head_norm(values(queries), values(keys), eps)
            case op.Attend(layer, settings, rotates):
                program.attend(layer, settings.scale, settings.window, settings.soft_cap, rotates)
            case op.SiluGate() | op.GeluGate():
                program.gate(isinstance(operation, op.GeluGate))
            case op.Mixture(router, experts, top_k, normalized, first):
                held = [(matrix((e.gate, e.up), layers), matrix((e.down,), layers)) for e in experts]
                # A router is small, and its errors change which experts run.
                program.mixture(matrix((router,), Format.BF16), held, first, top_k, normalized)
            case op.KeepLogitRows():
                program.keep_logit_rows()
            case op.Tap(register):
                program.tap(register is op.Register.X)
            case op.Overwrite(register):
                program.overwrite(register is op.Register.X)
            case op.TakeStates(projection, norms, eps):
                program.take_states(matrix((projection,), layers), [values(norm) for norm in norms], eps)
            case op.JoinEmbedding(table, norm, eps):
                program.join_embedding(matrix((table,), vocabulary, is_table=True), values(norm), eps)
            case _:
                assert_never(operation)
    return program


class _Loader:
    def __init__(self, program: Program, source: WeightSource) -> None:
        self._program, self._source = program, source
        self._matrices: dict[tuple[Weight, ...], int] = {}

    def values(self, *weights: Weight) -> list[float]:
        return [value for weight in weights for value in as_floats(self._read(weight)).tolist()]

    def matrix(self, weights: tuple[Weight, ...], floats_as: Format, *, is_table: bool = False) -> int:
        """A matrix has one format, so it stays NVFP4 only if all its parts are. Tables are read by row."""
        if weights not in self._matrices:
            parts, program, first = [self._read(weight) for weight in weights], self._program, 0
            keep = not is_table and all(isinstance(part, Nvfp4) for part in parts)
            outputs, inputs = sum(weight.shape[0] for weight in weights), weights[0].shape[1]
            self._matrices[weights] = matrix = program.new_matrix(
                outputs, inputs, Format.NVFP4 if keep else floats_as
            )
            for part in parts:
                if keep and isinstance(part, Nvfp4):
                    # The kernels' levels are whole numbers.
                    halved = _bfloat16(part.block_scales.float() / 2)
                    program.pack_nvfp4(matrix, first, part.codes.contiguous().numpy(), halved, part.factor)
                else:
                    program.pack(matrix, first, _bfloat16(as_floats(part)))
                first += part.shape[0]
        return self._matrices[weights]

    def _read(self, weight: Weight) -> Stored:
        stored = self._source.read(weight)
        if stored.shape != weight.shape:
            raise InvalidInputError(f"{weight.name} has shape {tuple(stored.shape)}, not {weight.shape}")
        return stored


def _bfloat16(tensor: Tensor) -> NDArray[np.uint16]:
    """Gives the bits as uint16, since numpy has no bfloat16."""
    return tensor.bfloat16().contiguous().view(torch.uint16).numpy()
