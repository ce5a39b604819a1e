"""The native sampler against executor/sampling/gumbel.py."""

import attrs
import pytest
import torch

from executor.backends import gumbel
from executor.backends.gumbel import Draws

ROWS = 48
FILTERS = {
    "min_p": [0.0, 0.01, 0.3, 1.0],
    "top_k": [1, 2, 40, 2**31, 900, 7],
    "top_p": [1.0, 0.95, 0.5, 1e-6, 0.8, 0.99, 0.3, 0.9],
}


def random_logits(vocab, spread=3.0):
    return spread * torch.randn(ROWS, vocab, generator=torch.Generator().manual_seed(vocab))


def cycle(values):
    return torch.tensor(values).repeat(ROWS)[:ROWS]


def random_draws(vocab, *filters):
    keys = torch.randint(-(2**63), 2**63 - 1, (ROWS,), generator=torch.Generator().manual_seed(7))
    columns = {name: cycle(FILTERS[name]) for name in filters}
    if "top_k" in columns:
        columns["top_k"].clamp_(max=vocab)
    return Draws(keys, cycle([0.8, 1.0, 0.0, 2.5, 0.1]), **columns)


def assert_ranked(chosen, logits, draws):
    """Compares scores, since torch's logarithm may differ in the last bit and its topk leaves ties open."""
    temperature = draws.temperature[:, None]
    noisy = gumbel._filter(logits / temperature, draws) + gumbel.noise(draws.keys, logits.shape[1])
    scores = torch.where(temperature > 0, noisy, logits)
    expected = scores.topk(chosen.shape[1]).values
    torch.testing.assert_close(scores.gather(1, chosen), expected, rtol=3e-7, atol=2e-6)
    assert chosen.sort().values.diff().all()


@pytest.mark.parametrize("vocab", [1, 5, 1003])
@pytest.mark.parametrize("filters", [(), *zip(FILTERS), tuple(FILTERS)], ids="+".join)
def test_picks_match(backend, vocab, filters):
    logits, draws = random_logits(vocab), random_draws(vocab, *filters)
    assert torch.equal(backend.choose(logits, draws, 1), gumbel.choose(logits, draws, 1))
    for count in min(4, vocab), vocab:
        assert_ranked(backend.choose(logits, draws, count), logits, draws)


def test_noise_alone_ranks_a_large_vocabulary(backend):
    logits, draws = torch.zeros(ROWS, 49_153), random_draws(49_153)
    draws = attrs.evolve(draws, temperature=torch.ones(ROWS))
    assert_ranked(backend.choose(logits, draws, 8), logits, draws)


def test_equal_scores_pass_a_filter_together(backend):
    logits, draws = random_logits(301, spread=1.0).round(), random_draws(301, *FILTERS)
    assert_ranked(backend.choose(logits, draws, 301), logits, draws)


@pytest.mark.parametrize("count", [1, 6, 77])
def test_greedy_ties_go_to_the_lowest_id(backend, count):
    logits = random_logits(77, spread=1.0).round()
    expected = logits.sort(descending=True, stable=True).indices[:, :count]
    assert torch.equal(backend.choose(logits, None, count), expected)


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf, torch.inf])
def test_ids_are_distinct_and_in_range_whatever_the_logits(backend, bad):
    logits = random_logits(37)
    logits[::2] = bad
    logits[:, ::3] = bad
    for draws in None, random_draws(37), random_draws(37, *FILTERS):
        assert torch.equal(backend.choose(logits, draws, 37).sort().values, torch.arange(37).expand(ROWS, -1))


def test_nan_never_beats_a_number(backend):
    logits = torch.full((ROWS, 37), torch.nan)
    logits[:, 20] = -50.0
    for draws in None, random_draws(37, *FILTERS):
        assert backend.choose(logits, draws, 2).tolist() == [[20, 0]] * ROWS


def test_views_and_empty_batches(backend):
    logits = random_logits(100)[::2, 3:90]
    assert torch.equal(backend.choose(logits, None, 3), logits.topk(3).indices)
    assert backend.choose(logits[:0], None, 3).shape == (0, 3)
    assert backend.log_normalizers(logits[:0]).shape == (0,)


@pytest.mark.parametrize("vocab", [1, 37, 49_153])
def test_log_normalizers(backend, vocab):
    logits = random_logits(vocab)
    logits[0], logits[1, 0], logits[2, 0], logits[3, -1] = -torch.inf, -torch.inf, torch.inf, torch.nan
    logits[4] += 1000
    together = backend.log_normalizers(logits)
    expected = logits.double().logsumexp(-1).float()
    torch.testing.assert_close(together, expected, rtol=2e-7, atol=1e-6, equal_nan=True)
    assert torch.equal(torch.cat([backend.log_normalizers(row) for row in logits[4:].split(1)]), together[4:])


def test_bad_arguments(backend):
    logits, draws = random_logits(9), random_draws(9)
    for count in -1, 0, 10:
        with pytest.raises(ValueError, match="cannot choose"):
            backend.choose(logits, None, count)
    with pytest.raises(ValueError, match="one value for each row"):
        backend.choose(logits[1:], draws, 1)
    with pytest.raises(ValueError, match="top_k"):
        backend.choose(logits, attrs.evolve(draws, top_k=cycle([0])), 1)
