"""A host receives events while a request runs, and a result when it ends."""

from typing import Any, Literal

import attrs

FinishReason = Literal["stop", "length", "abort", "error", "tool_calls"]


@attrs.frozen
class TokenLogprob:
    """Unless `logprobs_mode` says otherwise, logprobs come before temperature, penalties and filters."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # The likeliest (token id, logprob) pairs come best first.


@attrs.frozen
class ToolCall:
    name: str
    arguments: dict[str, Any] = attrs.field(hash=False)
    id: str = ""  # The message with the tool's result gives this as its `tool_call_id`.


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
    drafter_failures: int = 0  # The drafter failed for this request, which then went on without it.


@attrs.frozen
class Result:
    token_ids: list[int]  # They include the token that ended the request.
    text: str  # It leaves out the stop string or stop token.
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    stats: Stats
    prompt_tokens: int
    error: str | None = None
    stop_string: str | None = None  # This one of the request's stop strings ended it.
    prompt_logprobs: list[TokenLogprob] | None = None  # Each token of the prompt but the first has one.
    # Only the reply to a `Conversation` has these. Its `text` is then the answer alone.
    reasoning: str = ""
    reasoning_tokens: int = 0
    tool_calls: list[ToolCall] = attrs.field(factory=list)
    seed: int | None = None  # It was given or drawn, and repeats the request. A greedy one needs none.

    @property
    def message(self) -> dict[str, Any]:
        """Return the reply as a message that continues its conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: own for key, own in more.items() if own}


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
    prompt_logprobs: tuple[TokenLogprob, ...] | None = None  # The event with the first token has them.
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()  # Each comes whole, once the model has closed it.
