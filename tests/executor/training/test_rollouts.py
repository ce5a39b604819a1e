"""Several completions, their seeds, their logprobs and their scores."""

import asyncio
import math

import attrs
import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from executor import AsyncEngine, Engine, SamplingParams
from executor.testing.oracles import ModelOracle
from phases import InvalidInputError
from tests.executor.models.small_tokenizers import save_with_tokenizer
from tests.executor.tiny import CONFIG, PROMPTS, TARGET, TREE, tiny_engine, tokens

HOT = SamplingParams(max_tokens=12, temperature=1, seed=5, logprobs=2)
FILTERED = attrs.evolve(HOT, temperature=0.7, top_k=9, top_p=0.8, min_p=0.05, logit_bias={3: 2}, logprobs=20)


@pytest.fixture(scope="module")
def engine():
    with tiny_engine(draft=TARGET, shape=TREE, chunk_tokens=7) as engine:
        yield engine


@pytest.fixture(scope="module")
def oracle():
    return ModelOracle(TARGET, CONFIG, 0)


def test_n_gives_each_prompt_its_completions_in_order_and_each_seed_repeats_one(engine):
    for seed in (5, None):
        results = engine.generate(PROMPTS[:2], attrs.evolve(HOT, n=3, seed=seed))
        assert len({tuple(result.token_ids) for result in results}) == 6
        assert seed is None or [result.seed for result in results] == [5, 6, 7] * 2
        each = [attrs.evolve(HOT, seed=result.seed) for result in results]
        assert tokens(engine.generate([PROMPTS[0]] * 3 + [PROMPTS[1]] * 3, each)) == tokens(results)
    assert engine.generate([[1]], SamplingParams(max_tokens=1))[0].seed is None


def test_a_call_for_one_request_refuses_n():
    several = attrs.evolve(HOT, n=2)

    async def run():
        async with AsyncEngine(tiny_engine(), max_requests=3) as engine:
            for call in (engine.engine.submit, engine.engine.stream):
                with pytest.raises(InvalidInputError, match="n=2"):
                    call([1], several)
            with pytest.raises(InvalidInputError, match="n=2"):
                await engine.generate([1], several)
            with pytest.raises(InvalidInputError, match="from 0 to 3, not 4"):
                await engine.submit([([1], several)] * 2)
            stream = await engine.submit([([1], several), ([2], HOT)])
            return {index: event.result.seed async for index, event in stream if event.result}

    assert asyncio.run(run()) == {0: 5, 1: 6, 2: 5}


def test_tensors_and_arrays_are_prompts(engine):
    rows = [[1, 2, 3], [4, 5, 6]]
    expected = tokens(engine.generate(rows, HOT))
    for prompts in (torch.tensor(rows), np.array(rows), [torch.tensor(rows[0]), np.array(rows[1], np.uint8)]):
        assert tokens(engine.generate(prompts, HOT)) == expected
    for prompt, message in ((torch.tensor(rows), r"shape \(2, 3\)"), (torch.ones(2), "not 1.0")):
        with pytest.raises(InvalidInputError, match=message):
            engine.submit(prompt, HOT)


def test_scores_are_the_bits_that_sampling_reported_in_any_batch(engine, oracle):
    # The last completion fills the context.
    each = [HOT, attrs.evolve(FILTERED, logprobs=2), attrs.evolve(HOT, max_tokens=None)]
    results = engine.generate(PROMPTS, each)
    pairs, expected = list(zip(PROMPTS, tokens(results), strict=True)), [r.logprobs for r in results]
    assert engine.score_batch([*pairs, ([1], []), *pairs[::-1]], top=2) == [*expected, [], *expected[::-1]]
    for (prompt, completion), sampled in zip(pairs, expected, strict=True):
        assert engine.score(prompt, torch.tensor(completion), top=2) == sampled
        theirs = oracle.run(prompt + completion)[0][len(prompt) - 1 : -1].log_softmax(1)
        theirs = theirs[range(len(completion)), completion].tolist()
        assert [record.logprob for record in sampled] == pytest.approx(theirs, abs=0.03)


@pytest.mark.parametrize(
    ("completion", "message"),
    [([61], "in the completion"), ("a", "no tokenizer"), (3, "not int"), ([1] * 96, "context")],
)
def test_a_bad_completion_is_refused(engine, completion, message):
    with pytest.raises(InvalidInputError, match=message):
        engine.score([1], completion)


@pytest.mark.parametrize("kind", ["byte-level", "legacy"])
def test_a_text_is_scored_as_it_follows_its_prompt(tmp_path, kind):
    save_with_tokenizer(tmp_path, kind)
    with Engine.from_pretrained(tmp_path) as engine:
        scored = [record.token_id for record in engine.score("the cat", ", then")]
        assert engine.encode("the cat") + scored == engine.encode("the cat, then")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_processed_logprobs_are_those_of_transformers_warpers(oracle, backend):
    warpers = TemperatureLogitsWarper(0.7), MinPLogitsWarper(0.05), TopKLogitsWarper(9), TopPLogitsWarper(0.8)
    raw, greedy = attrs.evolve(FILTERED, logprobs_mode="raw_logprobs"), attrs.evolve(FILTERED, temperature=0)
    with tiny_engine(backend, draft=TARGET, shape=TREE, logprobs_mode="processed_logprobs") as engine:
        processed, plain, cold = engine.generate([[7]] * 3, [FILTERED, raw, greedy])
        (alone,) = engine.generate([[7]], attrs.evolve(FILTERED, speculate=False))
        scored = engine.score([7], plain.token_ids, top=20)
    assert processed.token_ids == plain.token_ids
    assert all(sum(math.exp(value) for _, value in r.top) == pytest.approx(1) for r in processed.logprobs)
    if backend == "cpu":  # Its rounding may move a filter's edge away from transformers'.
        assert (alone.logprobs, scored) == (processed.logprobs, plain.logprobs)
        return
    for result, steps in ((processed, warpers), (cold, ())):
        logits = oracle.run([7, *result.token_ids[:-1]])[0] + 2 * (torch.arange(61) == 3)
        for step in steps:
            logits = step(None, logits)
        for record, row in zip(result.logprobs, logits.log_softmax(1), strict=True):
            expected = {
                token: row[token].item() for token in row.topk(20).indices.tolist() if row[token].isfinite()
            }
            assert dict(record.top) == pytest.approx(expected, abs=1e-4)
            assert record.logprob == pytest.approx(expected[record.token_id], abs=1e-4)


def test_an_unknown_mode_is_refused():
    for build in (SamplingParams, tiny_engine):
        with pytest.raises(InvalidInputError, match="'raw_logprobs' or 'processed_logprobs', not 'raw'"):
            build(logprobs_mode="raw")
