"""The oracle says what a request must produce alone.

It uses no pages, no drafts, and none of the loop's code for endings or text.
"""

from collections.abc import Sequence

import attrs

from phases.host.config import Config
from phases.host.params import SamplingParams
from phases.host.results import FinishReason, TokenLogprob
from phases.scheduling.intake import request_seed
from phases.toy.model import EOS, ToyModel, decode
from phases.toy.sampling import process, ranked, token_logprob, with_noise


@attrs.frozen
class Output:
    """An output is the part of a result that speculation must not change."""

    token_ids: list[int]
    text: str
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None


def plain_output(
    model: ToyModel, config: Config, prompt: Sequence[int], params: SamplingParams, end_at: int | None = None
) -> Output:
    """`end_at` is a position where a script forced EOS. Sampling needs `params.seed`."""
    tokens, cells = list(prompt), model.prefill(prompt)
    output: list[int] = []
    logprobs: list[TokenLogprob] = []
    endings = {*params.stop_token_ids, *(() if params.ignore_eos else config.eos_token_ids)}

    def finish(text: str, reason: FinishReason) -> Output:
        return Output(output, text, reason, None if params.logprobs is None else logprobs)

    while len(tokens) < min(config.max_context, config.kv_tokens) and len(output) != params.max_tokens:
        feature = model.attend(cells)
        logits = model.logits(feature)
        scores = process(logits, params, tokens, len(prompt), config.eos_token_ids)
        if not params.greedy:
            assert params.seed is not None
            scores = with_noise(scores, request_seed(prompt, params), len(tokens))
        token = EOS if len(tokens) == end_at else ranked(scores)[0]
        cells.append(model.cell(token, len(tokens), feature))
        tokens.append(token)
        output.append(token)
        logprobs.append(token_logprob(logits, token, params.logprobs or 0))
        if token in endings:
            return finish(decode(output[:-1]), "stop")
        if len(output) > params.min_tokens and (starts := _new_stops(output, params.stop)):
            return finish(decode(output)[: min(starts)], "stop")
    return finish(decode(output), "length")


def _new_stops(output: Sequence[int], stops: Sequence[str]) -> list[int]:
    """Return the start of each stop string that the last token completed."""
    text, old = decode(output), len(decode(output[:-1]).rstrip("\ufffd"))
    return [i for stop in stops for i in range(len(text)) if text.startswith(stop, i) and i + len(stop) > old]
