"""The fused sampler must give torch's tokens, and the batch-invariant mode the same bits however it runs."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch

from benchmarks.gpu_check.checks import GREEDY, SAMPLED, TREE, errors, shadowed
from benchmarks.gpu_check.rig import Figures, Rig
from executor import Checkpoint, Result
from executor.backends import gumbel
from executor.backends.kernel_table import BATCH_INVARIANT
from executor.backends.picks import DrawSettings
from phases import Chain
from phases.contract.noise import noise_key

FILTERS: Mapping[str, Mapping[str, Any]] = {
    "no filter": {},
    "min_p": {"min_p": 0.05},
    "top_k": {"top_k": 50},
    "top_p": {"top_p": 0.9},
    "every filter": {"min_p": 0.01, "top_k": 50, "top_p": 0.9},
}
ROWS, POSITION = 256, 7
LEAST_AGREEMENT = 0.99  # Sums in another order may move a filter's edge by a token.


def fused(rig: Rig, name: str) -> Figures:
    sampler, device = rig.backend().fused_sampler, rig.device
    assert sampler is not None
    logits = 2 * torch.randn(ROWS, rig.vocab_size, generator=torch.Generator().manual_seed(0)).to(device)
    filters: dict[str, Any] = {"min_p": 0.0, "top_k": rig.vocab_size, "top_p": 1.0, **FILTERS[name]}
    temperatures = [(0.0, 0.8, 1.0, 2.0)[row % 4] for row in range(ROWS)]
    settings = [DrawSettings(seed, POSITION, temperature=t, **filters) for seed, t in enumerate(temperatures)]
    draws = gumbel.Draws(
        torch.tensor([noise_key(seed, POSITION) for seed in range(ROWS)], device=device),
        torch.tensor(temperatures, device=device),
        **{key: torch.full((ROWS,), value, device=device) for key, value in filters.items()},
    )
    kept = gumbel.drawn_from(logits, draws, logits.argmax(1)).isfinite()
    shares = {}
    for count in (1, 8):
        expected = gumbel.choose(logits, draws, count)
        is_equal = sampler.pick(logits, count, settings, [1] * ROWS).tokens == expected
        # Where a filter keeps fewer tokens than are asked for, torch's order of the rest is not defined.
        shares[count] = round(float(is_equal[kept.gather(1, expected)].float().mean()), 4)
    return {"passed": min(shares.values()) >= LEAST_AGREEMENT, "agreement_by_candidates": shares}


def invariant(rig: Rig, model: Checkpoint) -> Figures:
    prompts, params = rig.prompts(9, 300, 31), [GREEDY, SAMPLED, GREEDY]
    mode: dict[str, Any] = {"kernels": [BATCH_INVARIANT]}
    runs: dict[str, list[Result]] = {}
    with rig.engine(model, max_batch=1, prefix_cache=False, **mode) as engine:
        alone = engine.generate(prompts, params)
    with rig.engine(model, draft=model, shape=Chain(3), chunk_tokens=7, **mode) as engine:
        runs["in a batch, in chunks"] = engine.generate(
            prompts, [attrs.evolve(p, speculate=False) for p in params]
        )
        runs["a chain, from the cache"] = engine.generate(prompts, params)
    with rig.engine(model, draft=model, shape=TREE, **mode) as engine:
        runs["a tree"] = engine.generate(prompts, params)
    equal = {
        name: all(
            (a.token_ids, a.logprobs) == (b.token_ids, b.logprobs) for a, b in zip(run, alone, strict=True)
        )
        for name, run in runs.items()
    }
    figures = shadowed(rig, model, model, TREE, **mode)
    return figures | {
        "passed": figures["passed"] and all(equal.values()) and not errors(alone),
        "equal": equal,
    }
