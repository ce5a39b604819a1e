"""int8 and int4: the stored weights, the integer products and whole models."""

import attrs
import numpy as np
import pytest
import torch

from executor.backends.reference import ReferenceBackend
from executor.models.operations import Embed, KeepLogitRows, Linear
from executor.models.weights import Weight
from tests.executor.backends.cpu.small_models import MODELS, SeededWeights, extend, load, random_tokens

native = pytest.importorskip("executor.backends.cpu._native")

FORMATS = {16: native.Format.BF16, 8: native.Format.INT8, 4: native.Format.INT4}
BLOCK = 32
SHAPES = [(1, 1), (5, 31), (16, 64), (67, 33), (130, 200), (19, 2100)]


@pytest.fixture(params=[8, 4], ids="int{}".format)
def bits(request):
    return request.param


def random_matrix(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16().float()


def multiply(isa, rows, weights, bits, row_bits=16, pieces=1):
    """rows @ weights.T, as a model that looks up each of `rows` and applies one layer."""
    program = native.Program(native.Context(isa, 1), 1, 1, 1, [1.0], 0)

    def matrix(values, bits):
        number, first = program.new_matrix(*values.shape, FORMATS[bits]), 0
        for piece in values.bfloat16().contiguous().chunk(pieces):
            program.pack(number, first, piece.view(torch.uint16).numpy())
            first += len(piece)
        return number

    program.embed(matrix(rows, row_bits))
    program.keep_logit_rows()
    program.linear(matrix(weights, bits))
    program.allocate(1, len(rows), len(rows))
    plan = program.plan([len(rows)], [len(rows)], [[0]], None)
    every, products = np.arange(len(rows)), np.empty((len(rows), len(weights)), np.float32)
    program.run(plan, every, None, every, products)
    return torch.from_numpy(products)


def stored(isa, weights, bits):
    """The values that the codes and scales stand for. A one-hot row loses nothing to quantisation."""
    return multiply(isa, torch.eye(weights.shape[1]), weights, bits).T


def block_tops(values):
    """The largest magnitude in each value's block."""
    tops = [block.abs().amax(1, keepdim=True).expand_as(block) for block in values.split(BLOCK, 1)]
    return torch.cat(tops, 1)


@pytest.mark.parametrize("shape", SHAPES[:-1], ids=str)
@pytest.mark.parametrize("size", [2.0**-100, 1.0, 2.0**120])
def test_each_weight_is_within_a_step_of_its_own_block(isa, bits, shape, size):
    block_sizes = 16.0 ** -(torch.arange(shape[1]) // BLOCK % 3)
    weights = random_matrix(*shape) * size * block_sizes
    step = block_tops(weights) / (2 ** (bits - 1) - 1)
    assert ((stored(isa, weights, bits) - weights).abs() <= 1.4 * step).all()


def test_the_scale_search_beats_the_obvious_scale(isa, bits):
    weights, half = random_matrix(512, BLOCK), 2 ** (bits - 1)
    scales = weights.gather(1, weights.abs().argmax(1, keepdim=True)) / -half
    obvious = (weights / scales).round().clamp(-half, half - 1) * scales
    assert (stored(isa, weights, bits) - weights).square().sum() < 0.95 * (obvious - weights).square().sum()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_products_lose_only_the_rounding_of_their_inputs(isa, bits, shape):
    # Whole numbers with a largest one of -2^(bits - 1) in every block are stored exactly.
    half = 2 ** (bits - 1)
    weights = (random_matrix(*shape) * half / 2).round().clamp(-half, half - 1)
    weights[:, ::BLOCK] = -half
    rows = random_matrix(23, shape[1], seed=1)
    rows[:, 7::100] *= 64
    input_levels = 32767 if bits == 8 and isa != "avx512" else 127
    most_error = block_tops(rows) * (0.5 / input_levels + 1e-6) @ weights.abs().T
    error = multiply(isa, rows, weights, bits) - rows.double() @ weights.double().T
    assert (error.abs() <= most_error).all()


def test_extreme_codes_times_extreme_inputs_do_not_saturate(isa, bits):
    half = 2 ** (bits - 1)
    weights = torch.tensor([half - 1.0, -half, 1 - half, half])[:, None].repeat(1, 4 * BLOCK)
    weights[0, ::BLOCK], weights[2, ::BLOCK] = -half, half
    signs = (-1.0) ** (torch.arange(4 * BLOCK) // torch.tensor([1, 2, 8, 16, 1000])[:, None])
    rows = torch.cat([signs, -signs])
    torch.testing.assert_close(multiply(isa, rows, weights, bits), rows @ weights.T, rtol=1e-6, atol=1e-3)


def test_the_largest_bfloat16_survives(isa, bits):
    weights = torch.finfo(torch.bfloat16).max * torch.tensor([[1.0], [-1.0]]).expand(2, BLOCK)
    torch.testing.assert_close(stored(isa, weights, bits), weights, rtol=1e-6, atol=0)


@pytest.mark.parametrize("nothing", [0.0, -0.0, 2.0**-133])
def test_empty_blocks_add_nothing(isa, bits, nothing):
    rows, weights = random_matrix(3, 3 * BLOCK), random_matrix(20, 3 * BLOCK, seed=1)
    expected = multiply(isa, rows[:, :BLOCK], weights[:, :BLOCK], bits)
    rows[:, BLOCK : 2 * BLOCK] = weights[:, 2 * BLOCK :] = nothing
    assert torch.equal(multiply(isa, rows, weights, bits), expected)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_spoils_its_own_row_or_output_and_no_other(isa, bits, bad):
    rows, weights = random_matrix(5, 70), random_matrix(20, 70, seed=1)
    expected = multiply(isa, rows, weights, bits)
    rows[2, 41] = weights[9, 3] = bad
    expected[2] = expected[:, 9] = 0
    products = multiply(isa, rows, weights, bits)
    assert not torch.cat([products[2], products[:, 9]]).isfinite().any()
    assert torch.equal(products.nan_to_num(0, 0, 0), expected)


def test_tensors_that_share_a_panel_do_not_disturb_each_other(isa, bits):
    rows, weights = random_matrix(3, 70), random_matrix(45, 70, seed=1)
    assert torch.equal(multiply(isa, rows, weights, bits, pieces=7), multiply(isa, rows, weights, bits))


def test_an_embedding_reads_the_weights_that_a_product_does(isa, bits):
    table = random_matrix(37, 150)
    looked_up = multiply(isa, table, torch.eye(150), 16, row_bits=bits)
    # The avx512 path rounds the looked-up row to bfloat16.
    torch.testing.assert_close(looked_up, stored(isa, table, bits), rtol=2**-8 + 1e-6, atol=0)


def test_rows_of_a_wide_matrix_do_not_depend_on_their_count(isa, bits):
    rows, weights = random_matrix(200, 2100), random_matrix(70, 2100, seed=1)
    together = multiply(isa, rows, weights, bits)
    for count in range(1, 21):
        assert torch.equal(multiply(isa, rows[-count:], weights, bits), together[-count:])


def test_floats_are_not_packed_into_an_nvfp4_matrix(isa):
    program = native.Program(native.Context(isa, 1), 1, 1, 1, [1.0], 0)
    with pytest.raises(ValueError, match="whole blocks"):
        program.new_matrix(4, 24, native.Format.NVFP4)
    with pytest.raises(ValueError, match="do not fit"):
        program.pack(program.new_matrix(4, 32, native.Format.NVFP4), 0, np.zeros((4, 32), np.uint16))


@pytest.mark.parametrize("name", MODELS)
def test_model_matches_the_reference_with_the_stored_weights(backend, bits, name):
    class Stored(SeededWeights):
        def read(self, weight):
            values = super().read(weight)
            if values.dim() == 1:
                return values
            return stored(backend.isa, values, 8 if weight.name in ("table", "head") else bits)

    tokens = random_tokens(MODELS[name], 100)
    expected = extend(load(ReferenceBackend(), MODELS[name], weights=Stored()), tokens)
    error = extend(load(backend, MODELS[name], quantize=f"int{bits}"), tokens) - expected
    # The logits have a spread of about 1.
    assert error.abs().max() < 0.3
    assert error.square().mean().sqrt() < 0.04


def test_int4_keeps_the_embedding_and_the_head_in_int8(backend):
    ends = (Embed(Weight("table", (50, 40))), KeepLogitRows(), Linear((Weight("head", (50, 40)),)))
    description = attrs.evolve(MODELS["odd"], operations=ends, vocab_size=50)
    int4, int8, bf16 = (
        extend(load(backend, description, quantize=quantize), torch.arange(50))
        for quantize in ("int4", "int8", None)
    )
    assert torch.equal(int4, int8)
    assert not torch.equal(int8, bf16)
