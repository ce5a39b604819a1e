"""Holds a model that is divided among ranks against one process: its output, its memory and its speed.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.tensor_parallel [--model NAME]

It runs on `cpu`. Rank 0 also loads the whole model, with the cores of all ranks, and times the two in turns.
It fails if a token or a logprob differs, or if a rank holds over 60% of the weights.
"""

import argparse
import statistics
import time

import psutil

from executor import Engine, SamplingParams
from executor.backends.cpu.model import CpuModel
from executor.ranks.place import Place
from executor.runner.runner import Runner
from phases import Result

PROMPTS = ["The three laws of motion are", "def merge_sort(items):", "Once upon a time, in a small town,"]
MOST_WEIGHTS = 0.6


def load(model: str, quantize: str | None, ranks: int) -> tuple[Engine, int, int]:
    """Also return the bytes of its matrices, and how much more of its own memory the process has."""

    def private() -> int:
        memory = psutil.Process().memory_info()
        return int(memory.rss - memory.shared)

    before = private()
    engine = Engine.from_pretrained(
        model, backend="cpu", quantize=quantize, kv_tokens=512, tensor_parallel=ranks, distributed=ranks > 1
    )
    runner = engine.loop.executor
    assert isinstance(runner, Runner)
    assert isinstance(runner.target, CpuModel)
    return engine, runner.target.weight_bytes, private() - before


def timed(engine: Engine, prompt: str, params: SamplingParams) -> tuple[Result, float]:
    """The speed is of decoding, after the first token."""
    arrivals = [(event, time.perf_counter()) for event in engine.stream(prompt, params)]
    (_, first), (last, end) = arrivals[0], arrivals[-1]
    assert last.result is not None
    return last.result, (len(last.result.token_ids) - 1) / (end - first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantize")
    parser.add_argument("--tokens", type=int, default=24)
    arguments, ranks = parser.parse_args(), Place.from_environment().ranks
    if ranks == 1:
        parser.error("start it with torchrun")

    divided, *own = load(arguments.model, arguments.quantize, ranks)
    with divided:
        assert divided.peers is not None
        held = divided.peers.share(own)
        if divided.is_follower:
            return divided.follow()
        whole, weight_bytes, resident = load(arguments.model, arguments.quantize, 1)
        turns = []
        for number, prompt in enumerate(PROMPTS):
            params = SamplingParams(
                max_tokens=arguments.tokens, ignore_eos=True, logprobs=1, temperature=0.4 * number, seed=1
            )
            turns.append((*timed(divided, prompt, params), *timed(whole, prompt, params)))

    print(f"{arguments.model} on {ranks} ranks")
    is_same = all((a.token_ids, a.logprobs) == (b.token_ids, b.logprobs) for a, _, b, _ in turns)
    print(f"tokens and logprobs: {'the same bits' if is_same else 'DIFFERENT'}")
    print(f"one process: {weight_bytes / 1e6:.0f} MB of weights; loading took {resident / 1e6:.0f} MB")
    for rank, (weights, grown) in enumerate(held):
        print(f"rank {rank}: {weights / weight_bytes:.1%} of the weights; loading took {grown / 1e6:.0f} MB")
    ours, theirs = [rate for _, rate, _, _ in turns], [rate for _, _, _, rate in turns]
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    print(f"tokens/s: {statistics.median(ours):.1f} divided, {statistics.median(theirs):.1f} in one process")
    print(f"divided / one process: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    raise SystemExit(not is_same or max(weights for weights, _ in held) > MOST_WEIGHTS * weight_bytes)


if __name__ == "__main__":
    main()
