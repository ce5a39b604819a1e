"""This module reads OpenAI's responses, whole or streamed, into one form."""

from collections.abc import Iterable, Mapping
from typing import Any

import attrs

Body = dict[str, Any]


class SkippedError(Exception):
    """The engine refused a request, or a case has nothing to judge. Neither is a fault."""


class BrokenError(Exception):
    """The engine failed on a request, or its reply is malformed."""


class GoneError(BrokenError):
    """The engine no longer answers, so the run ends."""


@attrs.frozen
class Token:
    text: str
    logprob: float
    top: tuple[tuple[str, float], ...]  # The likeliest tokens and their logprobs, best first.


@attrs.frozen
class Reply:
    """Whatever the engine did not report is None."""

    text: str
    finish_reason: str | None = None
    tokens: tuple[Token, ...] | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None

    def summary(self) -> Body:
        shown = {name: getattr(self, name) for name in ("text", "finish_reason", "completion_tokens")}
        return {name: value for name, value in shown.items() if value is not None}


def read_reply(chunks: Iterable[Any]) -> Reply:
    """Join a stream's chunks. A whole response is read as a stream of one."""
    texts: list[str] = []
    tokens: list[Token] = []
    usage: dict[str, int] = {}
    finish_reason = None
    for chunk in chunks:
        try:
            if chunk.get("error"):
                raise BrokenError(f"an error in place of a reply: {chunk['error']!r}")
            usage = {name: int(chunk["usage"][name]) for name in _COUNTS} if chunk.get("usage") else usage
            for choice in chunk["choices"]:
                text = _text(choice)
                if finish_reason and (text or choice.get("finish_reason")):
                    raise BrokenError("the reply goes on after its finish_reason")
                texts.append(text)
                tokens += _tokens(choice.get("logprobs") or {})
                finish_reason = finish_reason or choice.get("finish_reason")
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError) as error:
            raise BrokenError(f"a reply is not in OpenAI's form ({error!r}): {chunk!r}") from None
    if finish_reason not in ("stop", "length"):
        raise BrokenError(f"the reply's finish_reason is {finish_reason!r}")
    return Reply("".join(texts), finish_reason, tuple(tokens) or None, **usage)


_COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")


def _text(choice: Mapping[str, Any]) -> str:
    message = choice.get("message") or choice.get("delta") or {}
    if message.get("reasoning_content") or message.get("reasoning"):
        raise SkippedError("chat replies hold reasoning, whose tokens are not in their text")
    text = choice.get("text") or message.get("content") or ""
    if not isinstance(text, str):
        raise TypeError("the text is not a string")
    return text


def _tokens(logprobs: Mapping[str, Any]) -> list[Token]:
    """Chat has one record for each token, and completions have parallel lists. llama.cpp uses chat's form."""
    if "tokens" in logprobs:
        tops = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
        columns = zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True)
        return [_token(text, logprob, (top or {}).items()) for text, logprob, top in columns]
    return [
        _token(own["token"], own["logprob"], ((t["token"], t["logprob"]) for t in own["top_logprobs"] or ()))
        for own in logprobs.get("content") or ()
    ]


def _token(text: str, logprob: float, top: Iterable[tuple[str, float | None]]) -> Token:
    # JSON has no minus infinity, so a token that is ruled out may have null.
    listed = [(str(other), float(value)) for other, value in top if value is not None]
    return Token(str(text), float(logprob), tuple(sorted(listed, key=lambda pair: -pair[1])))
