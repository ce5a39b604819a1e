"""The real sampling kernels run in Triton's interpreter. Launches are counted on the stand-ins."""

import math
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from executor import SamplingParams
from executor.backends import gumbel
from executor.backends.cuda import sampling, triton_kernels
from executor.backends.picks import DrawSettings
from executor.backends.reference import ReferenceBackend
from executor.sampling.constraints import Constraints
from executor.sampling.rows import Uncommitted
from executor.sampling.sampler import Sampler
from phases import Chain, DynamicTree, Phase
from phases.contract.noise import noise_key
from tests.executor.backends.cuda import recorded_graph
from tests.executor.backends.cuda.stand_in import StandInGpu
from tests.executor.backends.cuda.triton_interpreter import interpreting
from tests.executor.tiny import TARGET, tiny_engine

VOCAB = 150  # It takes three blocks, and the last is not full.
FILTERS = {
    "none": {},
    "min_p": {"min_p": 0.1},
    "top_k": {"top_k": 5},
    "top_p": {"top_p": 0.7},
    "all": {"min_p": 0.01, "top_k": 9, "top_p": 0.8},
    "one token": {"top_p": 1e-30},
}


@pytest.fixture
def fused(monkeypatch):
    monkeypatch.setattr(sampling, "BLOCK", 64)
    monkeypatch.setattr(sampling, "SLICES", 2)
    with interpreting():
        yield sampling.TritonSampler(StandInGpu())


def random_logits(rows):
    return 2 * torch.randn(rows, VOCAB, generator=torch.Generator().manual_seed(0))


def both(fused, logits, count, temperatures, top_k=VOCAB, min_p=0.0, top_p=1.0):
    """Gives the kernels' picks, and the scores of which `reference` takes the best."""
    seeds = [(-3) ** (9 * row + 13) % 2**64 - 2**62 for row in range(len(logits))]
    settings = [DrawSettings(s, 7, top_k, t, min_p, top_p) for s, t in zip(seeds, temperatures, strict=True)]
    keys = torch.tensor([noise_key(seed, 7) for seed in seeds])
    filters = (torch.full((len(logits),), value) for value in (min_p, top_k, top_p))
    picks = fused.pick(logits, count, settings, [1] * len(logits))
    assert picks.keys.equal(keys)
    return picks.tokens, gumbel.Draws(keys, torch.tensor(temperatures), *filters)


@pytest.mark.parametrize("name", FILTERS)
def test_the_kernels_keep_and_order_the_tokens_that_the_reference_does(fused, name):
    logits = random_logits(4)
    logits[1] = logits[1].round()  # Ties lie on every filter's edge.
    logits[2, ::2] = -math.inf
    tokens, draws = both(fused, logits, 14, [0.8, 1.0, 2.5, 0.0], **FILTERS[name])
    expected = gumbel.choose(logits, draws, 14)
    kept = gumbel.drawn_from(logits, draws, logits.argmax(1)).isfinite()
    for row in range(4):
        # The kernels fill up with the lowest ids, where torch's choice is not defined.
        ranked = [token for token in expected[row].tolist() if kept[row, token]]
        assert tokens[row].tolist() == (ranked + (~kept[row]).nonzero()[:, 0].tolist())[:14]


def test_ties_and_logits_that_are_not_finite_go_as_in_argmax(fused):
    logits = -random_logits(5).abs() - 1
    logits[0, [70, 140]] = 3
    logits[1, [5, 66]] = torch.tensor([-0.0, 0.0])
    logits[2, [3, 80, 130]] = torch.tensor([math.inf, -math.nan, math.nan])
    logits[3, [90, 149]] = math.inf
    logits[4] = -math.inf
    assert fused.pick(logits, 1).tokens[:, 0].tolist() == logits.argmax(1).tolist() == [70, 5, 80, 90, 0]
    tokens, draws = both(fused, logits, 2, [0.7] * 5, **FILTERS["all"])
    assert tokens[:, :1].equal(gumbel.choose(logits, draws, 1))
    assert (tokens[:, 0] != tokens[:, 1]).all()
    assert ((tokens >= 0) & (tokens < VOCAB)).all()


def test_the_noise_is_the_reference_s_in_its_far_tail_too(fused):
    """A token wins against 2**20 others only with a uniform so small that 1 - uniform loses its digits."""
    keys = torch.tensor([noise_key(seed, 0) for seed in range(7000)])
    seeds = gumbel.noise(keys, VOCAB).amax(1).topk(3).indices
    settings = [DrawSettings(seed, 0, VOCAB, 1.0, 0.0, 1.0) for seed in seeds.tolist()]
    picks = fused.pick(torch.zeros(3, VOCAB), 4, settings, [1] * 3)
    torch.testing.assert_close(
        picks.scores, gumbel.noise(keys[seeds], VOCAB).topk(4).values, rtol=1e-6, atol=0
    )


def test_the_sampler_picks_and_ranks_a_tree_as_on_the_reference(fused):
    varied = [{"temperature": 0.9, "top_k": 3}, {}, {"temperature": 1.4}]
    entries = [
        types.SimpleNamespace(
            request=n,
            seed=n + 5,
            tokens=[1] * (n + 2),
            tokens_in_flight=0,
            prompt_len=1,
            params=SamplingParams(**own),
        )
        for n, own in enumerate(varied)
    ]
    visible = torch.tensor([[1, 0, 0], [1, 1, 0], [1, 1, 1], [1, 0, 1], [1, 1, 1]], dtype=torch.bool)[:, 1:]
    tree = Uncommitted(torch.zeros(3, 2, dtype=torch.int64), visible)
    logits, backend, constraints = (
        random_logits(5),
        ReferenceBackend(),
        Constraints(None, VOCAB, frozenset()),
    )
    backend.fused_sampler = fused
    outcomes = []
    for sampler in (Sampler(own, VOCAB, frozenset(), constraints) for own in (backend, ReferenceBackend())):
        samples = sampler.sample(logits, entries, [2, 1, 2], tree)
        # Only the last request is left, as on a draft's deeper levels.
        deeper = sampler.rank(logits[3:], entries[2:], [2], Uncommitted(tree.tokens[2:], visible[3:]), 3)
        outcomes.append([samples.tokens, samples.noise_keys, *deeper])
    torch.testing.assert_close(*outcomes)


def test_log_normalizers_are_torch_s(fused):
    logits = 30 * random_logits(3)
    logits[1, ::2], logits[2] = -math.inf, -math.inf
    torch.testing.assert_close(sampling.log_normalizers(logits), logits.logsumexp(1))


class Launches(TorchDispatchMode):
    """Counts torch's operations, but for views and allocations, which launch nothing."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not (func.is_view or "empty" in func.__name__)
        return func(*args, **(kwargs or {}))

    def counting(self, function, launches=lambda *_: 1):
        def counted(*arguments, **options):
            self.count += launches(*arguments)
            with _disable_current_modes():
                return function(*arguments, **options)

        return counted


@pytest.mark.slow
@pytest.mark.parametrize("shape", [Chain(5), DynamicTree(depth=3, top_k=2, nodes=5)])
def test_a_sampled_round_launches_at_most_five_more_operations_than_a_greedy_one(shape, monkeypatch):
    launches = Launches()
    monkeypatch.setattr(StandInGpu, "mapped", launches.counting(StandInGpu.mapped, lambda *_: 0))
    monkeypatch.setattr(recorded_graph.Recorder, "replay", launches.counting(recorded_graph.Recorder.replay))
    engine = tiny_engine("cuda", draft=TARGET, shape=shape, max_batch=3, overlap=False, prefix_cache=False)
    gpu, phases = engine.backend.gpu, []
    monkeypatch.setattr(triton_kernels, "launch", launches.counting(triton_kernels.launch))
    monkeypatch.setattr(gpu, "pinned", launches.counting(gpu.pinned))
    monkeypatch.setattr(gpu, "download", launches.counting(gpu.download, len))
    engine.loop.observers.append(lambda step: phases.append((step.row.target, launches.count)))

    def first_round(**params):
        phases.clear()
        with launches:
            # One request does not draft, and one has room for only a short draft.
            limits = [{"max_tokens": 2, "speculate": False}, {"max_tokens": 10}, {"max_tokens": 4}]
            engine.generate([[1] * 8] * 3, [SamplingParams(seed=1, **own, **params) for own in limits])
        draft = [phase for phase, _ in phases].index(Phase.DRAFT)
        assert [phase for phase, _ in phases[draft : draft + 3]] == [
            Phase.DRAFT,
            Phase.VERIFY,
            Phase.DRAFT_EXTEND,
        ]
        return phases[draft + 2][1] - phases[draft - 1][1]

    first_round()  # Later rounds reuse some of what this one uploads, greedy or not.
    greedy, sampled = first_round(), first_round(temperature=0.8, **FILTERS["all"])
    assert 0 < sampled - greedy <= 5
