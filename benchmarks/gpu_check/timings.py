"""Decoding is timed on a real GPU, with the 8B shape as the target and the 1B shape as the drafter."""

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.gpu_check.checks import Figures, prompts
from benchmarks.gpu_check.models import LARGE, SMALL, counting_model
from executor import Engine, SamplingParams
from phases import Chain

ACCURACY = 0.8  # The synthetic drafter is built to get this share of the tokens right.
BATCH_SIZES = (1, 8, 64)
PROMPT_TOKENS = 128
ROUNDS = 48
MODES = {
    "plain": SamplingParams(max_tokens=None, speculate=False),
    "speculative": SamplingParams(max_tokens=None),
    "speculative, T = 0.8": SamplingParams(max_tokens=None, temperature=0.8, seed=0),
}


def _rounds(engine: Engine, count: int) -> int:
    """Step until `count` steps have given tokens, and return how many they gave."""
    tokens = 0
    while count:
        events = engine.step()
        if errors := [event.result.error for event in events if event.result]:
            raise RuntimeError(f"a request ended early: {errors[0]}")
        tokens += sum(len(event.token_ids) for event in events)
        count -= bool(events)
    return tokens


@contextlib.contextmanager
def _running(engine: Engine, batch_size: int, params: SamplingParams) -> Iterator[None]:
    requests = [engine.submit(prompt, params) for prompt in prompts(*[PROMPT_TOKENS] * batch_size)]
    _rounds(engine, 12)  # These rounds take it past every prompt.
    yield
    for request in requests:
        engine.abort(request)
    while engine.busy:
        engine.step()


def _rate(engine: Engine, batch_size: int, params: SamplingParams) -> Figures:
    with _running(engine, batch_size, params):
        started = time.perf_counter()
        tokens = _rounds(engine, ROUNDS)
        seconds = time.perf_counter() - started
    return {
        "tokens_per_second": round(tokens / seconds, 1),
        "tokens_per_round": round(tokens / ROUNDS / batch_size, 2),
        "ms_per_round": round(1000 * seconds / ROUNDS, 2),
    }


def _device_ms(engine: Engine, params: SamplingParams) -> dict[str, float]:
    """Return each phase's median time between events queued before and after its work, sampling included."""
    executor, marks = engine.loop.executor, defaultdict(list)

    def timed(name: str) -> Any:
        method = getattr(executor, name)

        def run(plan: object) -> object:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            outcome = method(plan)
            end.record()
            marks[name].append((start, end))
            return outcome

        return run

    methods = {name: timed(name) for name in ("decode", "draft", "verify", "draft_extend")}
    with _running(engine, 1, params), mock.patch.multiple(executor, **methods):
        _rounds(engine, ROUNDS)
    torch.cuda.synchronize()
    return {
        name: round(statistics.median(a.elapsed_time(b) for a, b in own), 3) for name, own in marks.items()
    }


def _busy_share(engine: Engine, params: SamplingParams) -> float:
    """Profile the share of the time from first kernel to last in which any kernel or copy ran."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with _running(engine, 1, params), torch.profiler.profile(activities=activities) as profile:
        _rounds(engine, 16)
    on_device = (e for e in profile.events() if e.device_type.name == "CUDA")
    spans = sorted((event.time_range.start, event.time_range.end) for event in on_device)
    spans = spans[len(spans) // 4 :]  # The profiler stalls the host as it starts.
    busy, reached = 0.0, spans[0][0]
    for start, end in spans:
        busy += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return round(float(busy / (reached - spans[0][0])), 3)


def specphase_speed() -> Figures:
    target, draft = counting_model(LARGE, 1.0), counting_model(SMALL, ACCURACY)
    started = time.perf_counter()
    with Engine(target, draft=draft, backend="cuda", shape=Chain(5), max_context=2048) as engine:
        figures: Figures = {"start_up_seconds": round(time.perf_counter() - started, 1)}
        for name, params in MODES.items():
            figures[name] = {size: _rate(engine, size, params) for size in BATCH_SIZES}
        with engine.with_shape(None):
            figures["planner"] = {size: _rate(engine, size, MODES["speculative"]) for size in BATCH_SIZES}
        device_ms = _device_ms(engine, MODES["plain"]) | _device_ms(engine, MODES["speculative"])
        busy = {name: _busy_share(engine, MODES[name]) for name in ("plain", "speculative")}
    return figures | {
        "acceptance": f"synthetic: the drafter is built to be right for {ACCURACY} of the tokens",
        "device_ms_at_batch_1": device_ms,
        "verify_over_decode": round(device_ms["verify"] / device_ms["decode"], 3),
        "device_busy_at_batch_1": busy,
    }


def transformers_speed() -> Figures:
    """Time `generate` with its defaults in bfloat16, less the time of a one-token call for the prompt."""
    with torch.device("cuda"):
        model: Any = AutoModelForCausalLM.from_config(LlamaConfig(**LARGE), dtype=torch.bfloat16).eval()

    def seconds(ids: torch.Tensor, tokens: int) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths)
        torch.cuda.synchronize()
        return time.perf_counter() - started

    rates = {}
    for size in BATCH_SIZES:
        ids = torch.tensor(prompts(*[PROMPT_TOKENS] * size), device="cuda")
        seconds(ids, 1 + ROUNDS)  # Attention kernels are chosen anew for each length.
        rates[size] = {
            "tokens_per_second": round(size * ROUNDS / (seconds(ids, 1 + ROUNDS) - seconds(ids, 1)), 1)
        }
    return {"plain": rates}
