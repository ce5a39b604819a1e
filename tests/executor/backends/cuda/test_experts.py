"""Every expert kernel of the table, alone and in graphs."""

import attrs
import pytest
import torch

from executor import Checkpoint
from executor.backends.cuda import expert_kernels, expert_weights
from executor.backends.cuda.expert_kernels import EXPERT_KERNELS
from executor.backends.kept_weights import NVFP4
from executor.backends.kernel_table import BATCH_INVARIANT, KERNELS
from executor.backends.reference.experts import route, run_held
from executor.models.description import Precision
from executor.models.weights import as_floats
from phases import Chain, Phase
from phases.contract.kernels import GATE_UP, UP_GATE
from tests.executor.backends.cuda import recorded_graph, stand_in_experts
from tests.executor.backends.cuda.stand_in import install, stand_in_backend
from tests.executor.models.families import FAMILIES, SIZES
from tests.executor.models.nvfp4_checkpoints import USUAL, write_compressed_tensors
from tests.executor.test_conformance import GREEDY
from tests.executor.tiny import CONFIG, PROMPTS, tiny_engine, tokens

ENTRIES = {entry.kernel.name: entry for entry in KERNELS if entry.backend == "cuda" and entry.experts}
FOR_NVFP4 = [name for name, entry in ENTRIES.items() if entry.keeps in (NVFP4, None)]
MAX_ERROR = {False: 0.02, True: 0.25}  # By whether inputs are rounded to four bits, twice.


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    install()
    write_compressed_tensors(directory := tmp_path_factory.mktemp("nvfp4"), "qwen3_moe")
    return Checkpoint.open(directory)


def error_of(name, checkpoint, rank=0, ranks=1, layout=None, rows=37):
    description, source = checkpoint.description.sharded(rank, ranks), checkpoint.open_weights()
    mixture, generator = description.mixtures[1], torch.Generator().manual_seed(0)
    x = torch.randn(rows, description.hidden_size, generator=generator).bfloat16()
    experts, weights = route(mixture, {}, torch.randn(rows, 6, generator=generator))

    floats = {weight: as_floats(source.read(weight)).float() for weight in description.weights}
    outputs = run_held(description, floats, 1, x.float().repeat_interleave(2, 0), experts.flatten())
    is_held = experts // len(mixture.experts) == rank
    expected = (outputs.view(rows, 2, -1) * weights[..., None]).where(is_held[..., None], 0).sum(1)

    kernel = EXPERT_KERNELS[name]
    stored = [[source.read(weight) for weight in (e.gate, e.up, e.down)] for e in mixture.experts]
    held = kernel.form.load(stored, layout or ENTRIES[name].kernel.layout, torch.device("cpu"))
    if layout:
        held = attrs.evolve(held, layout=ENTRIES[name].kernel.layout)
    error = (kernel.multiply(mixture, held, x, experts.int(), weights) - expected).norm() / expected.norm()
    return error.nan_to_num(torch.inf)


@pytest.mark.parametrize("family", ["gemma4-experts", "gpt_oss"])
def test_quantised_kernels_are_not_chosen_for_another_gate_or_for_biases(family):
    sizes = {"intermediate_size": 128, "moe_intermediate_size": 128}
    model = attrs.evolve(
        Checkpoint.random(SIZES | FAMILIES[family] | sizes).description, precision=Precision.NVFP4
    )
    assert "SiLU" in ENTRIES["cutlass-nvfp4"].unfit(model, "cuda", (10, 0))


def test_the_table_and_the_back_end_list_the_same_kernels():
    assert {*ENTRIES, BATCH_INVARIANT} == EXPERT_KERNELS.keys()


@pytest.mark.parametrize("name", FOR_NVFP4)
@pytest.mark.parametrize(("rank", "ranks", "rows"), [(0, 1, 37), (0, 1, 1), (0, 2, 150), (2, 3, 9)])
@pytest.mark.slow
def test_a_kernel_gives_its_own_experts_share(checkpoint, name, rank, ranks, rows):
    assert error_of(name, checkpoint, rank, ranks, rows=rows) < MAX_ERROR[ENTRIES[name].keeps is NVFP4]


@pytest.mark.parametrize("name", [name for name, entry in ENTRIES.items() if entry.keeps is NVFP4])
class TestPlantedMistakes:
    def test_the_other_order_of_gate_and_up(self, checkpoint, name):
        other = GATE_UP if ENTRIES[name].kernel.layout == UP_GATE else UP_GATE
        assert error_of(name, checkpoint, layout=other) > 1.5 * MAX_ERROR[True]

    def test_block_scales_in_row_order(self, checkpoint, name, monkeypatch):
        monkeypatch.setattr(expert_weights, "_swizzled", lambda scales: scales)
        assert error_of(name, checkpoint) > 1.5 * MAX_ERROR[True]

    def test_scales_of_the_neighbouring_expert(self, checkpoint, name, monkeypatch):
        made = expert_weights.Fp4Projection
        monkeypatch.setattr(
            expert_weights, "Fp4Projection", lambda *parts: made(*parts[:3], parts[3].roll(1))
        )
        assert error_of(name, checkpoint) > 1.5 * MAX_ERROR[True]


def test_the_masked_gemm_is_held_to_its_real_signature(checkpoint):
    signature = stand_in_experts.masked_gemm_signature()
    assert {"lhs", "masked_m", "sf_vec_size", "alpha"} <= signature.parameters.keys()
    with pytest.raises(TypeError, match=r"missing .* 'ab_dtype'"):
        signature.bind(1, 2, 3, 4)
    with pytest.raises(TypeError, match="unexpected keyword argument 'alphas'"):
        signature.bind_partial(alphas=1)


@pytest.mark.parametrize(
    ("capability", "kernels", "expected"),
    [
        ((8, 0), None, ["grouped-mm-eager", "batched-mm"]),
        ((9, 0), None, ["grouped-mm", "grouped-mm"]),
        ((10, 0), None, ["cutlass-nvfp4", "cutedsl-nvfp4-swapped"]),
        ((10, 0), ["cutedsl-nvfp4", "grouped-mm"], ["grouped-mm", "cutedsl-nvfp4"]),
        ((12, 0), None, ["cutlass-nvfp4", "cutlass-nvfp4"]),
    ],
)
@pytest.mark.slow
def test_each_phase_runs_its_kernel_and_graphs_change_nothing(
    checkpoint, monkeypatch, capability, kernels, expected
):
    captured = set()
    for name, kernel in EXPERT_KERNELS.items():

        def noting(*arguments, name=name, kernel=kernel):
            captured.update([name] if recorded_graph._recorders else [])
            return kernel.multiply(*arguments)

        monkeypatch.setitem(expert_kernels.EXPERT_KERNELS, name, attrs.evolve(kernel, multiply=noting))
    runs, steps = [], []
    for graphs in (True, False):
        backend = stand_in_backend(graphs, capability=capability)
        engine = tiny_engine(
            backend, checkpoint, draft="lookup", shape=Chain(2), max_batch=2, kernels=kernels
        )
        engine.observe(steps.append)
        runs.append(
            tokens(engine.generate(PROMPTS[::2], attrs.evolve(GREEDY, max_tokens=8, logit_bias={8: 3})))
        )
    ran = {(step.row.target, forward.kernel) for step in steps for forward in step.outcome.report.forwards}
    assert ran == {(Phase.EXTEND, expected[0]), (Phase.DECODE, expected[1]), (Phase.VERIFY, expected[1])}
    assert captured == {expected[1]}
    assert runs[0] == runs[1]


def test_an_excluded_layer_and_a_dense_drafter_run_beside_fp4_kernels(tmp_path):
    write_compressed_tensors(tmp_path, "qwen3_moe", ignore=[*USUAL, r"re:.*layers\.0\."])
    drafter = Checkpoint.random(CONFIG)
    engine = tiny_engine(
        stand_in_backend(capability=(10, 0)), Checkpoint.open(tmp_path), draft=drafter, max_batch=1
    )
    (result,) = engine.generate([PROMPTS[0]], attrs.evolve(GREEDY, max_tokens=5))
    assert (len(result.token_ids), result.error, result.stats.drafted > 0) == (5, None, True)
