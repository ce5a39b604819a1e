"""The toy runs the keyed Gumbel sampler on plain lists, with every option of `SamplingParams`."""

import itertools
import math
import struct
from collections import Counter
from collections.abc import Collection, Sequence

from phases.contract.noise import noise_key
from phases.host.params import SamplingParams
from phases.host.results import TokenLogprob
from phases.toy.model import digest


def ranked(scores: Sequence[float]) -> list[int]:
    """Return the token ids, best first. The lower id wins a tie."""
    return sorted(range(len(scores)), key=scores.__getitem__, reverse=True)


def process(
    logits: Sequence[float],
    params: SamplingParams,
    history: Sequence[int],
    prompt_len: int,
    eos_token_ids: Collection[int],
) -> list[float]:
    """Apply bias, penalties, temperature and filters. `history` is all that precedes the pick."""
    scores, output = list(logits), history[prompt_len:]
    for token, bias in params.logit_bias.items():
        scores[token] += bias
    if len(output) < params.min_tokens:
        for token in (*params.stop_token_ids, *eos_token_ids):  # As in vLLM, `ignore_eos` lifts no ban.
            scores[token] = -math.inf
    if (penalty := params.repetition_penalty) != 1:
        for token in set(history):
            scores[token] *= 1 / penalty if scores[token] > 0 else penalty
    if params.frequency_penalty or params.presence_penalty:
        for token, count in Counter(output).items():
            scores[token] -= count * params.frequency_penalty + params.presence_penalty
    return scores if params.greedy else _filtered([score / params.temperature for score in scores], params)


def with_noise(scores: Sequence[float], seed: int, position: int) -> list[float]:
    words = struct.unpack(f"<{len(scores)}I", digest([noise_key(seed, position)], 4 * len(scores)))
    return [s - math.log(-math.log((word + 0.5) / 2**32)) for s, word in zip(scores, words, strict=True)]


def token_logprob(logits: Sequence[float], token: int, alternatives: int) -> TokenLogprob:
    total = math.log(sum(map(math.exp, logits)))
    top = tuple((other, logits[other] - total) for other in ranked(logits)[:alternatives])
    return TokenLogprob(token, logits[token] - total, top)


def _filtered(scores: list[float], params: SamplingParams) -> list[float]:
    order = ranked(scores)[: params.top_k if params.top_k > 0 else None]
    weights = [math.exp(scores[token] - scores[order[0]]) for token in order]
    weights = [weight for weight in weights if weight >= params.min_p]
    mass = params.top_p * sum(weights)
    kept = order[: 1 + sum(before < mass for before in itertools.accumulate(weights[:-1]))]
    return [score if token in kept else -math.inf for token, score in enumerate(scores)]
