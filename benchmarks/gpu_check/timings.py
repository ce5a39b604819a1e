"""Decoding is timed with the 8B shape as the target. Rivals take turns, and five figures have an aim."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import attrs
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.gpu_check.models import LARGE, SMALL, counting_model
from benchmarks.gpu_check.rig import Figures, Rig
from executor import Engine, SamplingParams
from executor.backends.kernel_table import BATCH_INVARIANT
from phases import Chain

ACCURACY = 0.8  # The synthetic drafter is built to get this share of the tokens right.
SETTLING_ROUNDS = 8
GREEDY = SamplingParams(max_tokens=None)
PLAIN = attrs.evolve(GREEDY, speculate=False)
SAMPLED = attrs.evolve(GREEDY, temperature=0.8, seed=0)
FILTERED = attrs.evolve(SAMPLED, top_k=50, top_p=0.9)

Rate = Callable[[int], float]  # It measures something per second at a batch size.


def _engine(rig: Rig, **options: Any) -> Engine:
    """Two of these fit an 80 GB card together."""
    batch = max(rig.batch_sizes)
    sizes = {"max_batch": batch, "max_context": 2048, "kv_tokens": 1024 * batch, "chunk_tokens": 2048}
    return rig.engine(counting_model(rig, LARGE, 1.0), None, **sizes | options)


def _drafting_engine(rig: Rig, shape: Chain | None) -> Engine:
    return _engine(rig, draft=counting_model(rig, SMALL, ACCURACY), shape=shape)


def _round(engine: Engine) -> int:
    """Step until tokens come, and count them."""
    while not (events := engine.step()):
        pass
    if errors := [event.result.error for event in events if event.result]:
        raise RuntimeError(f"a request ended early: {errors[0]}")
    return sum(len(event.token_ids) for event in events)


@contextlib.contextmanager
def _running(rig: Rig, engine: Engine, params: SamplingParams, batch: int) -> Iterator[None]:
    requests = [engine.submit(prompt, params) for prompt in rig.prompts(*[rig.prompt_tokens] * batch)]
    while len(engine.loop.scheduler.running) < batch:
        _round(engine)
    for _ in range(min(SETTLING_ROUNDS, rig.timed_tokens // 4)):
        _round(engine)
    yield
    for request in requests:
        engine.abort(request)
    while engine.busy:
        engine.step()


def _rate(rig: Rig, engine: Engine, params: SamplingParams, batch: int, *, of_rounds: bool = False) -> float:
    """Rivals write equally many tokens of one text, so that the drafter's luck is much the same for both."""
    tokens = rounds = 0
    with _running(rig, engine, params, batch):
        started = time.perf_counter()
        while tokens < batch * rig.timed_tokens:
            tokens, rounds = tokens + _round(engine), rounds + 1
        return (rounds if of_rounds else tokens) / (time.perf_counter() - started)


def _in_turns(rig: Rig, ours: Rate, rival: Rate, sizes: tuple[int, ...] = ()) -> dict[int, Figures]:
    figures = {}
    for size in sizes or rig.batch_sizes:
        pairs = [(ours(size), rival(size)) for _ in range(rig.turns)]
        ratios = [round(own / other, 3) for own, other in pairs]
        figures[size] = {
            "per_second": [round(statistics.median(rates), 1) for rates in zip(*pairs, strict=True)],
            "ratio": statistics.median(ratios),
            "range": [min(ratios), max(ratios)],
        }
    return figures


def _worst(*comparisons: Mapping[int, Figures]) -> float:
    return float(min(figures["ratio"] for by_size in comparisons for figures in by_size.values()))


def _at_least(name: str, measured: float, least: float) -> Figures:
    return {"name": name, "measured": measured, "wanted": f"at least {least}", "met": measured >= least}


def _busy_share(rig: Rig, engine: Engine, params: SamplingParams) -> float:
    """Profile the share of the time from first kernel to last in which any kernel or copy ran."""
    with _running(rig, engine, params, 1), torch.profiler.profile(activities=[rig.profiled]) as profile:
        for _ in range(1 + rig.timed_tokens // 12):
            _round(engine)
    on_device = (event for event in profile.events() if event.device_type.name == rig.profiled.name)
    spans = sorted((event.time_range.start, event.time_range.end) for event in on_device)
    spans = spans[len(spans) // 4 :]  # The profiler stalls the host as it starts.
    busy, reached = 0.0, spans[0][0]
    for start, end in spans:
        busy += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return round(float(busy / (reached - spans[0][0])), 3)


def plain(rig: Rig) -> Figures:
    started = time.perf_counter()
    with _drafting_engine(rig, Chain(5)) as engine:
        start_up = round(time.perf_counter() - started, 1)
        chain = _in_turns(rig, partial(_rate, rig, engine, GREEDY), partial(_rate, rig, engine, PLAIN))
        busy = {"plain": _busy_share(rig, engine, PLAIN), "Chain(5)": _busy_share(rig, engine, GREEDY)}
    return {
        "aim": _at_least("plain tokens a second at batch 1", chain[1]["per_second"][1], 170),
        "Chain(5) over plain": chain,
        "acceptance": f"synthetic: the drafter is built to be right for {ACCURACY} of the tokens",
        "device_busy_at_batch_1": busy,
        "start_up_seconds": start_up,
    }


def sampled(rig: Rig) -> Figures:
    with _drafting_engine(rig, Chain(5)) as engine:
        greedy = partial(_rate, rig, engine, GREEDY)
        hot, filtered = (
            _in_turns(rig, partial(_rate, rig, engine, own), greedy) for own in (SAMPLED, FILTERED)
        )
    return {
        "aim": _at_least("sampled over greedy, at the worst batch size", _worst(hot), 0.95),
        "T = 0.8 over greedy": hot,
        "with top_k and top_p too": filtered,
    }


def head_round(rig: Rig) -> Figures:
    """A random head is never right, but its round costs what a trained one's does."""
    head = rig.head({**LARGE, "num_hidden_layers": 1, "draft_vocab_size": 32000})
    with _engine(rig, draft=head, shape=Chain(5)) as engine:
        steps, rounds = (partial(_rate, rig, engine, own, of_rounds=True) for own in (PLAIN, GREEDY))
        figures = _in_turns(rig, steps, rounds, (1,))
    cost, name = figures[1]["ratio"], "a round of Chain(5) with a head over a plain step, at batch 1"
    return {
        "aim": {"name": name, "measured": cost, "wanted": "at most 1.35", "met": cost <= 1.35},
        "plain steps over rounds": figures,
    }


def invariant(rig: Rig) -> Figures:
    with _engine(rig, kernels=[BATCH_INVARIANT]) as ours, _engine(rig) as default:
        figures = _in_turns(rig, partial(_rate, rig, ours, PLAIN), partial(_rate, rig, default, PLAIN))
    return {
        "aim": _at_least(
            "the invariant mode over the default, at the worst batch size", _worst(figures), 0.85
        ),
        "invariant over default": figures,
    }


def planner(rig: Rig) -> Figures:
    """Each chain has an engine of its own, so that its graphs are no wider than it needs."""
    with _drafting_engine(rig, None) as engine:
        planned = partial(_rate, rig, engine, GREEDY)
        figures = {"plain": _in_turns(rig, planned, partial(_rate, rig, engine, PLAIN))}
        for chain in map(Chain, range(1, 6)):
            with _drafting_engine(rig, chain) as fixed:
                figures[repr(chain)] = _in_turns(rig, planned, partial(_rate, rig, fixed, GREEDY))
    name = "the planner over the best fixed chain, at the worst batch size"
    return {"aim": _at_least(name, _worst(*figures.values()), 0.97), "the planner over": figures}


def transformers_speed(rig: Rig) -> Figures:
    """Time `generate` with its defaults in bfloat16, less the time of a one-token call for the prompt."""
    config, count = LlamaConfig(**rig.sized(LARGE)), rig.timed_tokens // 4
    with torch.device(rig.device):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def seconds(ids: torch.Tensor, tokens: int) -> float:
        started = time.perf_counter()
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
        ).cpu()
        return time.perf_counter() - started

    rates = {}
    for size in rig.batch_sizes:
        ids = torch.tensor(rig.prompts(*[rig.prompt_tokens] * size), device=rig.device)
        seconds(ids, 1 + count)  # Attention kernels are chosen anew for each length.
        rates[size] = round(size * count / (seconds(ids, 1 + count) - seconds(ids, 1)), 1)
    return {"plain_tokens_per_second": rates}
