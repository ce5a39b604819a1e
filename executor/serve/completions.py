"""This module is OpenAI's `/v1/completions`."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

import pydantic
from pydantic import Field

from executor import Engine, Event, Result
from executor.serve.bodies import Json, List
from executor.serve.choices import MAX_CHOICES, ChoicesBody, ChoicesReply
from executor.serve.errors import ApiError
from phases import TokenLogprob

ECHO_TOKENS = 64  # A prompt's logprobs are encoded this many at a time, and other streams go on in between.


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


class CompletionBody(ChoicesBody):
    unsupported: ClassVar[Mapping[str, Any]] = {**ChoicesBody.unsupported, "best_of": 1, "suffix": ""}

    prompt: Annotated[
        List[str | List[int]], Field(max_length=MAX_CHOICES), pydantic.BeforeValidator(_as_batch)
    ]
    max_tokens: int = 16
    logprobs: int | None = None
    echo: bool = False

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0

    def prompts(self, engine: Engine) -> list[list[int]]:
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ApiError(400, f"n times the number of prompts is at most {MAX_CHOICES}", param="n")
        return [engine.check(prompt) for prompt in self.prompt]

    def options(self, engine: Engine) -> dict[str, Any]:
        return super().options(engine) | {
            # Every request gives a token, which the reply then leaves out.
            "max_tokens": 1 if self.only_echoes else self.max_tokens,
            "logprobs": self.logprobs,
            "prompt_logprobs": self.logprobs if self.echo else None,
        }

    def reply(self, engine: Engine, prompts: Sequence[Any]) -> ChoicesReply:
        return _CompletionReply(self, engine, prompts)


class _CompletionReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, engine: Engine, prompts: Sequence[list[int]]) -> None:
        super().__init__(body, engine)
        self._body, self._prompts = body, prompts
        self._echoes = [self._as_text(prompt) if body.echo else "" for prompt in body.prompt]
        self._begun: set[int] = set()
        self._shown: Counter[int] = Counter()  # Characters of tokens so far, by choice.

    def _as_text(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        return b"".join(map(self._token_bytes, prompt)).decode(errors="replace")

    def _choice(self, index: int, result: Result) -> Json:
        text, reason = ("", "length") if self._body.only_echoes else (result.text, result.finish_reason)
        output = [] if self._body.only_echoes else result.token_ids
        ids = self._ids(prompt_token_ids=self._prompts[index // self._n], token_ids=output)
        return {"index": index, "finish_reason": reason, "text": self._echoes[index // self._n] + text, **ids}

    def _deltas(self, index: int, event: Event) -> Iterator[Json]:
        empty = {"index": index, "finish_reason": None, "text": "", "logprobs": None} | self._ids(
            token_ids=()
        )
        is_first = index not in self._begun
        self._begun.add(index)
        prompt = self._ids(prompt_token_ids=self._prompts[index // self._n]) if is_first else {}
        for part in self._parts(index, event, echoes=self._body.echo and is_first):
            yield empty | part | prompt
            prompt = {}

    def _parts(self, index: int, event: Event, *, echoes: bool) -> Iterator[Json]:
        if echoes:
            yield from self._echo(index, event.prompt_logprobs or ())
        if self._body.only_echoes:
            yield {"finish_reason": event.result and "length"}
        else:
            logprobs = self._logprobs(index, event.logprobs) if event.logprobs else None
            reason = event.result and event.result.finish_reason
            ids = self._ids(token_ids=event.token_ids)
            yield {"finish_reason": reason, "text": event.text, "logprobs": logprobs, **ids}

    def _echo(self, index: int, records: Sequence[TokenLogprob]) -> Iterator[Json]:
        text = self._echoes[index // self._n]
        if self._body.logprobs is None:
            yield {"text": text}
            return
        # Nothing comes before the first token, so it has no logprob.
        first = self._logprobs(index, [TokenLogprob(self._prompts[index // self._n][0], 0.0)])
        yield {"text": text, "logprobs": first | {"token_logprobs": [None], "top_logprobs": [None]}}
        for start in range(0, len(records), ECHO_TOKENS):
            yield {"logprobs": self._logprobs(index, records[start : start + ECHO_TOKENS])}
        self._shown[index] = len(text)  # The text may spell special tokens, which have no bytes.

    def _logprobs(self, index: int, records: Sequence[TokenLogprob]) -> Json:
        # A character starts with any byte but a continuation byte.
        sizes = (sum(byte >> 6 != 2 for byte in self._token_bytes(record.token_id)) for record in records)
        *offsets, self._shown[index] = itertools.accumulate(sizes, initial=self._shown[index])
        return {
            "tokens": [self._token(record.token_id) for record in records],
            "token_logprobs": [record.logprob for record in records],
            "top_logprobs": [
                {self._token(token): logprob for token, logprob in (*r.top, (r.token_id, r.logprob))}
                for r in records
            ],
            "text_offset": offsets,
        }

    def _output_tokens(self) -> int:
        return 0 if self._body.only_echoes else super()._output_tokens()
