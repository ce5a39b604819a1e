"""The operations beyond Llama's, and NVFP4, at awkward sizes."""

import itertools
import zlib

import attrs
import numpy as np
import pytest
import torch

from executor.backends.cpu import CpuBackend
from executor.backends.reference import ReferenceBackend
from executor.models import operations as op
from executor.models.formats.nvfp4 import Nvfp4
from executor.models.weights import Weight
from tests.executor.backends.cpu.small_models import (
    MODELS,
    SeededWeights,
    describe,
    extend,
    load,
    random_tokens,
)
from tests.executor.models.families import row_errors


def elaborate(hidden, inner, experts=5, top_k=3):
    """The first layer has every extra operation, and the second has experts. A head outgrows `hidden`."""
    plain = describe(67, hidden, inner, heads=2, kv_heads=1, head_dim=56)
    embed, norm, qkv, attend, out, second_norm, gate_up, _, down, *rest = plain.operations
    parts = [
        op.Expert(
            *(Weight(f"{n}.{name}", (inner, hidden)) for name in "gu"), Weight(f"{n}.d", (hidden, inner))
        )
        for n in range(experts)
    ]
    operations = [
        *(embed, op.Scale(3.0), norm, qkv, op.Bias((Weight("bias", (224,)),))),
        *(op.HeadNorm(56, ((2, Weight("q_norm", (56,))), (1, Weight("k_norm", (56,)))), 1e-5), attend, out),
        *(op.Norm(Weight("after", (hidden,)), 1e-5), second_norm, gate_up, op.GeluGate(), down),
        *(*rest[:5], op.Mixture(Weight("router", (experts, hidden)), tuple(parts), top_k, False), *rest[-3:]),
    ]
    return attrs.evolve(plain, operations=tuple(operations), logit_cap=2.0)


class SeededNvfp4(SeededWeights):
    """Every code, and block scales from subnormal to the largest."""

    def read(self, weight):
        if len(weight.shape) == 1 or weight.name == "router":
            return super().read(weight)
        (outputs, inputs), generator = (
            weight.shape,
            torch.Generator().manual_seed(zlib.crc32(weight.name.encode())),
        )
        codes = torch.randint(256, (outputs, inputs // 2), generator=generator, dtype=torch.uint8)
        scales = torch.randint(0x7F, (outputs, inputs // 16), generator=generator, dtype=torch.uint8)
        overall = (200 + 100 * torch.rand(1, generator=generator).item()) * inputs**0.5
        return Nvfp4(codes, scales.view(torch.float8_e4m3fn), overall, None, divides=True)


CASES = {
    "floats": (elaborate(37, 21), SeededWeights()),
    "more experts than width": (elaborate(9, 3, experts=300, top_k=7), SeededWeights()),
    "nvfp4": (elaborate(48, 1808), SeededNvfp4()),  # Odd numbers of blocks, and more than one turn of them.
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_logits_match_the_reference(backend, case):
    description, weights = CASES[case]
    tokens = random_tokens(description, 60)
    ours, expected = (
        extend(load(b, description, weights=weights), tokens) for b in (backend, ReferenceBackend())
    )
    assert row_errors(ours, expected).quantile(0.8) < 0.03  # Rounding may send the odd row to another expert.


@pytest.mark.parametrize(("case", "quantize"), [*((case, None) for case in CASES), ("floats", "int4")])
@pytest.mark.slow
def test_no_bit_depends_on_the_other_rows_or_the_threads(backend, case, quantize):
    description, weights = CASES[case]
    tokens = random_tokens(description, 400)  # An expert's share is more than one block of rows.
    together = extend(load(backend, description, weights=weights, quantize=quantize), tokens)
    alone = load(CpuBackend(threads=1, isa=backend.isa), description, weights=weights, quantize=quantize)
    starts = [*range(12), 19, 32, 400]
    parts = [extend(alone, tokens[start:end], start) for start, end in itertools.pairwise(starts)]
    assert together.isfinite().all()
    assert torch.equal(torch.cat(parts), together)


def test_nvfp4_weights_are_held_exactly(backend):
    """Token t is 127 times the t-th unit vector, which 8-bit inputs hold exactly too."""
    head = Weight("head", (37, 80))

    class Units(SeededNvfp4):
        def read(self, weight):
            return super().read(weight) if weight is head else 127 * torch.eye(80)

    operations = op.Embed(Weight("table", (80, 80))), op.KeepLogitRows(), op.Linear((head,))
    model = load(backend, attrs.evolve(MODELS["odd"], operations=operations, vocab_size=37), weights=Units())
    assert torch.allclose(
        extend(model, torch.arange(80)).T / 127, Units().read(head).decode(), rtol=5e-7, atol=0
    )


def test_a_router_full_of_nan_gives_nan_and_reads_no_stray_expert(backend):
    class Broken(SeededWeights):
        def read(self, weight):
            return super().read(weight) * (torch.nan if weight.name == "router" else 1)

    assert extend(load(backend, CASES["floats"][0], weights=Broken()), torch.arange(9)).isnan().all()


def test_sharded_experts_are_checked(backend):
    model = load(backend, elaborate(37, 21, experts=6).sharded(1, 2))
    with pytest.raises(ValueError, match="sharded experts need an exchange"):
        extend(model, torch.arange(3))
    rows = np.zeros((1, 37), np.float32)
    for mixture, x, expert, message in [
        (0, rows, 2, "does not hold the expert"),
        (0, rows, 6, "does not hold the expert"),
        (0, rows, -1, "does not hold the expert"),
        (1, rows, 3, "mixture 1 is outside"),
        (0, rows[:, :36].copy(), 3, "the hidden width"),
        (0, rows[:0], 3, "each row needs one expert"),
    ]:
        with pytest.raises(ValueError, match=message):
            model._program.run_experts(mixture, x, np.array([expert]), rows.copy())
