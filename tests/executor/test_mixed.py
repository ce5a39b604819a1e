"""A chunk that rides in a round changes the number of forwards, and nothing else."""

import attrs
import pytest

from phases import Chain, DynamicTree, Phase, TargetOutcome
from tests.executor import heads
from tests.executor.test_conformance import GREEDY, SAMPLED, assert_same_output
from tests.executor.tiny import PROMPTS, STRANGER, TARGET, TREE, tiny_engine, windowed

LONG = [*PROMPTS, [5, 6, 7] * 25]


def run(backend, mixed, **options):
    engine, steps = tiny_engine(backend, mixed=mixed, **{"chunk_tokens": 9} | options), []
    engine.observe(steps.append)
    results = engine.generate(LONG, [GREEDY, SAMPLED, SAMPLED, attrs.evolve(GREEDY, max_tokens=5)])
    return results, [step.plan for step in steps if isinstance(step.outcome, TargetOutcome)]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"overlap": True},
        {"draft": TARGET, "shape": Chain(2), "overlap": True},
        {"draft": STRANGER, "shape": TREE},
        {"draft": TARGET, "shape": DynamicTree(3, 2, 5), "chunk_tokens": 70},
        {"target": windowed(TARGET), "draft": TARGET, "shape": TREE},
        {"target": heads.TARGET, "draft": heads.HEAD, "shape": TREE},
    ],
    ids=["plain", "overlap", "chain", "tree", "wide", "windowed", "head"],
)
@pytest.mark.slow
def test_mixing_gives_the_same_output_in_fewer_forwards(backend, options):
    (mixed, fewer), (apart, more) = (run(backend, mixed, **options) for mixed in (True, False))
    assert_same_output(backend, mixed, apart)
    assert len(fewer) < len(more)
    riding = [plan for plan in fewer if plan.phase == Phase.MIXED and plan.round.entries]
    assert any(plan.runtime_draft_len for plan in riding) if "draft" in options else riding
    assert Phase.MIXED not in {plan.phase for plan in more}


def test_a_head_drafts_the_same_from_the_features_of_a_mixed_forward(monkeypatch):
    guesses = heads.record_guesses(monkeypatch)

    def roots(mixed):
        guesses.clear()
        options = {"draft": heads.HEAD, "shape": TREE, "chunk_tokens": 9, "mixed": mixed}
        results = tiny_engine("cpu", heads.TARGET, **options).generate(LONG, heads.HOT)
        assert sum(result.stats.accepted for result in results) > 5
        return {(*guess.text, -1, *guess.drafted): guess.logits.tolist() for guess in guesses}

    assert roots(mixed=True) == roots(mixed=False)


def test_a_back_end_with_graphs_does_not_mix():
    _, plans = run("cuda", True)
    assert {plan.phase for plan in plans} == {Phase.EXTEND, Phase.DECODE}
