"""A prompt's logprobs are those that sampling reports for the same tokens."""

import attrs
import pytest

from executor import SamplingParams
from phases import Phase, RuleViolationError, budgets
from tests.executor.tiny import TARGET, TREE, drain, every_backend, tiny_engine

SCORING = SamplingParams(max_tokens=6, prompt_logprobs=2)


@pytest.fixture(scope="module")
def sampled():
    """It gives 41 tokens, and the logprobs with which all but the first were drawn one by one."""
    with tiny_engine() as engine:
        (result,) = engine.generate([[7]], SamplingParams(max_tokens=40, temperature=1, seed=1, logprobs=2))
    return [7, *result.token_ids], result.logprobs


@every_backend
@pytest.mark.slow
def test_they_are_the_same_in_chunks_beside_drafts_and_with_the_prompt_cached(sampled, backend):
    prompt, expected = sampled
    with tiny_engine(backend, draft=TARGET, shape=TREE, chunk_tokens=7, mixed=True) as engine:
        engine.generate([prompt], SamplingParams(max_tokens=1))
        phases = set()
        engine.observe(
            lambda step: any(e.scored_rows for e in step.plan.entries) and phases.add(step.plan.phase)
        )
        each = [SamplingParams(max_tokens=20), SCORING, attrs.evolve(SCORING, prompt_logprobs=0), SCORING]
        plain, whole, short, single = engine.generate([[3], prompt, prompt[:10], [7]], each)
    assert Phase.EXTEND in phases
    assert Phase.MIXED in phases or backend == "cuda"
    assert (plain.prompt_logprobs, single.prompt_logprobs) == (None, [])
    if backend == "cpu":
        assert whole.prompt_logprobs == expected
        assert short.prompt_logprobs == [attrs.evolve(record, top=()) for record in expected[:9]]
    assert [r.logprob for r in whole.prompt_logprobs] == pytest.approx([r.logprob for r in expected], abs=0.1)


@pytest.mark.parametrize("chunk_tokens", [3, 64], ids=["while scoring", "afterwards"])
def test_they_survive_a_preemption_and_come_with_the_first_token_only(sampled, chunk_tokens):
    prompt, expected = sampled
    with tiny_engine(kv_tokens=52, chunk_tokens=chunk_tokens) as engine:
        engine.submit([3], SamplingParams(max_tokens=30))
        request = engine.submit(prompt, attrs.evolve(SCORING, max_tokens=10))
        first, *later = (event for event in drain(engine) if event.request_id == request)
    assert later[-1].result.stats.preemptions
    assert list(first.prompt_logprobs) == later[-1].result.prompt_logprobs == expected
    assert all(event.prompt_logprobs is None for event in later)


def test_only_so_many_rows_have_logits_at_once(sampled, monkeypatch):
    monkeypatch.setattr(budgets, "MAX_SCORED_ROWS", 16)
    with tiny_engine(chunk_tokens=90) as engine:
        rows = []
        engine.observe(lambda step: rows.append(sum(entry.scored_rows for entry in step.plan.entries)))
        engine.generate([sampled[0]] * 2, SCORING)
    assert (max(rows), sum(rows)) == (16, 80)


def test_scores_for_other_tokens_break_a_rule(sampled, plant):
    from executor.runner.prompt_scores import take_scores

    plant(take_scores, "entry.start + 1 : entry.start + 1 + rows", "entry.start : entry.start + rows")
    with pytest.raises(RuleViolationError, match="scored other tokens"), tiny_engine() as engine:
        engine.generate([sampled[0]], SCORING)
