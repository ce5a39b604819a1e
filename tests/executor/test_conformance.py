"""One suite for all three back ends."""

import functools

import attrs
import pytest

from executor import Drafter, Drafts, SamplingParams
from executor.backends.batch import Batch
from executor.backends.reference import ReferenceBackend
from executor.testing.shadow import ShadowedBackend
from phases import Chain, DrafterCapabilities, Phase, Rule, RuleViolationError
from tests.executor.tiny import (
    BACKENDS,
    PROMPTS,
    STRANGER,
    TARGET,
    TREE,
    drain,
    every_backend,
    tiny_engine,
    tokens,
    windowed,
)

GREEDY = SamplingParams(max_tokens=16, logprobs=2)
SAMPLED = SamplingParams(
    max_tokens=16, logprobs=2, temperature=0.8, seed=5, top_k=20, top_p=0.95, min_p=0.01, min_tokens=6,
    stop_token_ids=[4], repetition_penalty=1.2, frequency_penalty=0.3, presence_penalty=0.2,
    logit_bias={3: 1.0},
)  # fmt: skip
MAX_ERROR = 0.04  # Rounding to bfloat16 gives about a third of this.


def shadow_errors(backend, target=TARGET, **options):
    shadowed = ShadowedBackend(backend, ReferenceBackend())
    params = [GREEDY, SAMPLED, SamplingParams(max_tokens=22, speculate=False)]
    tokens(tiny_engine(shadowed, target, draft=target, chunk_tokens=12, **options).generate(PROMPTS, params))
    return shadowed.errors


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.parametrize("target", [TARGET, windowed(TARGET)], ids=["full", "windowed"])
@pytest.mark.parametrize(("shape", "overlap"), [(Chain(3), True), (TREE, True), (TREE, False)])
@pytest.mark.slow
def test_every_phase_matches_the_reference(backend, target, shape, overlap):
    errors = shadow_errors(BACKENDS[backend](), target, shape=shape, overlap=overlap)
    assert errors.keys() == set(Phase) - {Phase.IDLE, Phase.MIXED}
    assert max(errors.values()) < MAX_ERROR


@functools.cache
def alone(backend, params, is_windowed=False):
    engine = tiny_engine(backend, windowed(TARGET) if is_windowed else TARGET, overlap=False, max_batch=1)
    return engine.generate(PROMPTS, params)


def assert_same_output(backend, results, expected):
    """Bit for bit on `cpu`. Elsewhere close, up to a first difference that is a near-tie."""
    if backend == "cpu":
        assert [(r.token_ids, r.logprobs) for r in results] == [(r.token_ids, r.logprobs) for r in expected]
    tolerance = 0.1 if backend == "cuda" else 1e-4
    compared = 0
    for result, plain in zip(results, expected, strict=True):
        for ours, theirs in zip(result.logprobs, plain.logprobs, strict=True):
            assert ours.top[0][1] == pytest.approx(theirs.top[0][1], abs=tolerance)
            if ours.token_id != theirs.token_id:
                assert ours.logprob == pytest.approx(theirs.logprob, abs=tolerance)
                break
            compared += 1
    assert compared > sum(map(len, tokens(expected))) / 2


class SecondBranch(Drafter):
    """Knows the answer, and hides it under a wrong first child, so that accepted KV has to move."""

    capabilities = DrafterCapabilities(supports_trees=True)

    def __init__(self, results):
        self.answers = {
            tuple(prompt): result.token_ids for prompt, result in zip(PROMPTS, results, strict=True)
        }

    def propose(self, plan):
        drafts = []
        for entry in plan.entries:
            prompt = tuple(entry.tokens[: entry.prompt_len])  # Warm-up brings prompts of its own.
            answer = self.answers.get(prompt, [])[len(entry.tokens) - entry.prompt_len :]
            first, second, third = [*answer, 0, 0, 0][:3]
            drafts.append([(first + 1) % 61, first, second, (second + 1) % 61, second, third])
        return Drafts(drafts, [[-1, -1, 0, 1, 1, 4]] * plan.batch)


@every_backend
@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    "options",
    [
        {"overlap": True},
        {"draft": "lookup", "shape": Chain(4)},
        {"draft": STRANGER, "shape": TREE, "overlap": True},
        {"draft": TARGET, "shape": Chain(3), "overlap": False, "chunk_tokens": 5, "page_size": 1},
        {"draft": TARGET, "shape": TREE, "overlap": True, "kv_tokens": 44},
    ],
    ids=["batch", "lookup", "stranger", "chunks", "preempted"],
)
@pytest.mark.slow
def test_speculation_never_changes_the_output(backend, params, options):
    if options.get("draft") == "lookup":  # It drafts only where the text repeats.
        params = attrs.evolve(params, logit_bias={1: 8.0, 2: 8.0})
    results = tiny_engine(backend, **options).generate(PROMPTS, params)
    assert_same_output(backend, results, alone(backend, params))
    assert any(result.stats.drafted for result in results) == ("draft" in options)


@every_backend
@pytest.mark.parametrize("is_windowed", [False, True])
@pytest.mark.slow
def test_a_path_through_later_branches_is_accepted_and_moved(backend, is_windowed):
    expected = alone(backend, GREEDY, is_windowed)
    target = windowed(TARGET) if is_windowed else TARGET
    results = tiny_engine(backend, target, draft=SecondBranch(expected), shape=TREE).generate(PROMPTS, GREEDY)
    assert_same_output(backend, results, expected)
    assert max(result.stats.accepted for result in results) >= 9


@every_backend
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "params", [GREEDY, attrs.evolve(SAMPLED, stop_token_ids=())], ids=["greedy", "sampled"]
)
@pytest.mark.slow
def test_a_model_drafting_for_itself_is_not_rejected(backend, overlap, params):
    engine = tiny_engine(backend, draft=TARGET, shape=Chain(3), overlap=overlap, chunk_tokens=6, kv_tokens=48)
    stats = [result.stats for result in engine.generate(PROMPTS, params)]
    drafted, accepted = sum(s.drafted for s in stats), sum(s.accepted for s in stats)
    assert drafted > 20
    assert accepted >= (0.9 * drafted if backend == "cuda" else drafted)


@every_backend
@pytest.mark.parametrize("draft", [None, TARGET], ids=["plain", "drafting"])
@pytest.mark.slow
def test_an_abort_with_a_step_in_flight_touches_no_other_request(backend, draft):
    engine = tiny_engine(backend, draft=draft, shape=Chain(3), overlap=True)
    requests = [engine.submit(prompt, GREEDY) for prompt in PROMPTS]
    while engine.loop.scheduler.in_flight is None:
        engine.step()
    engine.abort(requests[1])
    events = drain(engine)
    (last,) = [event for event in events if event.request_id == requests[1]]
    assert (last.token_ids, last.result.finish_reason) == ((), "abort")
    results = {event.request_id: event.result for event in events if event.result}
    assert_same_output(backend, [results[requests[0]], results[requests[2]]], alone(backend, GREEDY)[::2])
    assert not engine.loop.scheduler.ledger.held


@every_backend
def test_a_forward_needs_a_plan_for_that_very_batch(backend):
    backend = BACKENDS[backend]()
    model = backend.load(TARGET.description, TARGET.open_weights())
    model.allocate(4, 4, 16)
    batch, ids = Batch(Phase.EXTEND, (2,), (2,), ((1,),)), backend.upload([3, 4])
    model.plan(batch)
    model.run(batch, ids)
    for planned in (None, attrs.evolve(batch, pages=((2,),))):
        if planned:
            model.plan(planned)
        with pytest.raises(RuleViolationError) as caught:
            model.run(batch, ids)
        assert caught.value.rule is Rule.PLAN_BEFORE_RUN
