"""`python -m benchmarks.long_prompt` times streams beside a long prompt, and the prefill of `n` choices.

Each setting has an engine of its own, and they take turns, so that all see the same machine.
"""

import argparse
import itertools
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from executor import Engine, SamplingParams
from executor.cli.engine_options import DEFAULT_DRAFT, DEFAULT_MODEL
from phases import Chain

TOPICS = ("how rivers form", "how to bake bread", "why the moon has phases", "how a bicycle works")
UNCUT_AND_APART: dict[str, Any] = {"mixed": False, "max_slowdown": None}
COMPARISONS: dict[str, dict[str, dict[str, Any]]] = {
    "budget": {"whole chunks, apart": UNCUT_AND_APART, "the defaults": {}},
    # The planner's drafts vary with the machine's noise, so forwards are counted with a fixed chain.
    "mixed": {
        "apart": UNCUT_AND_APART | {"shape": Chain(3)},
        "mixed": {"max_slowdown": None, "shape": Chain(3)},
    },
}


class Figures(NamedTuple):
    longest_gap: float  # No stream waited longer between two tokens, in seconds.
    seconds: float  # This runs from the prompt's arrival until all requests have ended.
    target_forwards: int


def random_prompt(generator: random.Random, length: int) -> list[int]:
    return [generator.randrange(100, 5000) for _ in range(length)]


def streams_and_a_prompt(engine: Engine, prompt: Sequence[int], stream_tokens: int) -> Figures:
    params = SamplingParams(max_tokens=stream_tokens, ignore_eos=True)
    streams = {engine.submit([{"role": "user", "content": f"Explain {topic}."}], params) for topic in TOPICS}
    times: dict[int, list[float]] = {stream: [] for stream in streams}
    arrived, forwards = 0.0, 0
    while engine.busy:
        events, now = engine.step(), time.perf_counter()
        forwards += bool(arrived) and engine.phase in ("EXTEND", "DECODE", "VERIFY", "MIXED")
        for event in events:
            times.get(event.request_id, []).append(now)
        if not arrived and min(map(len, times.values())) >= 3:
            engine.submit(list(prompt), SamplingParams(max_tokens=8, ignore_eos=True))
            times, arrived = {stream: [now] for stream in streams}, now
    gaps = (later - earlier for own in times.values() for earlier, later in itertools.pairwise(own))
    return Figures(max(gaps), time.perf_counter() - arrived, forwards)


def prefill_seconds(engine: Engine, prompt: list[int], choices: int) -> float:
    started = time.perf_counter()
    engine.generate([prompt] * choices, SamplingParams(max_tokens=1, temperature=1))
    return time.perf_counter() - started


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compare", choices=COMPARISONS, default="budget")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--draft", default=DEFAULT_DRAFT)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--stream-tokens", type=int, default=96)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    draft = None if arguments.draft == "none" else arguments.draft
    engines = {
        name: Engine.from_pretrained(arguments.model, draft=draft, **own)
        for name, own in COMPARISONS[arguments.compare].items()
    }
    generator = random.Random(0)

    runs: dict[str, list[Figures]] = {name: [] for name in engines}
    for _ in range(arguments.repeats):
        prompt = random_prompt(generator, arguments.prompt_tokens)
        for name, engine in engines.items():
            runs[name].append(streams_and_a_prompt(engine, prompt, arguments.stream_tokens))
    first = next(iter(runs.values()))
    for name, own in runs.items():
        print(name)
        for index, figure in enumerate(Figures._fields):
            ratios = [ours[index] / theirs[index] for ours, theirs in zip(own, first, strict=True)]
            print(f"  {figure}: {spread([run[index] for run in own])}; against the first, {spread(ratios)}")

    engine, ratios = list(engines.values())[-1], []
    for _ in range(arguments.repeats):
        one, eight = (prefill_seconds(engine, random_prompt(generator, 400), choices) for choices in (1, 8))
        ratios.append(eight / one)
    print(f"the prefill of 400 tokens for eight choices, against one: {spread(ratios)}")


if __name__ == "__main__":
    main()
