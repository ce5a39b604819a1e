"""The oracle says what a request must produce alone.

It uses no pages, no drafts, and none of the loop's code for seeds, endings or text.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import attrs

from phases.host.config import Config
from phases.host.params import SamplingParams
from phases.host.results import FinishReason, TokenLogprob
from phases.host.text import Decode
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

    def picks() -> Iterator[tuple[int, TokenLogprob]]:
        tokens, cells, seed = list(prompt), model.prefill(prompt), noise_seed(prompt, params)
        while True:
            feature = model.attend(cells)
            logits = model.logits(feature)
            scores = process(logits, params, tokens, len(prompt), config.eos_token_ids)
            if not params.greedy:
                scores = with_noise(scores, seed, len(tokens))
            token = EOS if len(tokens) == end_at else ranked(scores)[0]
            cells.append(model.cell(token, len(tokens), feature))
            tokens.append(token)
            yield token, token_logprob(logits, token, params.logprobs or 0)

    return up_to_the_ending(picks(), config, len(prompt), params, decode)


def noise_seed(prompt: Sequence[int], params: SamplingParams) -> int:
    """A seed must give the same text in every release, so its derivation is stated a second time here."""
    if params.greedy:
        return 0
    assert params.seed is not None
    words = b"".join((word % 2**64).to_bytes(8, "little") for word in (params.seed, *prompt))
    return int(hashlib.blake2b(words, digest_size=8).hexdigest(), 16) // 2


def up_to_the_ending(
    picks: Iterable[tuple[int, TokenLogprob | None]],
    config: Config,
    prompt_len: int,
    params: SamplingParams,
    decode: Decode,
) -> Output:
    """Take tokens until one ends the request. If they run out before that, the reason is "error"."""
    output: list[int] = []
    logprobs: list[TokenLogprob] = []
    endings = {*params.stop_token_ids, *(() if params.ignore_eos else config.eos_token_ids)}

    def finish(text: str, reason: FinishReason) -> Output:
        return Output(output, text, reason, None if params.logprobs is None else logprobs)

    for token, logprob in picks:
        output.append(token)
        logprobs += [logprob] if logprob else []
        if token in endings:
            return finish(decode(output[:-1]), "stop")
        if len(output) > params.min_tokens and (starts := _new_stops(output, params.stop, decode)):
            return finish(decode(output)[: min(starts)], "stop")
        if len(output) in (params.max_tokens, min(config.max_context, config.kv_tokens) - prompt_len):
            return finish(decode(output), "length")
    return finish(decode(output), "error")


def _new_stops(output: Sequence[int], stops: Sequence[str], decode: Decode) -> list[int]:
    """Return the start of each stop string that the last token completed."""
    text, old = decode(output), len(decode(output[:-1]).rstrip("\ufffd"))
    return [i for stop in stops for i in range(len(text)) if text.startswith(stop, i) and i + len(stop) > old]
