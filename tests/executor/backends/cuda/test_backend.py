import sys

import pytest
import torch

from executor import Checkpoint, SamplingParams
from executor.backends.cuda import layers
from phases import Chain, InvalidInputError, Phase
from tests.executor.backends.cuda.stand_in import StandInGpu, stand_in_backend
from tests.executor.tiny import CONFIG, PROMPTS, TARGET, TREE, tiny_engine, tokens, windowed

PARAMS = SamplingParams(max_tokens=14, temperature=0.7, seed=1, logprobs=1)
LONG_PROMPTS = [prompt * 8 for prompt in ([1], [2], [3])]


def observed(engine):
    steps = []
    engine.loop.observers.append(steps.append)
    return steps


@pytest.mark.parametrize("shape", [Chain(3), TREE])
@pytest.mark.slow
def test_rounds_replay_graphs_and_wait_once(shape):
    engine = tiny_engine("cuda", draft=TARGET, shape=shape)
    backend, steps = engine.backend, observed(engine)
    captures, backend.gpu.waits = backend.gpu.captures, 0
    tokens(engine.generate(LONG_PROMPTS, [PARAMS, PARAMS, SamplingParams(max_tokens=20, speculate=False)]))
    assert backend.replayed.keys() == {Phase.DECODE, Phase.DRAFT, Phase.VERIFY, Phase.DRAFT_EXTEND}
    assert backend.eager == {Phase.EXTEND: 1, Phase.DRAFT_EXTEND: 1}  # The prompts, for each model.
    assert backend.gpu.captures == captures
    assert backend.gpu.waits == sum(bool(step.plan.picking) for step in steps)


def test_graphs_give_what_eager_forwards_give():
    runs = [
        tiny_engine(stand_in_backend(graphs), draft=TARGET, shape=TREE).generate(PROMPTS, PARAMS)
        for graphs in (True, False)
    ]
    assert tokens(runs[0]) == tokens(runs[1])


def test_warm_up_captures_the_largest_batch_first(monkeypatch):
    rows = []
    capture = StandInGpu.capture

    def noting(gpu, forward):
        replay, outputs = capture(gpu, forward)
        rows.append(len(outputs.logits))
        return replay, outputs

    monkeypatch.setattr(StandInGpu, "capture", noting)
    tiny_engine("cuda", max_batch=6)
    assert rows == [6, 4, 2, 1]


def test_a_ragged_batch_is_padded_and_its_filler_goes_to_the_reserved_page():
    engine = tiny_engine("cuda", draft=TARGET, shape=Chain(3))
    steps = observed(engine)
    engine.generate(LONG_PROMPTS, [PARAMS, PARAMS, SamplingParams(max_tokens=9, speculate=False)])
    verify = next(step for step in steps if step.row.target == Phase.VERIFY)
    (forward,) = verify.outcome.report.forwards
    assert [entry.rows for entry in verify.plan.entries] == [4, 4, 1]
    assert (forward.ran.rows, forward.filler_rows, forward.filler_pages) == ((4,) * 4, 7, {0})


def test_there_is_one_plan_for_each_group_of_layers(monkeypatch):
    engine = tiny_engine("cuda", windowed(Checkpoint.random(CONFIG | {"num_hidden_layers": 4})))
    wrapper = sys.modules["flashinfer"].BatchPrefillWithPagedKVCacheWrapper
    plan, planned = wrapper.plan, []

    def noting(*arguments, **options):
        planned.append((options["window_left"], options["logits_soft_cap"], options["sm_scale"]))
        plan(*arguments, **options)

    monkeypatch.setattr(wrapper, "plan", noting)
    engine.generate([[1, 2]], SamplingParams(max_tokens=3))
    assert planned == [(4, 3.0, 0.2), (-1, None, 0.125)] * 3


def test_the_pool_is_sized_from_free_memory():
    per_token = TARGET.description.kv_values_per_token * 2
    free = int(((1 << 30) + 200 * per_token) / 0.85)
    assert tiny_engine(stand_in_backend(free=free)).loop.scheduler.config.kv_tokens in (196, 200)
    with pytest.raises(InvalidInputError, match=r"out of memory.*leave 100 MiB"):
        tiny_engine(stand_in_backend(free=100 << 20))


def test_running_out_of_memory_names_the_pool(monkeypatch):
    def refuse(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(layers.Layers, "allocate", refuse)
    with pytest.raises(InvalidInputError, match=r"out of memory.*KV pool of 64 tokens.*kv_tokens"):
        tiny_engine("cuda", kv_tokens=64)


def test_an_unsupported_head_size_is_refused_before_weights_load():
    model = Checkpoint(
        "odd", Checkpoint.random(CONFIG | {"head_dim": 96}).description, open_weights=pytest.fail
    )
    with pytest.raises(InvalidInputError, match="head size of 64, 128, 256 or 512, not 96"):
        tiny_engine("cuda", model)


@pytest.mark.parametrize(
    "options",
    [{}, {"draft": TARGET, "shape": Chain(3)}, {"draft": TARGET, "shape": TREE}],
    ids=["plain", "chain", "tree"],
)
@pytest.mark.parametrize(("requests", "shared", "kv_tokens"), [(4, 60, 160), (3, 80, 128)])
@pytest.mark.slow
def test_requests_that_share_a_prefix_may_list_more_pages_than_the_pool_has(
    options, requests, shared, kv_tokens, caplog
):
    engine, prefix = tiny_engine("cuda", kv_tokens=kv_tokens, **options), [*range(20)] * (shared // 20)
    params, steps = SamplingParams(max_tokens=6), observed(engine)
    engine.generate([[*prefix, 0]], SamplingParams(max_tokens=1))
    results = engine.generate([[*prefix, 1 + index] for index in range(requests)], params)
    assert [len(own) for own in tokens(results)] == [6] * requests
    assert not caplog.messages  # A drafter's failure is only logged.
    assert max(sum(len(entry.pages) for entry in step.plan.entries) for step in steps) > kv_tokens // 4
