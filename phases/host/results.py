"""What a host receives: events while a request runs, and a result when it ends."""

from typing import Literal

import attrs

FinishReason = Literal["stop", "length", "abort", "error"]


@attrs.frozen
class TokenLogprob:
    """From the raw logits, before temperature, penalties and filters."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # The likeliest (token id, logprob), best first.


@attrs.frozen
class DrafterStats:
    drafts: int  # Rounds in which its draft was verified.
    drafted: int
    accepted: int


@attrs.frozen
class Stats:
    drafted: int  # Draft nodes that the target verified.
    accepted: int  # Output tokens that came from a draft.
    target_passes: int  # Target forwards that gave this request a token.
    prefill_seconds: float  # From admission to the first token.
    decode_seconds: float  # From the first token to the end.
    drafts: int  # Rounds with a draft.
    accepted_by_depth: tuple[int, ...]  # The rounds that accepted a token at depth 1, 2, ...
    by_drafter: dict[str, DrafterStats]
    cached_tokens: int  # Prompt tokens that the prefix cache spared it.
    preemptions: int


@attrs.frozen
class Result:
    token_ids: list[int]  # Through the token that ended the request.
    text: str  # Without the stop string or stop token.
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    stats: Stats
    prompt_tokens: int
    error: str | None = None


@attrs.frozen
class Event:
    """What one step added to one request. The events' texts, joined, are the result's text."""

    request_id: int
    token_ids: tuple[int, ...]
    text: str
    drafted: tuple[bool, ...]  # For each token, whether a draft proposed it.
    pieces: tuple[str, ...]  # For each token, the part of `text` that it released.
    logprobs: tuple[TokenLogprob, ...] | None
    result: Result | None
