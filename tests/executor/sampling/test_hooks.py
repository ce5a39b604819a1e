"""Logits processors, and what users' code cannot change."""

import contextlib

import attrs
import pytest
import torch

from executor import Drafter, Drafts, PredictionDrafter, SamplingParams
from phases import Chain, PureProcessor
from tests.executor.tiny import PROMPTS, STRANGER, TARGET, TREE, every_backend, tiny_engine, tokens


def counting(prompt, output, logits):
    logits[(prompt[0] + sum(output)) % 61] += 100
    return logits


@every_backend
@pytest.mark.parametrize("draft", [None, STRANGER])
@pytest.mark.slow
def test_a_processor_sees_each_rows_own_history(backend, draft):
    engine = tiny_engine(backend, draft=draft, shape=TREE, overlap=True)
    params = SamplingParams(max_tokens=9, logits_processors=[PureProcessor(counting)])
    (result,) = engine.generate([[3, 9]], params)
    assert bool(result.stats.accepted) == bool(draft)
    assert result.token_ids == [3 * 2**n % 61 for n in range(9)]


@pytest.mark.parametrize(
    "options",
    [
        {"draft": TARGET},
        {"draft": TARGET, "overlap": True, "shape": TREE},
        {"overlap": True},
        {"chunk_tokens": 3, "kv_tokens": 44, "overlap": True},
        {"chunk_tokens": 3, "kv_tokens": 44, "draft": TARGET},
    ],
)
def test_a_processor_with_state_is_called_once_for_each_token_in_order(options):
    calls = []

    def numbering(prompt, output, logits):
        calls.append((list(prompt), list(output)))
        logits[len(calls)] += 100
        return logits

    mate = SamplingParams(max_tokens=24)
    own = SamplingParams(stop_token_ids=[18], logits_processors=[numbering])
    other, result = tiny_engine(**options).generate([PROMPTS[0], PROMPTS[2]], [mate, own])
    assert result.token_ids == list(range(1, 19))
    assert calls == [(PROMPTS[2], result.token_ids[:length]) for length in range(18)]
    assert (result.stats.drafted, bool(other.stats.drafted)) == (0, "draft" in options)
    assert bool(result.stats.preemptions) == ("kv_tokens" in options)


def test_a_processor_changes_nothing_but_what_it_returns():
    def careless(prompt, output, logits):
        kept = logits.double().requires_grad_()
        prompt.clear(), output.clear(), logits.untyped_storage().fill_(255)
        return kept

    engine, params = tiny_engine(), SamplingParams(max_tokens=5, logprobs=0, repetition_penalty=2)
    expected = engine.generate(PROMPTS, params)
    results = engine.generate(PROMPTS, [params, attrs.evolve(params, logits_processors=[careless]), params])
    assert [result.logprobs for result in results] == [result.logprobs for result in expected]


def test_a_drafter_cannot_change_the_options_or_the_tokens():
    class Meddler(Drafter):
        def propose(self, plan):
            for entry in plan.entries:
                entry.tokens[:].clear()
                with contextlib.suppress(TypeError):
                    entry.params.logit_bias[7] = 100
            return Drafts([[1]] * plan.batch)

    params = SamplingParams(max_tokens=8, logit_bias={3: 1})
    expected = tokens(tiny_engine().generate(PROMPTS, params))
    results = tiny_engine(draft=Meddler()).generate(PROMPTS, params)
    assert tokens(results) == expected
    assert all(result.stats.drafted for result in results)


@pytest.mark.parametrize("draft", [None, TARGET])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda logits: 1 / 0, "ZeroDivision"),
        (lambda logits: None, "must return a tensor"),
        (lambda x: x - torch.inf, "no token"),
        (lambda x: x.double() * 1e300, "infinite"),
    ],
)
def test_a_failing_processor_ends_only_its_request_and_at_the_same_token(draft, fault, message):
    params = SamplingParams(max_tokens=12)
    failing = attrs.evolve(
        params, logits_processors=[PureProcessor(lambda _, output, x: fault(x) if len(output) == 6 else x)]
    )
    engine = tiny_engine(draft=draft, shape=Chain(3), overlap=True)
    expected = tokens(engine.generate(PROMPTS[:2], params))
    failed, other = engine.generate(PROMPTS[:2], [failing, params])
    assert (failed.token_ids, failed.finish_reason, other.token_ids) == (
        expected[0][:6],
        "error",
        expected[1],
    )
    assert message in failed.error


def test_a_processor_may_fail_on_a_draft_that_is_rejected():
    (expected,) = tokens(tiny_engine().generate([[1]], SamplingParams(max_tokens=12)))

    def strict(prompt, output, logits):
        assert output == expected[: len(output)]
        return logits

    params = SamplingParams(max_tokens=12, logits_processors=[PureProcessor(strict)])
    results = tiny_engine(draft=STRANGER, shape=TREE).generate([[1]], params)
    assert tokens(results) == [expected]
    assert results[0].stats.drafted > results[0].stats.accepted


def test_a_prediction_is_followed_and_found_again_after_an_edit():
    params = SamplingParams(max_tokens=40, temperature=1.0, seed=0)
    (expected,) = tokens(tiny_engine().generate([[1]], params))
    edited = attrs.evolve(params, prediction=[*expected[:15], 0, 0, 0, *expected[16:]])
    (result,) = tiny_engine(draft=PredictionDrafter(), shape=Chain(7)).generate([[1]], edited)
    assert result.token_ids == expected
    assert 28 <= result.stats.by_drafter["prediction"].accepted < result.stats.drafted
