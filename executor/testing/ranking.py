"""Rounding moves every logit a little, so a token is judged by the rivals that must beat it all the same."""

from collections.abc import Collection, Sequence

import attrs
import torch

from executor.backends.gumbel import noise
from phases import SamplingParams
from phases.contract.noise import noise_key
from phases.toy.oracle import noise_seed
from phases.toy.sampling import process


@attrs.frozen
class Ranking:
    """It ranks tokens with the toy's sampler, which shares only the noise with the executor's."""

    prompt: Sequence[int]
    params: SamplingParams
    eos_token_ids: Collection[int]
    tolerance: float

    def surely_better(self, token: int, logits: Sequence[float], history: Sequence[int]) -> list[int]:
        """`history` is all that precedes the token, with the prompt."""
        gumbel = [0.0] * len(logits)
        if not self.params.greedy:
            key = noise_key(noise_seed(self.prompt, self.params), len(history))
            gumbel = noise(torch.tensor([key]), len(logits))[0].tolist()

        def scores(own: int, nudge: float) -> list[float]:
            """Move one logit one way and all others the other way, which also decides the filters' edge."""
            moved = [logit + (nudge if each == own else -nudge) for each, logit in enumerate(logits)]
            kept = process(moved, self.params, history, len(self.prompt), self.eos_token_ids)
            return [score + drawn for score, drawn in zip(kept, gumbel, strict=True)]

        best_case = scores(token, self.tolerance)
        rivals = [each for each, score in enumerate(best_case) if score > best_case[token]]
        return [rival for rival in rivals if scores(rival, -self.tolerance)[rival] > best_case[token]]
