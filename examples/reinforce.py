"""Teach SmolLM2-135M to write in short words: sample with the engine, train with transformers, update.

python examples/reinforce.py
"""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from executor import Engine, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING = ["The weather today", "My favourite book", "Scientists have found", "In the old town,"]
HELD_OUT = ["The committee said", "Cooking at home", "Last summer we", "A good teacher"]
SAMPLES, TOKENS = 16, 12


def short_words(text: str) -> float:
    """The reward is the share of words with at most three letters."""
    return statistics.mean([word.isalpha() and len(word) <= 3 for word in text.split()] or [0])


def train(
    model: Any, tokenizer: Any, reward: Callable[[str], float], steps: int, rate: float
) -> tuple[float, float]:
    """Return the mean reward on the held-out prompts, before and after."""

    def params(seed: int) -> SamplingParams:
        return SamplingParams(n=SAMPLES, max_tokens=TOKENS, ignore_eos=True, temperature=1, seed=seed)

    def evaluate() -> float:
        return statistics.mean(reward(result.text) for result in engine.generate(HELD_OUT, params(0)))

    optimizer = torch.optim.Adam(model.parameters(), lr=rate, fused=True)
    with Engine.from_model(model, tokenizer) as engine:
        before = evaluate()
        for step, text in zip(range(steps), itertools.cycle(TRAINING)):
            prompt = engine.encode(text)
            results = engine.generate([prompt], params(step * SAMPLES))
            rewards = torch.tensor([float(reward(result.text)) for result in results])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

            ids = torch.tensor([prompt + result.token_ids for result in results])
            logits = model(ids[:, :-1], logits_to_keep=TOKENS).logits
            logprobs = logits.log_softmax(2).gather(2, ids[:, -TOKENS:, None])[..., 0]
            (-advantages[:, None] * logprobs).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

            engine.update_weights(model.state_dict())
            print(f"step {step + 1}: reward {rewards.mean():.2f}, such as {text + results[0].text!r}")
        return before, evaluate()


if __name__ == "__main__":
    policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    before, after = train(policy, AutoTokenizer.from_pretrained(MODEL), short_words, steps=12, rate=5e-5)
    print(f"held-out reward: {before:.2f} before, {after:.2f} after")
