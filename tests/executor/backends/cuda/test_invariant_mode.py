"""With `kernels=["batch-invariant"]` no bit depends on the batch, though the usual kernels round by it."""

import pytest
import torch

from executor import Checkpoint, SamplingParams
from executor.backends.kernel_table import BATCH_INVARIANT, choose_kernels
from executor.backends.reference import ReferenceBackend
from executor.testing.shadow import ShadowedBackend
from phases import Chain, InvalidInputError
from tests.executor.backends.cuda import stand_in_kernels
from tests.executor.backends.cuda.stand_in import StandInGpu, stand_in_backend
from tests.executor.models.families import FAMILIES, SIZES
from tests.executor.test_conformance import SecondBranch
from tests.executor.tiny import PROMPTS, TARGET, TREE, tiny_engine, tokens, windowed

PARAMS = [
    SamplingParams(max_tokens=8, logprobs=2, temperature=0.8, top_p=0.9, seed=3),
    SamplingParams(max_tokens=5, logprobs=2),
    SamplingParams(max_tokens=8, logprobs=2),
]
INVARIANT = {"kernels": [BATCH_INVARIANT]}


def model(family):
    return windowed(TARGET) if family == "windowed" else Checkpoint.random(SIZES | FAMILIES[family])


@pytest.fixture
def rounding_by_shape(monkeypatch):
    """Products split their sums by the count of rows. The other sums move by a last bit that follows it."""

    def split_product(left, right):
        pairs = zip(
            left.tensor_split(1 + len(left) % 5, 1), right.tensor_split(1 + len(left) % 5), strict=True
        )
        return sum((own.float() @ other.float()).bfloat16() for own, other in pairs)

    def nudged(result):
        return result.copy_(result.double() * (1 + len(result) % 5 * torch.finfo(result.dtype).eps / 4))

    def nudge(owner, name, written=None):
        plain = getattr(owner, name)

        def moved(*arguments, **options):
            result = plain(*arguments, **options)
            return nudged(result if written is None else arguments[written])

        monkeypatch.setattr(owner, name, moved)

    monkeypatch.setattr(torch, "mm", split_product)
    monkeypatch.setattr(StandInGpu, "matmul_to_float", lambda _, *pair: split_product(*pair).float())
    nudge(torch.nn.functional, "grouped_mm")
    nudge(torch.nn.functional, "rms_norm")
    nudge(torch.Tensor, "logsumexp")
    nudge(stand_in_kernels, "fused_add_rmsnorm", written=0)
    nudge(stand_in_kernels.Attention, "_run", written=11)


def outputs(target, **options):
    """Gives what each prompt gets alone, and then in a batch: in a tree, and in chunks with a chain."""

    def run(graphs=False, times=1, **own):
        engine = tiny_engine(stand_in_backend(graphs), target, **{"max_batch": 2} | options | own)
        return [engine.generate(PROMPTS, PARAMS) for _ in range(times)]

    runs = run(max_batch=1, prefix_cache=False)
    runs += run(graphs=True, draft=SecondBranch(runs[0]), shape=TREE, times=2)  # The second hits the cache.
    runs += run(draft=target, shape=Chain(2), chunk_tokens=7)
    return runs


def bits(results):
    return tokens(results), [result.logprobs for result in results]


@pytest.mark.slow
@pytest.mark.usefixtures("rounding_by_shape")
@pytest.mark.parametrize("family", ["gemma4-experts", "gpt_oss"])
def test_no_bit_depends_on_the_batch_the_drafter_or_the_cache(family):
    alone, *others = outputs(model(family), **INVARIANT)
    for results in others:
        assert bits(results) == bits(alone)
        assert sum(result.stats.accepted for result in results) > 3


@pytest.mark.slow
@pytest.mark.usefixtures("rounding_by_shape")
def test_by_default_they_do():
    alone, *others = outputs(model("gpt_oss"))
    assert all(bits(results) != bits(alone) for results in others)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["windowed", "gpt_oss"])
def test_every_forward_is_close_to_the_reference(family):
    backend, target, steps = ShadowedBackend(stand_in_backend(False), ReferenceBackend()), model(family), []
    engine = tiny_engine(backend, target, draft=target, shape=TREE, max_batch=2, **INVARIANT)
    engine.loop.observers.append(steps.append)
    tokens(engine.generate(PROMPTS, PARAMS))
    assert backend.errors["VERIFY"] < 0.05
    assert backend.errors["EXTEND"] < 0.05
    assert steps[0].outcome.report.forwards[0].kernel == BATCH_INVARIANT


def test_what_cannot_be_kept_invariant_is_refused_by_name():
    for description, names, reason in (
        (model("qwen3_next").description, [], r"recurrent layers \(Convolve, DeltaRule\)"),
        (model("gpt_oss").description.sharded(0, 2), [], "experts that ranks share"),
        (TARGET.description, ["cublas"], "the only one"),
    ):
        with pytest.raises(InvalidInputError, match=reason):
            choose_kernels(description, "cuda", (9, 0), allowed=[BATCH_INVARIANT, *names])
