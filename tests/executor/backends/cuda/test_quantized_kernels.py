"""The FP8 and integer kernels of the table, alone and in graphs."""

import functools

import attrs
import pytest
import torch

from benchmarks.gpu_check.parts import PARTS
from executor import Checkpoint
from executor.backends.cuda.linear_kernels import LINEAR_KERNELS
from executor.backends.kernel_table import KERNELS
from executor.backends.reference import ReferenceBackend
from executor.models.formats.integers import GroupedIntegers
from executor.models.operations import Linear
from phases import Chain, Phase
from tests.executor.backends.cuda.gpu_check import StandInRig
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.backends.cuda.stand_in_kernels import MisreadError
from tests.executor.backends.cuda.stand_in_quantized import TorchOnCuda
from tests.executor.backends.cuda.test_experts import error_of
from tests.executor.models.families import IDS, row_errors
from tests.executor.models.logits import logits_of
from tests.executor.models.quantized_checkpoints import write, write_compressed, write_fp8
from tests.executor.test_conformance import GREEDY
from tests.executor.tiny import PROMPTS, tiny_engine, tokens

# Each has a checkpoint, a GPU, the kernel that they take, and the error that rounding its inputs may cause.
DENSE = [
    ("fp8", (9, 0), "deepgemm-fp8", 0.04),
    ("fp8", (10, 0), "groupwise-fp8", 0.04),
    ("fp8-channel", (8, 9), "scaled-mm-fp8", 0.04),
    ("w8a8", (8, 0), "int-mm-int8", 0.015),
    ("awq", (8, 0), "tinygemm-int4", 0.008),
]
VARIANTS = [
    ("fp8", (12, 0), "groupwise-fp8", 0.04),
    ("fp8-tensor", (12, 0), "scaled-mm-fp8", 0.04),
    ("w4a16-channel", (9, 0), "tinygemm-int4", 0.008),
    ("several-groups", (9, 0), "tinygemm-int4", 0.008),
]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def cached(case):
        write(case, directory := tmp_path_factory.mktemp(case))
        return Checkpoint.open(directory)

    return cached


def test_the_table_and_the_back_end_list_the_same_kernels():
    in_table = {entry.kernel.name for entry in KERNELS if entry.keeps and not entry.experts}
    assert in_table == LINEAR_KERNELS.keys() == {name for _, _, name, _ in DENSE}


@pytest.mark.parametrize(("case", "gpu", "name", "limit"), DENSE + VARIANTS)
def test_a_kernel_multiplies_by_the_fused_gate_and_up(checkpoint, case, gpu, name, limit):
    description, source = checkpoint(case).description, checkpoint(case).open_weights()
    assert stand_in_backend(capability=gpu).choose_kernels(description)[Phase.DECODE].name == name
    (fused,) = [
        op.weights for op in description.operations if isinstance(op, Linear) and len(op.weights) == 2
    ]
    parts = [source.read(weight) for weight in fused]
    matrix, floats = LINEAR_KERNELS[name](parts), torch.cat([part.decode() for part in parts])
    for rows in (1, 6, 32):
        # Rows differ in size by more than FP8's range, and filler rows may be zeros.
        x = torch.randn(rows, 256, generator=torch.Generator().manual_seed(0))
        x = (x * 100.0 ** (torch.arange(rows)[:, None] % 5 - 2)).bfloat16()
        x[3:4] = 0
        product, expected = matrix.multiply(x), x.float() @ floats.T
        assert (product.dtype, product.is_contiguous()) == (torch.bfloat16, True)
        assert ((product - expected).norm(dim=1) <= limit * expected.norm(dim=1)).all()


@pytest.mark.parametrize("inputs", [96, 576])
def test_4_bit_inputs_need_not_be_a_multiple_of_128(inputs):
    stand_in_backend()
    codes = torch.randint(16, (32, inputs), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    part = GroupedIntegers(codes, 4, torch.full((32, 1), 0.5))
    product = LINEAR_KERNELS["tinygemm-int4"]([part]).multiply(torch.eye(inputs).bfloat16())
    assert product.T.float().equal(part.decode())


def test_the_stand_ins_refuse_what_torch_refuses_on_a_gpu():
    a, scales = torch.ones(16, 32).to(torch.float8_e4m3fn), torch.ones(16, 1)
    with pytest.raises(RuntimeError, match="col_major"):
        TorchOnCuda._scaled_mm(a, a.T.contiguous(), scales, scales.T)
    with pytest.raises(RuntimeError, match="uint8"):
        TorchOnCuda._convert_weight_to_int4pack(torch.ones(8, 64).int(), 8)
    with pytest.raises(MisreadError, match="sizes"):
        TorchOnCuda._int_mm(a.view(torch.int8), a.view(torch.int8).T)


@pytest.fixture(scope="module")
def six_experts(tmp_path_factory):
    write_fp8(directory := tmp_path_factory.mktemp("fp8"), "qwen3_moe", num_experts=6, num_hidden_layers=2)
    return Checkpoint.open(directory)


@pytest.mark.parametrize(("rank", "ranks", "rows"), [(0, 1, 37), (0, 1, 1), (2, 3, 9)])
def test_fp8_experts_give_their_own_share(six_experts, rank, ranks, rows):
    stand_in_backend(capability=(9, 0))
    assert error_of("cutlass-fp8", six_experts, rank, ranks, rows=rows) < 0.08
    assert error_of("cutlass-fp8", six_experts, rank, ranks, "gate-up", rows) > 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "gpu", "name"), [row[:3] for row in DENSE] + [("fp8-experts", (9, 0), "cutlass-fp8")]
)
def test_every_phase_reports_the_kernel_and_graphs_change_nothing(checkpoint, case, gpu, name):
    runs, steps = [], []
    for graphs in (False, True):
        backend = stand_in_backend(graphs, capability=gpu)
        engine = tiny_engine(backend, checkpoint(case), draft="lookup", shape=Chain(2), max_batch=1)
        engine.observe(steps.append)
        runs.append(
            tokens(engine.generate(PROMPTS[:1], attrs.evolve(GREEDY, max_tokens=8, logit_bias={8: 9})))
        )
    ran = {(step.row.target, forward.kernel) for step in steps for forward in step.outcome.report.forwards}
    assert ran == {(Phase.EXTEND, name), (Phase.DECODE, name), (Phase.VERIFY, name)}
    assert backend.replayed[Phase.VERIFY] > 0 == backend.eager[Phase.VERIFY]
    assert runs[0] == runs[1]


@pytest.mark.parametrize(
    ("case", "gpu", "name"),
    [
        ("fp8", (8, 9), "cublas"),
        ("fp8", (11, 0), "cublas"),
        ("fp8-channel", (8, 6), "cublas"),
        ("fp8-weights-only", (9, 0), "cublas"),
        ("w8a16", (9, 0), "cublas"),
        ("w8a8-asymmetric", (9, 0), "cublas"),
        ("w4a16-short-groups", (9, 0), "cublas"),
        ("awq-experts", (9, 0), "grouped-mm"),
        ("fp8-experts", (10, 0), "grouped-mm"),
    ],
)
def test_a_form_without_a_kernel_is_widened(checkpoint, case, gpu, name):
    choice = stand_in_backend(capability=gpu).choose_kernels(checkpoint(case).description)
    assert {kernel.name for kernel in choice.values()} == {name}


def test_a_part_that_is_left_as_floats_widens_no_other(tmp_path):
    write_compressed(tmp_path, "qwen3", {"W4A16": ["Linear"]}, ignore=["lm_head", r"re:.*k_proj"])
    model, backend = Checkpoint.open(tmp_path), stand_in_backend()
    held = backend.load(model.description, model.open_weights())._layers.quantized
    assert {weight.name.split(".")[-2][0] for run in held for weight in run} == set("qvogud")
    assert row_errors(logits_of(backend, model, IDS), logits_of(ReferenceBackend(), model, IDS)).max() < 0.04


def test_naming_cublas_widens_and_so_does_quantising_the_head_alone(checkpoint, tmp_path):
    write_compressed(tmp_path, "qwen3", {"W4A16": ["lm_head"]}, ignore=[])
    for model, kernels in [(checkpoint("awq"), ["cublas"]), (Checkpoint.open(tmp_path), None)]:
        engine, steps = tiny_engine(stand_in_backend(graphs=False), model, kernels=kernels), []
        engine.observe(steps.append)
        engine.generate(PROMPTS[:1], attrs.evolve(GREEDY, max_tokens=2))
        assert {forward.kernel for step in steps for forward in step.outcome.report.forwards} == {"cublas"}


@pytest.mark.parametrize(
    "case", ["fp8", "fp8-block", "fp8-experts", "awq", "awq-experts", "w4a16", "w8a8", "w8a16"]
)
@pytest.mark.slow
def test_the_estimate_is_what_the_weights_take(checkpoint, case):
    backend, description = stand_in_backend(), checkpoint(case).description
    layers = backend.load(description, checkpoint(case).open_weights())._layers
    experts = (held for mixture in layers._mixtures for held in mixture._held.values())
    holders = [layers._fused, *map(vars, layers.quantized.values()), *(attrs.asdict(e) for e in experts)]
    held = sum(value.nbytes for holder in holders for value in holder.values() if torch.is_tensor(value))
    assert 0.96 * held < backend.weight_bytes(description, None) <= held


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "name"), [(gpu, name) for _, gpu, name, _ in DENSE] + [((9, 0), "cutlass-fp8")]
)
def test_the_gpu_check_of_each_kernel_passes_on_the_stand_ins(gpu, name):
    figures = PARTS["weights"](StandInRig(gpu))[f"kernel {name}"]()
    assert figures["passed"], figures
