"""A completion is scored as the end of a prompt, in the forwards that generation would run."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from executor.engine.intake import Array, Prompt, listed
from executor.models.tokenization import Tokenizer, encode, encode_continuation
from phases import InvalidInputError, Loop, Result, SamplingParams, TokenLogprob
from phases.host.params import MAX_LOGPROBS
from phases.host.validation import token_ids, whole_number

Completion = str | Sequence[int] | Array


class _Engine(Protocol):
    tokenizer: Tokenizer | None

    @property
    def loop(self) -> Loop: ...

    def check(self, prompt: Prompt) -> list[int]: ...

    def generate(self, prompts: Sequence[Prompt], params: Sequence[SamplingParams]) -> list[Result]: ...


def score(engine: _Engine, pairs: Iterable[tuple[Prompt, Completion]], top: int) -> list[list[TokenLogprob]]:
    whole_number("top", top, 0, MAX_LOGPROBS)
    encoded = [_encode(engine, prompt, completion) for prompt, completion in pairs]
    wanted = [(prompt, completion) for prompt, completion in encoded if completion]
    prompts = [prompt + completion[:-1] for prompt, completion in wanted]
    results = iter(engine.generate(prompts, [_ending_in(completion[-1], top) for _, completion in wanted]))
    return [_scores(next(results))[len(prompt) - 1 :] if completion else [] for prompt, completion in encoded]


def _encode(engine: _Engine, prompt: Prompt, completion: Completion) -> tuple[list[int], list[int]]:
    start = engine.check(prompt)
    if isinstance(completion, str):
        completion = _tokenize(engine, prompt, start, completion)
    elif isinstance(completion, Tensor | np.ndarray):
        completion = listed(completion)
    elif not isinstance(completion, list | tuple):
        raise InvalidInputError(f"a completion is text or token ids, not {type(completion).__name__}")
    return start, token_ids("the completion", completion, engine.loop.scheduler.capabilities.vocab_size)


def _tokenize(engine: _Engine, prompt: Prompt, start: list[int], text: str) -> list[int]:
    """Some tokenizers put a space before a text, so it is read after its prompt if that changes neither."""
    if engine.tokenizer is None:
        raise InvalidInputError("this engine has no tokenizer, so completions must be token ids")
    context = engine.loop.scheduler.config.max_context
    if isinstance(prompt, str):
        whole = encode(prompt + text, engine.tokenizer, context)
        if list(whole[: len(start)]) == start:
            return list(whole[len(start) :])
    return encode_continuation(text, engine.tokenizer, context)


def _ending_in(token: int, top: int) -> SamplingParams:
    """The last token is forced, since a prompt may not fill the context as a sampled completion may."""

    def force(prompt: Sequence[int], output: Sequence[int], logits: Tensor) -> Tensor:
        return (torch.arange(len(logits), device=logits.device) == token).float()

    return SamplingParams(
        max_tokens=1,
        logits_processors=[force],
        logprobs=top,
        prompt_logprobs=top,
        logprobs_mode="raw_logprobs",
    )


def _scores(result: Result) -> list[TokenLogprob]:
    if result.prompt_logprobs is None or not result.logprobs:
        raise RuntimeError(f"scoring failed: {result.error or result.finish_reason}")
    return result.prompt_logprobs + result.logprobs
