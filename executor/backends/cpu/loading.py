"""Turns a description and its weights into a native program. Needs the extension."""

from typing import assert_never

import torch
from torch import Tensor

from executor.backends.cpu._native import Context, Program
from executor.models.description import (
    AddNorm,
    Attend,
    Description,
    Embed,
    JoinEmbedding,
    KeepWanted,
    Linear,
    Overwrite,
    Register,
    SiluGate,
    TakeStates,
    Tap,
    Weight,
    WeightSource,
)
from phases.errors import InvalidInputError


def build_program(context: Context, description: Description, source: WeightSource, bits: int) -> Program:
    """`bits` is the width of a layer's weights: 16 for bfloat16, 8 or 4."""
    program = Program(
        context, description.layers, description.heads, description.kv_heads, description.rope_frequencies
    )
    matrices: dict[tuple[Weight, ...], int] = {}

    def matrix(weights: tuple[Weight, ...], bits: int) -> int:
        if weights not in matrices:
            matrices[weights] = _pack(program, weights, source, bits)
        return matrices[weights]

    # No later layer averages out the errors of the head, and tying makes it the embedding too.
    vocabulary_bits = max(bits, 8)
    for operation in description.operations:
        match operation:
            case Embed(table):
                program.embed(matrix((table,), vocabulary_bits))
            case AddNorm(weight, eps):
                program.add_norm(_read(source, weight).tolist(), eps)
            case Linear(weights):
                is_head = operation is description.operations[-1]
                program.linear(matrix(weights, vocabulary_bits if is_head else bits))
            case Attend(layer, settings):
                program.attend(layer, settings.scale, settings.window, settings.soft_cap)
            case SiluGate():
                program.silu_gate()
            case KeepWanted():
                program.keep_wanted()
            case Tap(register):
                program.tap(register is Register.X)
            case Overwrite(register):
                program.overwrite(register is Register.X)
            case TakeStates(projection, norms, eps):
                program.take_states(
                    matrix((projection,), bits), [_read(source, n).tolist() for n in norms], eps
                )
            case JoinEmbedding(table, norm, eps):
                program.join_embedding(matrix((table,), vocabulary_bits), _read(source, norm).tolist(), eps)
            case _:
                assert_never(operation)
    return program


def _pack(program: Program, weights: tuple[Weight, ...], source: WeightSource, bits: int) -> int:
    matrix = program.new_matrix(sum(weight.shape[0] for weight in weights), weights[0].shape[1], bits)
    first = 0
    for weight in weights:
        # numpy has no bfloat16. Unnamed, each tensor is freed before the next is read.
        program.pack(matrix, first, _read(source, weight).bfloat16().contiguous().view(torch.uint16).numpy())
        first += weight.shape[0]
    return matrix


def _read(source: WeightSource, weight: Weight) -> Tensor:
    tensor = source.read(weight)
    if tensor.shape != weight.shape:
        raise InvalidInputError(f"{weight.name} has shape {tuple(tensor.shape)}, not {weight.shape}")
    return tensor.detach()
