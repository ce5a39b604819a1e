"""One request's events are held against its plain output as they arrive."""

import math
from collections import deque
from collections.abc import Sequence

import attrs

from phases.errors import Rule
from phases.fuzz.cases import Setup
from phases.fuzz.failures import BrokenError
from phases.fuzz.injector import PICK_ERROR
from phases.fuzz.properties import Property
from phases.fuzz.statistics import History, Interval
from phases.fuzz.targets import Target
from phases.host.params import SamplingParams
from phases.host.results import Event, Result, TokenLogprob
from phases.outcomes import Pick
from phases.requests import Request, State
from phases.toy import Output


@attrs.define(eq=False)
class Expectation:
    """An expectation holds all that is known of a request from outside the loop."""

    target: Target
    setup: Setup
    _live: Request  # The loop's own record says only how far the KV has got.
    prompt: tuple[int, ...]
    params: SamplingParams
    plain: Output | None  # It becomes None once a near-tie has gone the other way.

    events: list[Event] = attrs.field(factory=list)
    tokens: list[int] = attrs.field(factory=list)
    history: History = attrs.field(factory=History)
    aborted: bool = False
    failed: bool = False  # It was in a step that failed, or its own pick did.
    drafter_failed: bool = False
    # Each pick that has been read, and has yet to come as an event, has its drafter and its nodes here.
    _picks: deque[tuple[Pick, str, int]] = attrs.field(factory=deque)

    @property
    def id(self) -> int:
        return self._live.id

    @property
    def running(self) -> bool:
        return self._live.state is State.RUNNING

    @property
    def computed(self) -> int:
        """Count the tokens with target KV. After the prompt, that is all but the newest."""
        prefilling = self._live.state is State.PREFILLING
        return self._live.prefilled if prefilling else self.length - 1

    @property
    def drafter_len(self) -> int:
        return self._live.drafter_len

    @property
    def junction(self) -> int:
        return self._live.junction

    @property
    def ended(self) -> bool:
        return bool(self.events) and self.events[-1].result is not None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def abort(self, when: Interval) -> None:
        if not self.aborted:
            self.aborted, self.history.ended = True, when

    def expect(self, pick: Pick, drafter: str, nodes: int) -> None:
        if not (self.aborted or self.ended or self.failed):
            self._picks.append((pick, drafter, nodes))

    def take(self, event: Event, when: Interval) -> None:
        if self.ended or (self.aborted and event.token_ids):
            raise self._broken(Property.ENDS_ONCE, f"emitted {list(event.token_ids)} after its end")
        self.events.append(event)
        self._check_records(event)
        if self._picks:
            self._check_commit(event, when, *self._picks.popleft())
        for index, token in enumerate(event.token_ids):
            self._take_token(token, event.logprobs[index] if event.logprobs else None)
        text = "".join(event.text for event in self.events)
        if event.result is not None:
            self.history.ended = self.history.ended or when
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
        # An error releases the text that was held back, which belongs to no token of this event.
        cut = event.result is not None and event.result.finish_reason in ("abort", "error")
        if "".join(event.pieces) != (event.text[: sum(map(len, event.pieces))] if cut else event.text):
            raise self._broken(Rule.ONE_COMMIT, f"has the pieces {event.pieces} for the text {event.text!r}")

    def _check_commit(self, event: Event, when: Interval, pick: Pick, drafter: str, nodes: int) -> None:
        """An event has its pick's tokens up to the first ending, without one that could not be chosen."""
        good, count = pick.tokens[: len(pick.tokens) - bool(pick.error)], len(event.token_ids)
        ends = event.result is not None and event.result.finish_reason in ("stop", "length")
        self.failed |= pick.error == PICK_ERROR and not ends
        flags = ((True,) * len(pick.path) + (False,))[:count]
        if (event.token_ids, event.drafted) != (good[:count] if ends else good, flags):
            raise self._broken(Rule.ONE_COMMIT, f"emitted {event.token_ids}, {event.drafted} for {pick}")
        self.history.first_commit = self.history.first_commit or when
        self.history.runs.append(sum(flags))
        if nodes:
            self.history.drafts.append((drafter, nodes, sum(flags)))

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
        pairs: dict[str, Sequence[object]] = {
            "token_ids": (result.token_ids, self.tokens),
            "text": (result.text, text),
            "logprobs": (result.logprobs, None if self.params.logprobs is None else logprobs),
            "stats": (result.stats, self.history.expected(result.stats)),
            "prompt_tokens": (result.prompt_tokens, len(self.prompt)),
            "an error": (bool(result.error), result.finish_reason == "error"),
        }
        for name, (reported, streamed) in pairs.items():
            if reported != streamed:
                raise self._broken(Rule.ONE_COMMIT, f"reports {name}={reported!r}, but had {streamed!r}")

    def _check_ending(self, result: Result) -> None:
        reason = result.finish_reason
        if (reason == "abort") != self.aborted or (reason == "error") != self.failed:
            detail = f"ended with {reason!r}, with aborted={self.aborted} and failed={self.failed}"
            raise self._broken(Property.ISOLATION, detail)
        if self.plain is None:
            return
        if self.aborted or self.failed:
            self._check_cut_text(result.text, self.plain)
            return
        if (reason, self.tokens) != (self.plain.finish_reason, self.plain.token_ids):
            plain = f"{self.plain.finish_reason!r} after {self.plain.token_ids}"
            raise self._broken(Property.SAME_ENDING, f"has {reason!r} after {self.tokens}; plain has {plain}")
        if result.text != self.plain.text:
            raise self._broken(
                Property.SAME_TEXT, f"gave {result.text!r}, but plain gives {self.plain.text!r}"
            )

    def _check_cut_text(self, text: str, plain: Output) -> None:
        """A request that is cut short has the text that a token limit at that point would give."""
        expected, count = "", len(self.tokens)
        if count == len(plain.token_ids):
            raise self._broken(Property.SAME_ENDING, f"was cut short after {self.tokens}, where plain ends")
        if count:
            limited = attrs.evolve(
                self.params, max_tokens=count, min_tokens=min(self.params.min_tokens, count)
            )
            expected = self.target.plain(self.setup, self.prompt, limited).text
        if text != expected:
            raise self._broken(Property.SAME_TEXT, f"was cut short with {text!r}, not {expected!r}")

    def _broken(self, name: Rule | Property, detail: str) -> BrokenError:
        return BrokenError(name, f"request {self.id} {detail}")


def _close(one: TokenLogprob, other: TokenLogprob, tolerance: float) -> bool:
    """Alternatives that nearly tie may swap places, so only their values are compared."""
    if not tolerance or (one.token_id, len(one.top)) != (other.token_id, len(other.top)):
        return one == other
    values = ((each.logprob, *(value for _, value in each.top)) for each in (one, other))
    return all(math.isclose(a, b, abs_tol=2 * tolerance) for a, b in zip(*values, strict=True))
