"""Every logit that a drafter proposes from is noted where it reaches the sampler, and set beside an oracle's.

An oracle is a function from the committed and the drafted tokens to the logits of the next one.
"""

import attrs
import pytest
import torch
from torch import Tensor

from executor.sampling.sampler import Sampler
from tests.executor.heads import HOT
from tests.executor.tiny import tiny_engine, tokens

PROMPTS = [[1, 2, 3, 4, 5, 1, 2, 3, 11], [9, 8] * 3, [7]]
PARAMS = [HOT, HOT, attrs.evolve(HOT, temperature=0, max_tokens=5)]
TIGHT = {"chunk_tokens": 5, "kv_tokens": 28}  # Prompts go in chunks, and a request is preempted.
TOLERANCES = {"reference": 1e-4, "cpu": 0.04, "cuda": 0.08}


@attrs.frozen
class Guess:
    logits: Tensor
    greedy_pick: int | None


def guesses_of(engine, prompts=PROMPTS, params=PARAMS):
    """Return the guesses by committed and drafted tokens, the results and the steps."""
    guesses, steps = {}, []

    def noting(method):
        def pick(self, logits, entries, counts, uncommitted, candidates):
            given, picked = logits.clone(), method(self, logits, entries, counts, uncommitted, candidates)
            best = (picked[0] if isinstance(picked, tuple) else picked)[:, 0].tolist()
            for row, owner in enumerate(owner for owner, count in enumerate(counts) for _ in range(count)):
                drafted = uncommitted.tokens[owner][uncommitted.visible[row]].tolist() if uncommitted else ()
                guess = Guess(given[row], best[row] if entries[owner].params.greedy else None)
                guesses[tuple(entries[owner].tokens), tuple(drafted)] = guess
            return picked

        return pick

    engine.loop.observers.append(steps.append)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sampler, "choose", noting(Sampler.choose))
        patch.setattr(Sampler, "rank", noting(Sampler.rank))
        results = engine.generate(prompts, params)
    assert all(tokens(results))
    assert not [step.error for step in steps if step.error]
    return guesses, results, steps


@torch.no_grad()
def errors(guesses, oracle):
    """List each guess's relative error, least first. A greedy proposal must be the best of its logits."""
    found = []
    for (text, drafted), guess in guesses.items():
        expected = oracle(text, drafted)
        allowed = expected.isfinite()
        found.append(float((guess.logits - expected)[allowed].norm() / expected[allowed].norm()))
        if not guess.logits.isfinite().equal(allowed) or guess.greedy_pick not in (
            None,
            guess.logits.argmax(),
        ):
            found[-1] = torch.inf
    return sorted(found)


def drafted_errors(backend, target, draft, oracle, **options):
    """The run is checked to have deep acceptances, rejections and a preemption."""
    guesses, results, steps = guesses_of(
        tiny_engine(backend, target, draft=draft, max_batch=2, **TIGHT, **options)
    )
    assert max(len(pick.path) for step in steps for pick in step.picks) > 1
    assert any(result.stats.accepted < result.stats.drafted for result in results)
    assert any(result.stats.preemptions for result in results)
    return errors(guesses, oracle)


def assert_same_bits_however_it_runs(target, draft, shape):
    """On `cpu`, chunks, preemption, overlap, a cache hit and a list change no guess and no text."""
    prompts, options = [[*range(30), 5], *PROMPTS[1:]], {"shape": shape, "draft_quantize": "int8"}
    plain = tokens(tiny_engine("cpu", target).generate(prompts, PARAMS))
    engine = tiny_engine("cpu", target, draft=draft, **options)
    first, *_ = guesses_of(engine, prompts)
    tight = tiny_engine("cpu", target, draft=[draft, "lookup"], chunk_tokens=5, kv_tokens=48, **options)
    runs = [guesses_of(engine, prompts), guesses_of(tight, prompts)]
    runs.append(guesses_of(tiny_engine("cpu", target, draft=draft, overlap=True, **options), prompts))
    assert runs[0][1][0].stats.cached_tokens
    assert any(result.stats.preemptions for result in runs[1][1])
    for guesses, results, _ in runs:
        assert tokens(results) == plain
        assert len(common := guesses.keys() & first.keys()) > len(first) / 4
        assert all(guesses[key].logits.equal(first[key].logits) for key in common)
