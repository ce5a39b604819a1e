"""Single matrices, packed and multiplied as a model's are."""

import numpy as np
import pytest
import torch

native = pytest.importorskip("executor.backends.cpu._native")
formats = pytest.importorskip("executor.backends.cpu.formats")


def new_program(isa, threads=1):
    return native.Program(native.Context(isa, threads), 0)


def random_matrix(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def multiply(isa, rows, *parts, held_as=formats.BF16, threads=1):
    """rows @ concat(parts).T, as a model that looks up each of `rows` and applies one layer."""
    program = new_program(isa, threads)
    program.embed(formats.new_matrix(program, rows, formats.BF16))
    program.keep_logit_rows()
    program.linear([formats.new_matrix(program, part, held_as) for part in parts])
    program.allocate({}, 1, len(rows), 0, 0)
    plan = program.plan([len(rows)], [len(rows)], {}, None, [], [], None)
    every, products = np.arange(len(rows)), np.empty((len(rows), sum(p.shape[0] for p in parts)), np.float32)
    program.run(plan, every, None, every, products)
    return torch.from_numpy(products)


def looked_up(isa, weights, held_as=formats.BF16):
    """The weights as an embedding reads them."""
    program, rows = new_program(isa), np.empty(tuple(weights.shape), np.float32)
    matrix = formats.new_matrix(program, weights, held_as)
    for output, row in enumerate(rows):
        program.decode(matrix, output, row)
    return torch.from_numpy(rows)


def block_tops(values, block=32):
    """The largest magnitude in each value's block."""
    tops = [part.abs().amax(1, keepdim=True).expand_as(part) for part in values.split(block, 1)]
    return torch.cat(tops, 1)
