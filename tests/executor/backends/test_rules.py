"""Mistakes planted in the back ends' own source break `plan-before-run` and `kernel-phase` in a real step."""

import attrs
import pytest

from executor import Checkpoint, SamplingParams
from executor.backends import kernel_table
from executor.backends.cpu import loading
from executor.backends.cpu.model import CpuModel
from executor.backends.cuda.attention import PagedAttention
from executor.backends.cuda.graph_runner import GraphRunner
from executor.backends.cuda.layers import Layers
from executor.backends.cuda.mixture import MixtureLayer
from executor.backends.reference.attention import Caches
from executor.backends.reference.model import ReferenceModel
from executor.models.operations import Scale
from phases import InvalidInputError, Phase, Rule, RuleViolationError
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.models.families import FAMILIES, SIZES
from tests.executor.models.nvfp4_checkpoints import USUAL, write_compressed_tensors
from tests.executor.tiny import (
    BACKENDS,
    CONFIG,
    TARGET,
    TREE,
    drain,
    every_backend,
    tiny_engine,
    tokens,
    windowed,
)

PARAMS = SamplingParams(max_tokens=6)
PROMPT = [1, 2, 3, 4, 5, 6, 7]


def two_windows():
    """Layers 0 and 2 have a window, a cap and a scale of their own, and layer 1 has none."""
    model = windowed(Checkpoint.random(CONFIG | {"num_hidden_layers": 3}))
    settings = model.description.attentions[0].settings
    operations = tuple(
        attrs.evolve(operation, settings=settings) if getattr(operation, "cache", None) == 2 else operation
        for operation in model.description.operations
    )
    return attrs.evolve(model, description=attrs.evolve(model.description, operations=operations))


def violation(backend, model, **options):
    """Warm-up is kept short, but on `cuda` its steps may be the ones that break the rule."""
    with pytest.raises(RuleViolationError) as caught:
        tiny_engine(backend, model, max_batch=1, **options).generate([PROMPT], PARAMS)
    return caught.value


@every_backend
def test_an_honest_forward_reports_its_lengths_and_every_group(backend):
    engine, steps = tiny_engine(backend, two_windows(), max_batch=2), []
    engine.observe(steps.append)
    # Thirty rows take several of the native kernel's tasks.
    tokens(engine.generate([[1] * 30, PROMPT], SamplingParams(max_tokens=2)))
    ran = [forward.ran for step in steps for forward in step.outcome.report.forwards]
    assert [(own.rows, own.kv_lens) for own in ran] == [((30, 7), (30, 7)), ((1, 1), (31, 8))]
    for own in ran:
        assert [attrs.astuple(settings) for settings in own.settings] == [
            (pytest.approx(0.2), 5, 3.0, True),
            (0.125, None, None, True),
        ]


ATTENTION_CODE = {"reference": Caches.attend, "cpu": loading.build_program}
LAYER = {"reference": "attend.cache", "cpu": "cache"}


@pytest.mark.parametrize("backend", ATTENTION_CODE)
@pytest.mark.parametrize(("setting", "wrong"), [("window", "None"), ("soft_cap", "None"), ("scale", "0.125")])
@pytest.mark.parametrize("layers", [(0, 2), (2,)], ids=["every-layer", "one-layer"])
def test_attention_that_loses_a_setting(plant, backend, setting, wrong, layers):
    right = f"settings.{setting}"
    plant(ATTENTION_CODE[backend], right, f"({wrong} if {LAYER[backend]} in {layers} else {right})")
    broken = violation(backend, two_windows())
    assert (broken.rule, broken.phase) == (Rule.PLAN_BEFORE_RUN, Phase.EXTEND)


@pytest.mark.parametrize(
    "argument",
    [
        "window_left=-1 if window is None else window - 1,",
        "logits_soft_cap=self._settings.soft_cap,",
        "sm_scale=self._settings.scale,",
    ],
)
@pytest.mark.parametrize("phase", [Phase.EXTEND, Phase.DECODE], ids=["eager", "replayed"])
def test_a_flashinfer_plan_made_without_a_setting(plant, argument, phase):
    engine = tiny_engine("cuda", two_windows(), max_batch=1)
    engine.submit(PROMPT, PARAMS)
    if phase == Phase.DECODE:
        engine.step()
    plant(PagedAttention.plan, argument, "")
    with pytest.raises(RuleViolationError) as caught:
        drain(engine)
    assert (caught.value.rule, caught.value.phase) == (Rule.PLAN_BEFORE_RUN, phase)


@pytest.mark.parametrize(
    ("backend", "function", "right", "wrong", "phase"),
    [
        ("reference", ReferenceModel._plan, "batch.kv_lens, starts", "[7], starts", Phase.DECODE),
        ("reference", ReferenceModel._plan, "kv_lens, settings)", "kv_lens, layers[1])", Phase.EXTEND),
        ("cpu", CpuModel._plan, "batch.kv_lens", "[n + 1 for n in batch.kv_lens]", Phase.EXTEND),
        ("cuda", PagedAttention._last_page_lens, "(kv_len - 1)", "kv_len", Phase.EXTEND),
        ("cuda", Layers._attend, "AttentionGroup.of(attend)", "self.caches.groups[0]", Phase.EXTEND),
        ("cuda", GraphRunner.__init__, "page_size, window)", "page_size, None)", Phase.VERIFY),
    ],
    ids=[
        "short-slots",
        "one-plan-for-all",
        "long-kv",
        "last-page",
        "one-wrapper-for-all",
        "mask-without-window",
    ],
)
def test_other_plans_that_do_not_fit_their_forward(plant, backend, function, right, wrong, phase):
    plant(function, right, wrong)
    options = {"draft": TARGET, "shape": TREE} if phase == Phase.VERIFY else {}
    broken = violation(backend, two_windows(), **options)
    assert (broken.rule, broken.phase) == (Rule.PLAN_BEFORE_RUN, phase)


@every_backend
def test_a_kernel_that_the_table_chooses_and_the_back_end_ignores(monkeypatch, backend):
    """The table gets a decode kernel of its own, but the code goes on multiplying with the general one."""
    general = next(entry for entry in kernel_table.KERNELS if entry.backend == backend and not entry.keeps)
    decode = frozenset({Phase.DECODE})
    kernels = [
        attrs.evolve(general.kernel, name="for-decode", phases=decode),
        attrs.evolve(general.kernel, phases=frozenset(kernel_table.MODEL_PHASES) - decode),
    ]
    monkeypatch.setattr(kernel_table, "KERNELS", [attrs.evolve(general, kernel=kernel) for kernel in kernels])
    broken = violation(backend, TARGET)
    assert (broken.rule, broken.phase) == (Rule.KERNEL_PHASE, Phase.DECODE)
    assert general.kernel.name in broken.detail


@pytest.mark.parametrize(
    ("always", "phase", "kernel"),
    [("EXTEND", Phase.DECODE, "grouped-mm-eager"), ("DECODE", Phase.EXTEND, "batched-mm")],
)
def test_experts_that_take_another_phases_kernel(plant, always, phase, kernel):
    plant(MixtureLayer.forward, "self.kernels[phase]", f"self.kernels[{always!r}]")
    broken = violation(stand_in_backend(capability=(8, 0)), Checkpoint.random(SIZES | FAMILIES["qwen3_moe"]))
    assert (broken.rule, broken.phase) == (Rule.KERNEL_PHASE, phase)
    assert kernel in broken.detail


def test_weights_held_in_the_other_layout(plant, tmp_path):
    write_compressed_tensors(tmp_path, "qwen3_moe")
    plant(MixtureLayer.__init__, "kernel.layout", "'gate-up'")
    broken = violation(stand_in_backend(capability=(12, 0)), Checkpoint.open(tmp_path))
    assert (broken.rule, broken.phase) == (Rule.KERNEL_PHASE, Phase.EXTEND)


def test_a_wrong_kernel_in_the_one_layer_that_is_left_as_floats(plant, tmp_path):
    write_compressed_tensors(tmp_path, "qwen3_moe", ignore=[*USUAL, r"re:.*layers\.1\."])
    wrong = "self.kernels['EXTEND' if self.kernels[phase].name == 'batched-mm' else phase]"
    plant(MixtureLayer.forward, "self.kernels[phase]", wrong)
    broken = violation(stand_in_backend(capability=(12, 0)), Checkpoint.open(tmp_path))
    assert (broken.rule, broken.phase) == (Rule.KERNEL_PHASE, Phase.DECODE)
    assert "grouped-mm-eager" in broken.detail


def test_a_checkpoint_that_leaves_all_experts_as_floats_reports_the_float_kernel(tmp_path):
    write_compressed_tensors(tmp_path, "qwen3_moe", ignore=[*USUAL, r"re:.*\.experts\."])
    engine, steps = (
        tiny_engine(stand_in_backend(capability=(10, 0)), Checkpoint.open(tmp_path), max_batch=1),
        [],
    )
    engine.observe(steps.append)
    tokens(engine.generate([PROMPT], PARAMS))
    assert {forward.kernel for step in steps for forward in step.outcome.report.forwards} == {"grouped-mm"}


@attrs.frozen
class Negate:
    """No back end knows this operation."""


class Shift(Scale):
    """A back end would take this one for its parent."""


@every_backend
@pytest.mark.parametrize("operation", [Negate(), Shift(2.0)], ids=["new", "subclass"])
def test_an_unknown_operation_is_refused_before_weights_load(backend, operation):
    first, *rest = TARGET.description.operations
    description = attrs.evolve(TARGET.description, operations=(first, operation, *rest))
    odd = Checkpoint("odd", description, open_weights=pytest.fail)
    message = f"the {backend} back end cannot run the operation {type(operation).__name__}"
    with pytest.raises(InvalidInputError, match=message):
        tiny_engine(backend, odd)
    with pytest.raises(InvalidInputError, match=message):
        tiny_engine(backend, attrs.evolve(TARGET, open_weights=pytest.fail), draft=odd)
    with pytest.raises(InvalidInputError, match=message):
        BACKENDS[backend]().load(description, TARGET.open_weights())
