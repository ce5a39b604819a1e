"""Quantised weights stay small and exact, and their products lose only the rounding of the inputs."""

import attrs
import gguf
import numpy as np
import pytest
import torch

from executor.backends.reference import ReferenceBackend
from executor.models.formats.fp8 import Fp8
from executor.models.formats.ggml import GgmlBlocks
from executor.models.formats.integers import GroupedIntegers
from executor.models.formats.nvfp4 import Nvfp4
from executor.models.operations import Embed, KeepLogitRows, Linear
from executor.models.weights import Weight
from tests.executor.backends.cpu.products import (
    block_tops,
    formats,
    looked_up,
    multiply,
    native,
    new_program,
    random_matrix,
)
from tests.executor.backends.cpu.small_models import MODELS, SeededWeights, extend, load, random_tokens
from tests.executor.backends.cpu.test_experts_and_nvfp4 import elaborate
from tests.executor.models.families import row_errors

# These bytes of a block begin a float16, which random bytes could make infinite.
HALVES = {
    "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "Q8_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2],
    "Q6_K": [208], "IQ4_NL": [0], "IQ4_XS": [0], "MXFP4": [], "Q3_K": [108],
}  # fmt: skip


def ggml(name):
    def make(outputs, inputs, generator, fill=None):
        kind = gguf.GGMLQuantizationType[name]
        block_inputs, size = gguf.GGML_QUANT_SIZES[kind]
        shape = outputs, inputs // block_inputs, size
        blocks = random_bytes(shape, 256, generator, fill)
        for start in HALVES[name]:
            # Real files have subnormal scales, so half of these are.
            scales = torch.randn(*shape[:2], 1, generator=generator) * 1e-4
            blocks[..., start : start + 2] = scales.half().view(torch.uint8)
        if name == "MXFP4":
            blocks[..., 0] = torch.randint(116, 120, shape[:2], generator=generator)
        return GgmlBlocks(blocks.flatten(1), kind)

    return make


def integers(bits, group, dtype, has_zeros=False):
    def make(outputs, inputs, generator, fill=None):
        shape = outputs, inputs // (group or inputs)
        zeros = random_bytes(shape, 2**bits, generator) if has_zeros else None
        scales = (torch.rand(shape, generator=generator) / 2**bits).to(dtype)
        return GroupedIntegers(random_bytes((outputs, inputs), 2**bits, generator, fill), bits, scales, zeros)

    return make


def fp8(group):
    def make(outputs, inputs, generator, fill=None):
        codes = random_bytes((outputs, inputs), 256, generator, fill)
        codes[codes & 0x7F == 0x7F] -= 1
        scales = torch.rand(outputs, -(-inputs // (group or inputs)), generator=generator) / 448
        return Fp8(codes.view(torch.float8_e4m3fn), scales, group or inputs)

    return make


def nvfp4(outputs, inputs, generator, fill=None):
    scales = random_bytes((outputs, inputs // 16), 0x7F, generator).view(torch.float8_e4m3fn)
    return Nvfp4(random_bytes((outputs, inputs // 2), 256, generator, fill), scales, 2.0**-10, None, False)


def random_bytes(shape, limit, generator, fill=None):
    values = torch.randint(limit, shape, generator=generator, dtype=torch.uint8)
    return values if fill is None else values.fill_(fill % limit)


# Each has its maker, and a width that ends in a short stripe if its blocks allow one.
KINDS = {
    **{name: (ggml(name), 768 if name[-2:] in ("_K", "XS") else 608) for name in HALVES if name != "Q3_K"},
    "int4 by 32": (integers(4, 32, torch.bfloat16), 608),
    "int4 by 96": (integers(4, 96, torch.float16), 576),
    "int4 by row": (integers(4, None, torch.float32), 600),
    "uint4 by 32": (integers(4, 32, torch.float16, True), 608),
    "uint4 by 128": (integers(4, 128, torch.float16, True), 640),
    "int8 by row": (integers(8, None, torch.bfloat16), 601),
    "uint8 by 512": (integers(8, 512, torch.bfloat16, True), 1024),
    "fp8 by 128": (fp8(128), 601),
    "fp8 by row": (fp8(None), 601),
    "nvfp4": (nvfp4, 592),
}


@pytest.fixture(params=KINDS)
def make(request):
    maker, width = KINDS[request.param]
    return lambda outputs, inputs=width, **more: maker(
        outputs, inputs, torch.Generator().manual_seed(0), **more
    )


def test_every_ggml_type_with_a_kernel_is_tested():
    assert native.ggml_formats().keys() <= KINDS.keys()


def test_an_embedding_reads_exactly_the_stored_weights(isa, make):
    stored = make(37)
    assert torch.equal(looked_up(isa, stored), stored.decode())


def test_the_smallest_and_largest_mxfp4_scales_are_exact(isa):
    stored = KINDS["MXFP4"][0](5, 32, torch.Generator().manual_seed(0))
    stored.blocks[:, 0] = torch.tensor([0, 1, 2, 127, 250])
    assert torch.equal(looked_up(isa, stored), stored.decode())


@pytest.mark.slow
def test_a_product_meets_the_stored_weights(isa, make):
    """A one-hot row loses nothing to rounding."""
    stored = make(70)
    error = multiply(isa, 127 * torch.eye(stored.shape[1]), stored).T / 127 - stored.decode()
    assert (error.abs() <= 1e-6 * block_tops(stored.decode())).all()


def test_products_lose_only_the_rounding_of_their_inputs(isa, make):
    stored = make(70)
    rows, weights = random_matrix(23, stored.shape[1]), stored.decode().double()
    rows[:, 7::100] *= 64
    bits = native.Context(isa, 1).operand_bits(formats.exact_format(stored).codes) or 24
    most_error = block_tops(rows).double() * (0.5 / (2 ** (bits - 1) - 1) + 2e-6) @ weights.abs().T
    assert ((multiply(isa, rows, stored) - rows.double() @ weights.T).abs() <= most_error).all()


@pytest.mark.parametrize("fill", [0x00, 0x77, 0x80, 0xFF])
def test_extreme_codes_times_extreme_inputs_do_not_overflow(isa, make, fill):
    stored = make(3, fill=fill)
    if isinstance(stored, GgmlBlocks) and stored.kind.name == "Q6_K":
        stored.blocks.view(3, -1, 210)[..., 192:208] = 100  # Scales of zero would hide the codes.
    signs = (-1.0) ** (torch.arange(stored.shape[1]) // torch.tensor([1, 2, 8, 16, 2000])[:, None])
    rows, weights = torch.cat([signs, -signs]), stored.decode().double()
    error = multiply(isa, rows, stored) - rows.double() @ weights.T
    assert (error.abs() <= 1e-5 * weights.abs().sum(1)).all()


@pytest.mark.slow
def test_no_bit_depends_on_the_other_rows_or_the_threads(isa, make):
    stored = make(70)
    rows = random_matrix(200, stored.shape[1])
    together = multiply(isa, rows, stored, threads=2)
    for count in range(1, 15):
        assert torch.equal(multiply(isa, rows[-count:], stored), together[-count:])


def test_weights_stay_near_their_stored_size(make):
    stored, program = make(64, 1536), new_program("portable")
    size = sum(tensor.nbytes for tensor in stored.tensors.values())
    if isinstance(stored, GroupedIntegers):  # Checkpoints pack these, and give FP8 one scale for many rows.
        size -= (stored.codes.numel() + (0 if stored.zeros is None else stored.zeros.numel())) * (
            1 - stored.bits / 8
        )
    held = program.matrix_bytes(formats.new_matrix(program, stored, formats.BF16))
    assert held <= (1.06 if isinstance(stored, GgmlBlocks) else 1.2) * size


def test_the_parts_of_a_fused_matrix_keep_their_own_formats(isa):
    generator, rows = torch.Generator().manual_seed(0), random_matrix(9, 512)
    names = ["Q4_K", "Q4_K", "Q6_K", "Q8_0", "fp8 by 128", "Q4_0"]
    parts = [*(KINDS[name][0](21, 512, generator) for name in names), random_matrix(5, 512)]
    assert torch.equal(
        multiply(isa, rows, *parts), torch.cat([multiply(isa, rows, part) for part in parts], 1)
    )


def test_a_long_tensor_is_packed_in_slices(isa, make, monkeypatch):
    monkeypatch.setattr(formats, "SLICE_ROWS", 32)
    assert torch.equal(looked_up(isa, make(70)), make(70).decode())


def test_a_nan_code_spoils_its_own_output(isa):
    stored = fp8(128)(20, 256, torch.Generator().manual_seed(0))
    stored.codes[9, 3] = torch.nan
    assert multiply(isa, random_matrix(1, 256), stored)[0].isnan().nonzero().tolist() == [[9]]


def test_a_model_with_another_type_for_each_matrix_matches_the_reference(backend):
    description, makers = elaborate(256, 256), [maker for maker, _ in KINDS.values()]
    makers.remove(KINDS["int4 by 96"][0])
    makers.remove(KINDS["uint8 by 512"][0])

    class Mixed(SeededWeights):
        def read(self, weight):
            if weight.shape[1:] != (256,) or weight.name == "router":
                return super().read(weight)
            number = description.weights.index(weight)
            return makers[number % len(makers)](*weight.shape, torch.Generator().manual_seed(number))

    tokens = random_tokens(description, 40)
    ours, expected = (
        extend(load(b, description, weights=Mixed()), tokens) for b in (backend, ReferenceBackend())
    )
    assert row_errors(ours, expected).median() < 0.08


def test_other_types_are_widened_with_one_line_that_gives_the_cost(backend, caplog):
    table = Weight("table", (4096, 512))
    stored = ggml("Q3_K")(*table.shape, torch.Generator().manual_seed(0))

    class Source:
        def __init__(self, stored):
            self.read = lambda weight: stored

    operations = Embed(table), KeepLogitRows(), Linear((table,))
    description = attrs.evolve(MODELS["odd"], operations=operations, vocab_size=4096)
    ours, expected = (
        extend(load(backend, description, weights=Source(s)), torch.arange(9))
        for s in (stored, stored.decode())
    )
    assert torch.equal(ours, expected)
    assert caplog.messages == ["no cpu kernel takes Q3_K, so widening them takes 3 MiB more memory"]


def test_sources_that_do_not_fit_are_refused(isa):
    program, q8_0 = new_program(isa), native.ggml_formats()["Q8_0"]
    matrix = program.new_matrix(20, 64, q8_0, 1)
    blocks, codes, scales = (
        np.zeros((4, 68), np.uint8),
        np.zeros((4, 64), np.uint8),
        np.zeros((4, 2), np.uint32),
    )
    for attempt in (
        lambda: program.pack_ggml(matrix, 0, "Q8_0", blocks[:, :34].copy()),
        lambda: program.pack_ggml(matrix, 0, "Q4_0", blocks[:, :36].copy()),
        lambda: program.pack_ggml(matrix, 0, "Q9_9", blocks),
        lambda: program.pack_ggml(matrix, 8, "Q8_0", blocks),
        lambda: program.pack_ggml(matrix, 32, "Q8_0", blocks),
        lambda: program.pack_ggml(matrix, 16, "Q8_0", np.zeros((5, 68), np.uint8)),
        lambda: program.pack_floats(matrix, 0, np.zeros((4, 64), np.uint16)),
        lambda: program.pack_codes(matrix, 0, codes, scales[:3], None),
        lambda: program.pack_codes(matrix, 0, codes[:, :32].copy(), scales, None),
        lambda: program.decode(matrix, 20, np.zeros(64, np.float32)),
        lambda: program.new_matrix(4, 64, native.Format(native.Codes.INT8, native.Scales.FP16, 16), 1),
        lambda: program.new_matrix(4, 64, native.Format(native.Codes.INT8, native.Scales.FP16, 96), 1),
        lambda: program.new_matrix(4, 64, native.Format(native.Codes.UINT4, native.Scales.FP16, 32), 1),
    ):
        with pytest.raises(ValueError, match=r"fit|no format|scale|no such row"):
            attempt()
