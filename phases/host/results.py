"""A host receives events while a request runs, and a result when it ends."""

from typing import Literal

import attrs

FinishReason = Literal["stop", "length", "abort", "error"]


@attrs.frozen
class TokenLogprob:
    """Logprobs come from the raw logits, before temperature, penalties and filters."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # The likeliest (token id, logprob) pairs come best first.


@attrs.frozen
class DrafterStats:
    drafts: int  # Its draft was verified in this many rounds.
    drafted: int
    accepted: int


@attrs.frozen
class Stats:
    drafted: int  # The target verified this many draft nodes.
    accepted: int  # This many output tokens came from a draft.
    target_passes: int  # This many target forwards gave the request a token.
    prefill_seconds: float  # They run from admission to the first token.
    decode_seconds: float  # They run from the first token to the end.
    drafts: int  # This many rounds had a draft.
    accepted_by_depth: tuple[int, ...]  # It counts the rounds that accepted a token at depth 1, 2, ...
    by_drafter: dict[str, DrafterStats]
    cached_tokens: int  # The prefix cache supplied this many prompt tokens.
    preemptions: int
    drafter_prefill_seconds: float = 0.0  # The drafter spent this part of `decode_seconds` on the prompt.


@attrs.frozen
class Result:
    token_ids: list[int]  # They include the token that ended the request.
    text: str  # It leaves out the stop string or stop token.
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    stats: Stats
    prompt_tokens: int
    error: str | None = None


@attrs.frozen
class Event:
    """An event is what one step added to one request. The events' texts, joined, are the result's text."""

    request_id: int
    token_ids: tuple[int, ...]
    text: str
    drafted: tuple[bool, ...]  # It says for each token whether a draft proposed it.
    pieces: tuple[str, ...]  # Each token released this part of `text`.
    logprobs: tuple[TokenLogprob, ...] | None
    result: Result | None
