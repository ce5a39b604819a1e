import collections
import math
from fractions import Fraction

import attrs
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from executor import SamplingParams
from executor.backends import gumbel
from executor.sampling.constraints import Constraints
from executor.sampling.processors import Histories, process
from executor.sampling.rows import Rows, Uncommitted
from executor.sampling.sampler import Sampler
from phases import Chain, Entry
from phases.contract.noise import noise_key
from tests.executor.tiny import BACKENDS, PROMPTS, STRANGER, TARGET, every_backend, tiny_engine, tokens

VOCAB = 12
EOS = frozenset({0})
LOGITS = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)) * 1.5
PENALIZED = SamplingParams(max_tokens=8, repetition_penalty=100, frequency_penalty=2)
samplers = pytest.mark.parametrize("backend", ["reference", "cpu"])


def entry(params, history=(1,), prompt_len=1, seed=0, request=0):
    return Entry(request, len(history) - 1, 1, (), history, prompt_len, params, seed)


def by_the_book(logits, params, prompt, output):
    """The options' definitions, one token at a time."""
    edited = []
    for token, value in enumerate(logits):
        value += params.logit_bias.get(token, 0)
        if token in prompt or token in output:
            value = value / params.repetition_penalty if value > 0 else value * params.repetition_penalty
        value -= params.frequency_penalty * output.count(token) + params.presence_penalty * (token in output)
        ends = token in EOS or token in params.stop_token_ids
        edited.append(-math.inf if ends and len(output) < params.min_tokens else value)
    return edited


ids = st.integers(0, VOCAB - 1)
options = st.builds(
    SamplingParams,
    min_tokens=st.integers(0, 6),
    stop_token_ids=st.lists(ids, max_size=2),
    repetition_penalty=st.sampled_from([1.0, 0.7, 1.5]),
    frequency_penalty=st.sampled_from([0.0, -0.5, 1.0]),
    presence_penalty=st.sampled_from([0.0, 0.8]),
    logit_bias=st.dictionaries(ids, st.sampled_from([-3.0, 2.0]), max_size=2),
)
requests = st.tuples(
    options,
    st.lists(ids, min_size=1, max_size=4),
    st.lists(ids, max_size=4),
    st.lists(ids, min_size=3, max_size=3),
    st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=1, max_size=3),
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(requests, min_size=1, max_size=3))
def test_every_row_is_edited_from_its_own_history(batch):
    entries = [entry(r[0], r[1] + r[2], len(r[1]), request=number) for number, r in enumerate(batch)]
    # An earlier step has counted a part of each output already.
    histories, earlier = Histories(), [attrs.evolve(e, tokens=e.tokens[: e.prompt_len + 1]) for e in entries]
    process(
        LOGITS.repeat(len(batch), 1), Rows(BACKENDS["reference"](), earlier, [1] * len(batch)), EOS, histories
    )
    uncommitted = Uncommitted(
        torch.tensor([r[3] for r in batch]), torch.tensor([row for r in batch for row in r[4]])
    )
    rows = Rows(BACKENDS["reference"](), entries, [len(r[4]) for r in batch], uncommitted)
    expected = [
        by_the_book(
            LOGITS.tolist(), params, prompt, output + [t for t, on in zip(draft, row, strict=True) if on]
        )
        for params, prompt, output, draft, visible in batch
        for row in visible
    ]
    logits = LOGITS.repeat(len(expected), 1)
    torch.testing.assert_close(process(logits, rows, EOS, histories), torch.tensor(expected))
    assert torch.equal(process(logits, rows, EOS, histories), process(logits, rows, EOS, Histories()))


def test_penalties_read_each_token_once_and_are_forgotten_on_release():
    read = []

    class Watched(list):
        def __getitem__(self, index):
            read.extend(part := super().__getitem__(index))
            return part

    sampler, params = Sampler(BACKENDS["cpu"](), VOCAB, EOS, Constraints(None, VOCAB, EOS)), PENALIZED
    for length in range(3, VOCAB):
        sampler.choose(LOGITS[None], [entry(params, Watched(range(length)))], [1])
    assert read == list(range(VOCAB - 1))
    sampler.release(0)
    best = LOGITS.argmax().item()
    assert sampler.choose(LOGITS[None], [entry(params, [(best + 1) % VOCAB])], [1]).item() == best


def test_an_engine_keeps_no_counts_of_requests_that_have_ended():
    engine = tiny_engine(draft=STRANGER, overlap=True)
    tokens(engine.generate(PROMPTS, PENALIZED))
    assert not engine.loop.executor._sampler.histories._requests


def chi_square_excess(counts, probabilities):
    """In standard deviations."""
    total, freedom = sum(counts.values()), len(probabilities) - 1
    statistic = sum((counts[key] - total * p) ** 2 / (total * p) for key, p in probabilities.items())
    return (statistic - freedom) / math.sqrt(2 * freedom)


@samplers
@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 4}, {"top_p": 0.9}, {"min_p": 0.05}, {"top_k": 6, "top_p": 0.95, "min_p": 0.01}]
)
@pytest.mark.slow
def test_draws_follow_the_distribution_that_transformers_gives(backend, vary, filters):
    from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    scores = LOGITS[None] / 1.3
    for name, warper in (
        ("min_p", MinPLogitsWarper),
        ("top_k", TopKLogitsWarper),
        ("top_p", TopPLogitsWarper),
    ):
        scores = warper(filters[name])(None, scores) if name in filters else scores
    expected = {token: p for token, p in enumerate(scores.softmax(-1)[0].tolist()) if p}

    params, draws = SamplingParams(temperature=1.3, **filters), 8000
    entries = [entry(params, seed=n) if vary == "seed" else entry(params, range(n + 1)) for n in range(draws)]
    picks = Sampler(BACKENDS[backend](), VOCAB, EOS, None).choose(
        LOGITS.repeat(draws, 1), entries, [1] * draws
    )
    counts = collections.Counter(picks.flatten().tolist())
    assert counts.keys() <= expected.keys()
    assert chi_square_excess(counts, expected) < 4


def test_noise_is_standard_gumbel_and_unrelated_between_neighbours():
    noise = gumbel.noise(torch.tensor([noise_key(0, position) for position in range(8)]), 50_000)
    assert noise.mean().item() == pytest.approx(0.5772, abs=0.01)
    assert noise.var().item() == pytest.approx(math.pi**2 / 6, abs=0.03)
    neighbours = torch.corrcoef(torch.cat([noise[:, 1:], noise[:, :-1]]))
    assert (neighbours - torch.eye(16)).abs().max() < 0.025


@pytest.mark.slow
def test_speculated_sequences_follow_the_target():
    params = [SamplingParams(max_tokens=4, temperature=1.0, top_k=2, seed=n, logprobs=2) for n in range(600)]
    results = tiny_engine(draft=STRANGER, shape=Chain(2), max_batch=64).generate([[5, 6]] * 600, params)
    assert sum(result.stats.drafted for result in results) > 600
    expected = {
        tuple(result.token_ids): math.prod(
            math.exp(record.logprob) / sum(math.exp(logprob) for _, logprob in record.top)
            for record in result.logprobs
        )
        for result in results
    }
    assert sum(expected.values()) == pytest.approx(1, abs=0.01)
    assert chi_square_excess(collections.Counter(map(tuple, tokens(results))), expected) < 4


@pytest.mark.parametrize("options", [{"temperature": 1}, {"temperature": 1, "seed": -1}, {"top_p": 0.95}])
def test_unseeded_requests_differ(options):
    results = tiny_engine(draft=TARGET).generate([[5]] * 2, SamplingParams(max_tokens=30, **options))
    assert len(set(map(tuple, tokens(results)))) == 2


def test_prompts_with_one_seed_draw_independently():
    params = SamplingParams(max_tokens=1, temperature=1e6, seed=1)  # Every token is as likely as any other.
    results = tiny_engine(max_batch=64).generate([[a, b] for a in range(30) for b in range(20)], params)
    counts = collections.Counter(dict.fromkeys(range(61), 0))
    counts.update(token for (token,) in tokens(results))
    assert chi_square_excess(counts, dict.fromkeys(counts, 1 / 61)) < 4


def test_a_prompt_with_its_seed_repeats_in_any_batch_and_after_preemption():
    params = SamplingParams(max_tokens=20, temperature=1, seed=1, frequency_penalty=0.5)
    results = tiny_engine(draft=STRANGER, kv_tokens=48).generate(PROMPTS, params)
    assert any(result.stats.preemptions for result in results)
    assert tokens(results) == [tokens(tiny_engine().generate([prompt], params))[0] for prompt in PROMPTS]


MOST = 2**63 - 1
EXTREMES = {
    "max_tokens": [1, MOST, None],
    "min_tokens": [MOST],
    "temperature": [5e-324, 1e-5, 1e6, Fraction(1, 3)],
    "top_k": [-1, 1, MOST],
    "top_p": [5e-324, 1 - 1e-16, Fraction(1, 3)],
    "min_p": [5e-324, 1, Fraction(1, 3)],
    "seed": [-(2**63), 2**64 - 1],
    "stop_token_ids": [list(range(61)), [0] * 1024],
    "repetition_penalty": [1e-6, 1e6, Fraction(1, 3)],
    "frequency_penalty": [-2, 2, Fraction(1, 3)],
    "presence_penalty": [-2, 2, Fraction(1, 3)],
    "logit_bias": [dict.fromkeys(range(61), -100), {60: 100, 0: Fraction(1, 3)}],
    "logprobs": [0, 20],
    "prediction": [[60] * 65_536],
    "cache_salt": ["\ud800" * 1024],
}


@every_backend
@pytest.mark.slow
def test_every_option_at_its_extremes_runs_and_leaves_its_batch_mates_alone(backend):
    mate = SamplingParams(max_tokens=4, temperature=1, top_k=9, seed=0, logprobs=1)
    base = {"max_tokens": None, "temperature": 1e-5, "seed": 0}
    extreme = [
        SamplingParams(**base | {name: value}) for name, values in EXTREMES.items() for value in values
    ]
    engine = tiny_engine(backend, draft="lookup", max_batch=1 + len(extreme), max_context=8)
    (alone,) = tokens(engine.generate([[1, 1]], mate))
    together, *others = tokens(engine.generate([[1, 1]] * (1 + len(extreme)), [mate, *extreme]))
    assert together == alone
    assert all(others)
