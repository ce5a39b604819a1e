import gc
import subprocess
import sys
import weakref

import attrs
import pytest

from executor import Engine, SamplingParams
from phases import Chain, InvalidInputError, Phase, StaticTree
from tests.executor import heads
from tests.executor.tiny import PROMPTS, TARGET, drain, tiny_engine, tokens

PARAMS = SamplingParams(max_tokens=10, logprobs=0)


def test_events_add_up_to_the_result():
    engine = tiny_engine(draft=TARGET, shape=Chain(3))
    request = engine.submit([1, 2], PARAMS)
    events = drain(engine)
    result = events[-1].result
    assert {event.request_id for event in events} == {request}
    assert [token for event in events for token in event.token_ids] == result.token_ids
    assert [record for event in events for record in event.logprobs] == result.logprobs
    assert [event.drafted for event in events] == [(False,), *[(True, True, True, False)] * 2, (False,)]
    assert (result.stats.drafted, result.stats.accepted, result.stats.target_passes) == (6, 6, 4)
    assert min(result.stats.prefill_seconds, result.stats.decode_seconds) > 0
    assert engine.phase is Phase.IDLE


@pytest.mark.parametrize("options", [{"max_context": 12}, {"kv_tokens": 12}])
def test_reaching_the_context_or_the_pool_is_length(options):
    (result,) = tiny_engine(draft=TARGET, **options).generate([[1, 2, 3]], SamplingParams(max_tokens=None))
    assert (len(result.token_ids), result.finish_reason) == (9, "length")


def test_generate_keeps_the_events_of_submitted_requests():
    engine = tiny_engine()
    request = engine.submit(PROMPTS[0], attrs.evolve(PARAMS, max_tokens=3))
    (result,) = engine.generate(PROMPTS[:1], PARAMS)
    events = drain(engine)
    assert (events[-1].request_id, events[-1].result.token_ids) == (request, result.token_ids[:3])


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([[1], []], PARAMS, "empty"),
        ([[1], [61]], PARAMS, "from 0 to 60, not 61"),
        ([[1], [1] * 96], PARAMS, "context holds 96"),
        ([[1], [1] * 50], PARAMS, "KV pool holds 48"),
        ([[1], "text"], PARAMS, "no tokenizer"),
        ([1, 2], PARAMS, "a prompt is text, token ids or chat messages, not int"),
        ("text", PARAMS, "a list of prompts"),
        ([[1]], [PARAMS] * 2, "1 prompts but 2"),
        ([[1]], {"max_tokens": 1}, "must be a SamplingParams"),
        ([[1]], SamplingParams(stop="x"), "need a tokenizer"),
        ([[1]], SamplingParams(logit_bias={99: 1}), "logit_bias"),
    ],
)
def test_a_bad_request_is_refused_and_harms_no_other(prompts, params, message):
    engine = tiny_engine(kv_tokens=48)
    expected = tokens(engine.generate([[4]], PARAMS))
    engine.submit([4], PARAMS)
    engine.step()
    with pytest.raises(InvalidInputError, match=message):
        engine.generate(prompts, params)
    assert tokens([event.result for event in drain(engine) if event.result]) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tpu"}, "backend must be"),
        ({"draft": "lookups"}, "draft must be"),
        ({"shape": 5}, "shape must be"),
        ({"shape": StaticTree([[61]])}, "more candidates than"),
        ({"max_context": 97}, "max_context must be a whole number from 2 to 96"),
        ({"page_size": 0}, "page_size"),
        ({"max_batch": 1.5}, "max_batch"),
        ({"quantize": "int3"}, "quantize must be"),
        ({"kv_token": 5}, "unknown option 'kv_token'"),
    ],
)
def test_a_bad_option_is_refused_before_weights_load(options, message):
    with pytest.raises(InvalidInputError, match=message):
        Engine(attrs.evolve(TARGET, open_weights=pytest.fail), **options)


def test_an_interrupted_generate_leaves_nothing_behind():
    engine = tiny_engine(draft=TARGET, shape=Chain(3), overlap=True)
    expected = tokens(engine.generate(PROMPTS, PARAMS))

    def interrupt(step):
        if step.row.target == Phase.VERIFY:
            engine.loop.observers.clear()
            raise KeyboardInterrupt

    engine.loop.observers.append(interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS, PARAMS)
    assert not engine.loop.scheduler.ledger.held
    assert tokens(engine.generate(PROMPTS, PARAMS)) == expected


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.slow
def test_close_frees_the_models_without_the_collector(backend):
    gc.disable()
    try:
        with tiny_engine(backend, draft=TARGET) as engine:
            engine.generate(PROMPTS, PARAMS)
            model = weakref.ref(engine.loop.executor._target)
        assert model() is None
    finally:
        gc.enable()
    with pytest.raises(InvalidInputError, match="closed"):
        engine.submit([1])


@pytest.mark.slow
def test_the_reference_runs_without_the_extension_and_changes_nothing_process_wide():
    script = """
import logging, sys, torch
sys.modules["executor.backends.cpu._native"] = None
def state():
    return (torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled(),
            torch.get_rng_state().tolist(), logging.root.handlers[:], logging.root.level)
before = state()
from executor import Checkpoint, Engine
sizes = dict(vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
engine = Engine(Checkpoint.random(sizes, seed=1), backend="reference", max_context=8)
assert len(engine.generate([[1]])[0].token_ids) == 7
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("phase", ["extend", "mixed", "draft", "verify", "draft_extend"])
def test_the_engine_survives_an_interrupt_inside_any_phase(monkeypatch, phase):
    engine = tiny_engine(draft=TARGET, shape=Chain(2), overlap=True, chunk_tokens=8, prefix_cache=False)
    expected = tokens(engine.generate(PROMPTS, PARAMS))
    method, calls = getattr(engine.loop.executor, phase), iter([True] if phase == "extend" else [False, True])

    def interrupted(plan):
        if next(calls, False):
            raise KeyboardInterrupt
        return method(plan)

    monkeypatch.setattr(engine.loop.executor, phase, interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS, PARAMS)
    assert tokens(engine.generate(PROMPTS, PARAMS)) == expected


def test_a_failed_forward_ends_only_the_requests_of_that_step(monkeypatch):
    engine = tiny_engine(mixed=False)
    expected = tokens(engine.generate(PROMPTS[:1], PARAMS))
    engine.submit(PROMPTS[0], PARAMS)
    engine.step()
    monkeypatch.setattr(engine.loop.executor, "extend", lambda plan: 1 / 0)
    engine.submit(PROMPTS[1], PARAMS)
    failed, finished = (event.result for event in drain(engine) if event.result)
    assert (failed.finish_reason, failed.error) == ("error", "ZeroDivisionError: division by zero")
    assert ([finished.token_ids], engine.pool.held) == (expected, 0)


@pytest.mark.parametrize(
    ("target", "draft"), [(TARGET, TARGET), (heads.TARGET, heads.HEAD)], ids=["model", "head"]
)
def test_a_cache_hit_changes_neither_output_nor_drafts(target, draft):
    params, turns = attrs.evolve(heads.HOT, logprobs=1), []
    for prefix_cache in (False, True):
        engine = tiny_engine(target=target, draft=draft, shape=Chain(3), prefix_cache=prefix_cache)
        (first,) = engine.generate(PROMPTS[2:], params)
        turns += engine.generate([[*PROMPTS[2], *first.token_ids, 5]], params)
    missed, hit = turns
    assert (missed.stats.cached_tokens, hit.stats.cached_tokens >= 28) == (0, True)
    assert (hit.logprobs, hit.stats.by_drafter) == (missed.logprobs, missed.stats.by_drafter)
