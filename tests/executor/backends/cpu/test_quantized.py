"""Floats that are quantised as they load: the stored weights, the integer products and whole models."""

import attrs
import gguf
import pytest
import torch

from executor.backends.reference import ReferenceBackend
from executor.models.operations import Embed, KeepLogitRows, Linear
from executor.models.weights import Weight
from tests.executor.backends.cpu import products
from tests.executor.backends.cpu.products import block_tops, formats, looked_up, random_matrix
from tests.executor.backends.cpu.small_models import (
    MODELS,
    SeededWeights,
    describe,
    extend,
    load,
    random_tokens,
)

loading = pytest.importorskip("executor.backends.cpu.loading")

FORMATS = {8: formats.INT8, 4: formats.INT4}
TWO_LEVELS = {4: formats.K4, 5: formats.K5, 6: formats.K6}
BLOCK = 32
SHAPES = [(1, 1), (5, 31), (16, 64), (67, 33), (130, 200), (19, 2100)]


@pytest.fixture(params=[8, 4], ids="int{}".format)
def bits(request):
    return request.param


def multiply(isa, rows, weights, bits):
    return products.multiply(isa, rows, weights, held_as=FORMATS[bits])


def stored(isa, weights, bits):
    """The values that the codes and scales stand for. A one-hot row loses nothing to quantisation."""
    return multiply(isa, torch.eye(weights.shape[1]), weights, bits).T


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


def test_an_embedding_reads_the_weights_that_a_product_does(isa, bits):
    table = random_matrix(37, 150)
    torch.testing.assert_close(
        looked_up(isa, table, FORMATS[bits]), stored(isa, table, bits), rtol=1e-6, atol=0
    )


def test_rows_of_a_wide_matrix_do_not_depend_on_their_count(isa, bits):
    rows, weights = random_matrix(200, 2100), random_matrix(70, 2100, seed=1)
    together = multiply(isa, rows, weights, bits)
    for count in range(1, 21):
        assert torch.equal(multiply(isa, rows[-count:], weights, bits), together[-count:])


@pytest.mark.parametrize("width", [5, 256, 600])
@pytest.mark.parametrize("size", [1e-3, 1.0, 1e4])
@pytest.mark.parametrize("level_bits", TWO_LEVELS)
@pytest.mark.slow
def test_two_levels_of_scales_round_better_than_one_that_is_larger(isa, level_bits, size, width):
    weights = (random_matrix(300, width) * size).bfloat16().float()
    error = looked_up(isa, weights, TWO_LEVELS[level_bits]) - weights
    # gguf's own quantisers spend more bits on their scales, and search for none.
    kind = gguf.GGMLQuantizationType["Q4_1" if level_bits == 4 else "Q5_1"]
    padded = torch.nn.functional.pad(weights, (0, -width % BLOCK)).numpy()
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(padded, kind), kind))[:, :width] - weights
    assert error.square().sum() < (0.3 if level_bits == 6 else 0.88) * theirs.square().sum() * (
        1 + (width < BLOCK)
    )


@pytest.mark.parametrize("level_bits", TWO_LEVELS)
def test_two_levels_of_scales_hold_zeros_and_constants_and_keep_bad_values(isa, level_bits):
    weights = torch.tensor([0.0, 3.0, -3.0, 1.0, 1.0, 1.0])[:, None].repeat(1, 256)
    weights[3, 40], weights[4, 41], weights[5, :64] = torch.nan, torch.inf, 0
    held = looked_up(isa, weights, TWO_LEVELS[level_bits])
    torch.testing.assert_close(held[[0, 1, 2, 5]], weights[[0, 1, 2, 5]], rtol=0.02, atol=0)
    assert not held[3:5].sum(1).isfinite().any()


def test_q4_k_spends_its_bits_on_values_downs_and_the_head():
    def bits_of(**options):
        chosen = loading.float_formats(describe(64, 256, 512, 4, 4, 64, **options), "q4_k")
        return {weight.name: held_as.bits for weight, held_as in chosen.items() if weight.name[0] != "1"}

    layer = {"0.q": 4.5, "0.k": 4.5, "0.v": 5.5, "0.o": 4.5, "0.gate": 4.5, "0.up": 4.5, "0.down": 5.5}
    assert bits_of() == layer | {"table": 4.5, "head": 6.625}
    assert bits_of(tied=True) == layer | {"table": 6.625}


@pytest.mark.parametrize("quantize", ["int8", "int4", "q4_k"])
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_model_matches_the_reference_with_the_stored_weights(backend, quantize, name):
    held_as = loading.float_formats(MODELS[name], quantize)

    class Stored(SeededWeights):
        def read(self, weight):
            values = super().read(weight)
            return values if values.dim() == 1 else looked_up(backend.isa, values, held_as[weight])

    tokens = random_tokens(MODELS[name], 100)
    expected = extend(load(ReferenceBackend(), MODELS[name], weights=Stored()), tokens)
    error = extend(load(backend, MODELS[name], quantize=quantize), tokens) - expected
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
