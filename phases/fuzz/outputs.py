"""One request's events are held against its plain output as they arrive."""

import math
from collections.abc import Sequence

import attrs

from phases.errors import Rule
from phases.fuzz.cases import Setup
from phases.fuzz.failures import BrokenError, Property
from phases.fuzz.targets import Target
from phases.host.params import SamplingParams
from phases.host.results import Event, Result, TokenLogprob
from phases.toy import Output


@attrs.define
class Expectation:
    """An expectation holds all that is known of a request from outside the loop."""

    target: Target
    setup: Setup
    id: int
    prompt: tuple[int, ...]
    params: SamplingParams
    plain: Output | None  # It becomes None once a near-tie has gone the other way.

    events: list[Event] = attrs.field(factory=list)
    tokens: list[int] = attrs.field(factory=list)
    drafted: int = 0
    aborted: bool = False
    failed: bool = False  # It was in a step that failed.

    @property
    def ended(self) -> bool:
        return bool(self.events) and self.events[-1].result is not None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def take(self, event: Event) -> None:
        if self.ended or (self.aborted and event.token_ids):
            raise self._broken(Property.ENDS_ONCE, f"emitted {list(event.token_ids)} after its end")
        self.events.append(event)
        self._check_records(event)
        for index, token in enumerate(event.token_ids):
            self._take_token(token, event.logprobs[index] if event.logprobs else None)
        text = "".join(event.text for event in self.events)
        if event.result is not None:
            self._check_result(event.result, text)
            self._check_ending(event.result)
        elif self.plain and len(self.tokens) == len(self.plain.token_ids):
            raise self._broken(Property.SAME_ENDING, f"goes on after {self.tokens}, where plain ends")
        elif self.plain and not self.plain.text.startswith(text):
            raise self._broken(Property.SAME_TEXT, f"streamed {text!r}, but plain is {self.plain.text!r}")

    def _check_records(self, event: Event) -> None:
        count = len(event.token_ids)
        lengths = (
            len(event.drafted),
            len(event.pieces),
            None if event.logprobs is None else len(event.logprobs),
        )
        if lengths != (count, count, None if self.params.logprobs is None else count):
            raise self._broken(
                Rule.ONE_COMMIT, f"has {lengths} flags, pieces and logprobs for {count} tokens"
            )
        if count and "".join(event.pieces) != event.text:
            raise self._broken(Rule.ONE_COMMIT, f"has the pieces {event.pieces} for the text {event.text!r}")

    def _take_token(self, token: int, logprob: TokenLogprob | None) -> None:
        self.tokens.append(token)
        if self.plain is None:
            return
        expected = self.plain.token_ids[: len(self.tokens)]
        if len(expected) < len(self.tokens):
            raise self._broken(Property.SAME_ENDING, f"goes on after {expected}, where plain ends")
        if token != expected[-1]:
            target = self.target
            if not (
                target.tolerance and target.near_tie(self.setup, self.prompt, self.params, expected, token)
            ):
                raise self._broken(Property.SAME_TOKENS, f"gave {self.tokens}, but plain gives {expected}")
            self.plain = None
        elif logprob and self.plain.logprobs:
            plain = self.plain.logprobs[len(expected) - 1]
            if not _close(logprob, plain, self.target.tolerance):
                raise self._broken(Property.SAME_LOGPROBS, f"gave {logprob}, but plain gives {plain}")

    def _check_result(self, result: Result, text: str) -> None:
        logprobs = [logprob for event in self.events for logprob in event.logprobs or ()]
        passes = [event for event in self.events if event.token_ids]
        pairs: dict[str, Sequence[object]] = {
            "token_ids": (result.token_ids, self.tokens),
            "text": (result.text, text),
            "logprobs": (result.logprobs, None if self.params.logprobs is None else logprobs),
            "drafted": (result.stats.drafted, self.drafted),
            "accepted": (result.stats.accepted, sum(sum(event.drafted) for event in passes)),
            "target_passes": (result.stats.target_passes, len(passes)),
        }
        for name, (reported, streamed) in pairs.items():
            if reported != streamed:
                raise self._broken(Rule.ONE_COMMIT, f"reports {name}={reported!r}, but had {streamed!r}")

    def _check_ending(self, result: Result) -> None:
        reason = result.finish_reason
        if (reason == "abort") != self.aborted or (reason == "error") != self.failed:
            detail = f"ended with {reason!r}, with aborted={self.aborted} and failed={self.failed}"
            raise self._broken(Property.ISOLATION, detail)
        if self.plain is None or self.aborted or self.failed:
            return
        if (reason, self.tokens) != (self.plain.finish_reason, self.plain.token_ids):
            plain = f"{self.plain.finish_reason!r} after {self.plain.token_ids}"
            raise self._broken(Property.SAME_ENDING, f"has {reason!r} after {self.tokens}; plain has {plain}")
        if result.text != self.plain.text:
            raise self._broken(
                Property.SAME_TEXT, f"gave {result.text!r}, but plain gives {self.plain.text!r}"
            )

    def _broken(self, name: Rule | Property, detail: str) -> BrokenError:
        return BrokenError(name, f"request {self.id} {detail}")


def _close(one: TokenLogprob, other: TokenLogprob, tolerance: float) -> bool:
    """Alternatives that nearly tie may swap places, so only their values are compared."""
    if not tolerance or (one.token_id, len(one.top)) != (other.token_id, len(other.top)):
        return one == other
    values = ((each.logprob, *(value for _, value in each.top)) for each in (one, other))
    return all(math.isclose(a, b, abs_tol=2 * tolerance) for a, b in zip(*values, strict=True))
