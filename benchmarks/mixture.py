"""This benchmark compares a mixture of experts on the cpu back end with transformers.

It compares the greedy text, and the decode speed at batch 1.
"""

import statistics
import time
from collections.abc import Sequence
from typing import Annotated, Any

import torch
import typer
from transformers import AutoModelForCausalLM

from executor import Engine, SamplingParams

QUESTIONS = (
    "Explain how a bicycle's gears make hills easier.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 150 km in 100 minutes. What is its speed in km/h? Show your steps.",
    "Translate into French: The library closes early on Sundays, so bring your books back by noon.",
)
TIMED_TOKENS = 24
EXPERT_IMPLEMENTATIONS = ("grouped_mm", "eager")  # "batched_mm" copies the weights for every token.


def their_rate(model: Any, prompt: Sequence[int]) -> float:
    """Return transformers' tokens per second after the first token."""
    times: list[float] = []

    def noting(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        times.append(time.perf_counter())
        return scores

    lengths = {"min_new_tokens": TIMED_TOKENS, "max_new_tokens": TIMED_TOKENS}
    model.generate(torch.tensor([prompt]), do_sample=False, logits_processor=[noting], **lengths)
    return (len(times) - 1) / (times[-1] - times[0])


def our_rate(engine: Engine, prompt: Sequence[int]) -> float:
    (result,) = engine.generate([prompt], SamplingParams(max_tokens=TIMED_TOKENS, ignore_eos=True))
    return (TIMED_TOKENS - 1) / result.stats.decode_seconds


def shortfalls(model: Any, prompt: Sequence[int], output: Sequence[int]) -> torch.Tensor:
    """Return how far transformers' logit for each of our tokens lies below its best, given our text."""
    with torch.no_grad():
        logits: torch.Tensor = model(torch.tensor([[*prompt, *output[:-1]]])).logits[0, len(prompt) - 1 :]
    return logits.amax(1) - logits[range(len(output)), output]


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    tokens: Annotated[int, typer.Option(min=1, help="The most tokens to compare for each prompt.")] = 128,
) -> None:
    engine = Engine.from_pretrained(model, backend="cpu")
    prompts = [engine.check([{"role": "user", "content": question}]) for question in QUESTIONS]
    for dtype in (torch.float32, torch.bfloat16):
        theirs: Any = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).eval()
        if dtype is torch.float32:
            results = engine.generate(prompts, SamplingParams(max_tokens=tokens))
            gaps = torch.cat(
                [shortfalls(theirs, p, r.token_ids) for p, r in zip(prompts, results, strict=True)]
            )
            print(
                f"{int((gaps > 0).sum())} of {len(gaps)} tokens are not transformers' first choice", end="; "
            )
            print(f"the largest gap is {gaps.max():.3f} in logits")
        for implementation in EXPERT_IMPLEMENTATIONS:
            theirs.set_experts_implementation(implementation)
            pairs = [(our_rate(engine, prompt), their_rate(theirs, prompt)) for prompt in prompts]
            ours, other = (statistics.median(rates) for rates in zip(*pairs, strict=True))
            print(f"{dtype}, {implementation}: {ours:.1f} tokens/s against {other:.1f}, {ours / other:.2f}x")


if __name__ == "__main__":
    typer.run(main)
