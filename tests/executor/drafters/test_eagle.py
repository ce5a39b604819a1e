import functools
import itertools

import attrs
import pytest
import torch

from executor import Head, SamplingParams
from executor.backends.base import Contents
from executor.backends.batch import Batch
from executor.backends.reference import ReferenceBackend
from executor.testing.shadow import ShadowedBackend
from phases import Chain, DynamicTree, Phase
from tests.executor.heads import HEAD, HEAD_CONFIG, HOT, TARGET, record_guesses
from tests.executor.tiny import BACKENDS, TREE, every_backend, tiny_engine, tokens

PROMPTS = [[1, 2, 3, 4, 5, 1, 2, 3], [7], [9, 8] * 6]
DYNAMIC = DynamicTree(3, 2, 6)
GREEDY = SamplingParams(max_tokens=14, temperature=0, logprobs=2)
TIGHT = {"chunk_tokens": 5, "kv_tokens": 36}  # Prompts go in chunks, and a request is preempted.
FLAGGED = [
    {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True},
    {"architectures": ["LlamaForCausalLMEagle3"], "fc_norm": True, "norm_output": False},
    {"hidden_size": 40, "target_hidden_size": 64, "eagle_aux_hidden_state_layer_ids": [0, 8]},
    {"model_type": "qwen3", "head_dim": 80, "eagle_config": {"use_last_layernorm": False}},
]


@functools.cache
def reference_models():
    models = [ReferenceBackend().load(c.description, c.open_weights()) for c in HEAD.pair_with(TARGET)]
    for model in models:
        model.allocate(1, 96, 96)
    return models


@torch.inference_mode()
def from_scratch(text, drafted):
    """The head's logits, with no chunks, pages, trees or earlier rounds."""

    def run(model, ids, length, states, level=0):
        batch = Batch("EXTEND", (len(ids),), (length,), ((0,),), level=level)
        model.plan(batch)
        return model.run_with_features(batch, Contents(torch.tensor(ids), None, None, states))[0]

    (target, head), length = reference_models(), len(text) - 1
    outputs = run(head, text[1:], length, run(target, text[:-1], length, None).features)
    for level, token in enumerate(drafted, 1):
        outputs = run(head, [token], length + level, outputs.features[-1:], level)
    return outputs.logits[-1]


def observed(engine):
    steps = []
    engine.loop.observers.append(steps.append)
    return steps


@every_backend
@pytest.mark.parametrize(
    ("shape", "overlap"), [(Chain(3), True), (TREE, False), (TREE, True), (DYNAMIC, True)]
)
@pytest.mark.slow
def test_every_guess_is_what_a_fresh_head_would_make(backend, shape, overlap, monkeypatch):
    engine = tiny_engine(backend, TARGET, draft=HEAD, shape=shape, overlap=overlap, **TIGHT)
    guesses, steps = record_guesses(monkeypatch), observed(engine)
    results = engine.generate(PROMPTS, HOT)
    assert all(tokens(results))
    assert not any(step.error for step in steps)
    assert max(len(pick.path) for step in steps for pick in step.picks) > 1
    extends = [entry for step in steps if step.plan.phase == Phase.EXTEND for entry in step.plan.entries]
    assert any(len(entry.tokens) > entry.prompt_len for entry in extends), "nothing was preempted"
    for guess in guesses:
        expected = from_scratch(guess.text, guess.drafted)
        error = (guess.logits[: len(expected)] - expected).norm() / expected.norm()
        assert error < {"reference": 1e-4, "cpu": 0.03, "cuda": 0.06}[backend], guess


@pytest.mark.parametrize("params", [GREEDY, attrs.evolve(HOT, logprobs=2, top_k=20, top_p=0.9)])
@pytest.mark.parametrize("shape", [Chain(3), TREE, DYNAMIC, None])
@pytest.mark.parametrize(
    "options",
    [{}, {**TIGHT, "overlap": True}, {"draft_quantize": "auto", "draft": [HEAD, "lookup"], **TIGHT}],
)
@pytest.mark.slow
def test_output_on_cpu_is_bit_identical_to_plain(params, shape, options):
    each = [params, params, attrs.evolve(params, speculate=False), params]
    plain = tiny_engine("cpu", TARGET).generate([*PROMPTS, [3] * 9], each)
    engine = tiny_engine("cpu", TARGET, shape=shape, **{"draft": HEAD} | options)
    steps = observed(engine)
    drafted = engine.generate([*PROMPTS, [3] * 9], each)
    assert not any(step.error for step in steps)
    assert tokens(drafted) == tokens(plain)
    assert [result.logprobs for result in drafted] == [result.logprobs for result in plain]
    assert shape is None or sum(result.stats.drafted for result in drafted)


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("flags", FLAGGED)
@pytest.mark.slow
def test_every_flag_computes_what_the_reference_does(backend, flags):
    shadowed = ShadowedBackend(BACKENDS[backend](), ReferenceBackend())
    engine = tiny_engine(shadowed, TARGET, draft=Head.random(HEAD_CONFIG | flags), shape=TREE, max_batch=2)
    tokens(engine.generate(PROMPTS[:2], HOT))
    assert shadowed.errors.keys() >= {Phase.EXTEND, Phase.DRAFT, Phase.VERIFY, Phase.DRAFT_EXTEND}
    assert max(shadowed.errors.values()) < 0.05


@pytest.mark.parametrize("shape", [Chain(3), TREE, DYNAMIC])
@pytest.mark.slow
def test_on_cuda_a_round_replays_graphs_and_catches_up_before_the_host_waits(shape):
    engine = tiny_engine("cuda", TARGET, draft=HEAD, shape=shape, max_batch=2)
    backend, steps = engine.backend, observed(engine)
    captures, backend.gpu.waits = backend.gpu.captures, 0
    tokens(engine.generate([[1] * 12, [2] * 12], HOT))
    assert backend.eager == {Phase.EXTEND: 1, Phase.DRAFT_EXTEND: 1}  # The prompts, for each model.
    assert backend.replayed.keys() >= {Phase.DRAFT, Phase.VERIFY, Phase.DRAFT_EXTEND}
    assert backend.gpu.captures == captures
    assert backend.gpu.waits == sum(bool(step.plan.picking) for step in steps)
    following = [b.plan for a, b in itertools.pairwise(steps) if a.plan.phase == Phase.VERIFY]
    assert {plan.phase for plan in following} == {Phase.DRAFT_EXTEND}
    assert all(entry.tokens_in_flight for plan in following for entry in plan.entries)


def test_on_cuda_a_head_follows_plain_decoding_from_graphs():
    engine = tiny_engine("cuda", TARGET, draft=HEAD, shape=Chain(3), max_batch=2, draft_len_schedule={2: 0})
    tokens(engine.generate([[1] * 12, [2] * 12], HOT))
    assert engine.backend.eager == {Phase.EXTEND: 1, Phase.DRAFT_EXTEND: 1}
    assert engine.backend.replayed.keys() == {Phase.DECODE, Phase.DRAFT_EXTEND}


@every_backend
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.slow
def test_text_outside_the_heads_vocabulary_is_not_disturbed(backend, temperature):
    params = SamplingParams(max_tokens=8, temperature=temperature, seed=1, logit_bias={60: 100})
    engine = tiny_engine(backend, TARGET, draft=HEAD, shape=DYNAMIC, max_batch=1)
    (result,) = engine.generate([[59, 60]], params)
    assert (result.token_ids, result.stats.accepted) == ([60] * 8, 0)
    assert result.stats.drafted


def test_drafting_stops_at_the_heads_own_context():
    head = Head.random(HEAD_CONFIG | {"max_position_embeddings": 12})
    engine = tiny_engine("cpu", TARGET, draft=head, shape=Chain(3), overlap=True, chunk_tokens=5)
    steps = observed(engine)
    assert tokens(engine.generate(PROMPTS, HOT)) == tokens(tiny_engine("cpu", TARGET).generate(PROMPTS, HOT))
    assert not any(step.error for step in steps)
    assert max(e.end for step in steps if step.plan.phase == Phase.DRAFT for e in step.plan.entries) <= 12
