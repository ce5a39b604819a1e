"""A reader takes a request's events apart into reasoning, text and tool calls.

The parser gets one token at a time, so nothing depends on how speculation has grouped the tokens. A result
is made of the events, so the joined stream is the whole reply.
"""

import secrets
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate

from executor.chat.conversation import Json, tool_call_from
from executor.chat.response_template import CALLS, REASONING, TEXT
from phases import Event, Result
from phases.host.results import ToolCall
from phases.host.text import TextStream, Vocabulary


@attrs.define
class _Part:
    """Whitespace at a part's end is held back, since it is markup if a delimiter follows."""

    pieces: list[str] = attrs.field(factory=list)
    held: str = ""

    def add(self, text: str, *, leading: str | None) -> None:
        """The characters in `leading` are dropped from the part's start. None stands for all whitespace."""
        if shown := text.rstrip():
            self.pieces.append(self.held + shown if self.pieces else (self.held + shown).lstrip(leading))
            self.held = ""
        self.held += text[len(shown) :]


@attrs.define
class StopGate:
    """The parser reads tokens and not text, so a token waits here while it may begin a stop string."""

    _without_stops: TextStream
    _waiting: deque[tuple[int, int]] = attrs.field(factory=deque)  # Each token has this many characters.
    rest: str = ""  # The request has released this much of the waiting tokens' text.

    def passed(self, token: int, released: str) -> Iterator[int]:
        self._waiting.append((token, len(self._without_stops.push(token, may_stop=False)[0])))
        self.rest += released
        # A token without characters may hold the first bytes of the next one's.
        while sized := next(((i, size) for i, (_, size) in enumerate(self._waiting, 1) if size), None):
            if sized[1] > len(self.rest):
                return
            self.rest = self.rest[sized[1] :]
            yield from [self._waiting.popleft()[0] for _ in range(sized[0])]

    @property
    def waiting(self) -> list[int]:
        return [token for token, _ in self._waiting]


class ReplyReader:
    def __init__(
        self,
        template: ResponseTemplate,
        new_parser: Callable[[Sequence[int]], ResponseParser],
        prefix: Sequence[int],
        vocabulary: Vocabulary,
        markers: Mapping[int, str],
        gate: StopGate | None,
    ) -> None:
        self._template, self._new_parser, self._parser = template, new_parser, new_parser(prefix)
        self._vocabulary, self._markers, self._gate = vocabulary, markers, gate
        self._reasoning, self._text, self._calls = _Part(), _Part(), list[ToolCall]()
        self._reasoning_tokens = 0
        self._unshown: list[int] = []  # These tokens have given no text or call yet.
        self.region: str | None = None  # The parser is inside this field.
        self.opened: set[str] = set()  # It has been inside these.
        self._take([event for event in self._parser.initial_events if event["type"] != "region_chunk"])

    def read(self, event: Event) -> Event:
        result, pieces = event.result, list[str]()
        reasoning, text, calls = len(self._reasoning.pieces), len(self._text.pieces), len(self._calls)
        for count, (token, released) in enumerate(zip(event.token_ids, event.pieces, strict=True), 1):
            before, is_last = len(self._text.pieces), result is not None and count == len(event.token_ids)
            if not (is_last and result and _ends_with_a_token(result)):
                for passed in self._gate.passed(token, released) if self._gate else [token]:
                    self._feed(passed)
            if is_last and result:
                self._finish(result)
            pieces.append("".join(self._text.pieces[before:]))
        if result and not event.token_ids:
            self._finish(result)
        return attrs.evolve(
            event,
            text="".join(self._text.pieces[text:]),
            pieces=tuple(pieces),
            reasoning="".join(self._reasoning.pieces[reasoning:]),
            tool_calls=tuple(self._calls[calls:]),
            result=result and self._whole(result),
        )

    def _feed(self, token: int) -> None:
        if not (token in self._markers or self._vocabulary.token_bytes(token)):
            return
        was_reasoning = self.region == REASONING
        self._unshown.append(token)
        try:
            # A special token has no text, even where the model misplaces it.
            special = "" if self._vocabulary.token_bytes(token) else self._markers[token]
            self._take(self._parser.feed([token]), special)
        except Exception:  # A model may write anything, and other requests must not suffer for it.
            self._show_as_text()
            self._parser = self._new_parser([])
        if self.region == CALLS and not self._unshown:  # The token has also ended what came before the call.
            self._unshown.append(token)
        self._reasoning_tokens += was_reasoning or self.region == REASONING

    def _take(self, events: Sequence[Json], special: str = "") -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if kind == "region_open":
                self.region = field
                self.opened.add(field)
            elif kind == "region_close":
                self.region = None
                if field == CALLS and self._unshown:  # A call that the prompt holds has no tokens.
                    self._add_calls(event["value"])
                self._unshown.clear()
            elif field != CALLS:
                self._add_text(field, event["text"].removesuffix(special))
                self._unshown.clear()

    def _add_text(self, field: str | None, text: str) -> None:
        if field == REASONING:
            self._reasoning.add(text, leading=None)
        else:
            self._text.add(text, leading="\n" if self.opened - {TEXT} else "")

    def _add_calls(self, value: object) -> None:
        calls = [tool_call_from(call) for call in (value if isinstance(value, list) else [value])]
        self._calls += [attrs.evolve(call, id=f"call_{secrets.token_hex(12)}") for call in calls]

    def _show_as_text(self) -> None:
        """A malformed call is no call, but the caller should see what the model wrote."""
        self._add_text(TEXT, self._vocabulary(self._unshown))
        self._unshown, self.region = [], None

    def _finish(self, result: Result) -> None:
        is_complete, rest = _ends_with_a_token(result), ""
        if self._gate:
            for token in self._gate.waiting:
                if result.stop_string is not None and self._vocabulary.token_bytes(token):
                    rest = self._gate.rest  # The stop string begins inside this token.
                    break
                self._feed(token)
        if is_complete and result.token_ids[-1] in self._markers:
            self._feed(result.token_ids[-1])
        last_region = self.region
        try:
            _, events = self._parser.finalize()
            if {"type": "region_open", "field": CALLS} in events:
                last_region = CALLS
                raise ValueError("the call has only begun")
            if last_region == CALLS and not self._is_whole_call(is_complete):
                raise ValueError("the call is cut off")
            # What the parser still holds of a reply that is cut off may be the beginning of a call.
            self._take([event for event in events if is_complete or not self._has_marker(event)])
        except Exception:
            if is_complete or last_region != CALLS:
                self._show_as_text()
        if last_region != CALLS:
            self._add_text(last_region, rest)
        if self._text.held and CALLS not in self.opened:
            is_all_markup = not self._text.pieces and REASONING in self.opened
            self._text.pieces += [] if is_all_markup else [self._text.held]

    def _has_marker(self, event: Json) -> bool:
        return any(marker in event.get("text", "") for marker in self._markers.values())

    def _is_whole_call(self, is_complete: bool) -> bool:
        """The parser closes an open call at the end, and XML that lacks its last arguments still parses."""
        if is_complete and self._template.fields[CALLS].content != "xml-inline":
            return True
        # The parser holds a pattern's match back for as long as it could grow, so the closer may have come.
        closer = self._template.fields[CALLS].close_re
        text = b"".join(self._vocabulary.token_bytes(t) or self._markers[t].encode() for t in self._unshown)
        return closer is not None and any(
            match.end() == len(match.string) for match in closer.finditer(text.decode(errors="replace"))
        )

    def _whole(self, result: Result) -> Result:
        return attrs.evolve(
            result,
            text="".join(self._text.pieces),
            reasoning="".join(self._reasoning.pieces),
            tool_calls=list(self._calls),
            reasoning_tokens=self._reasoning_tokens,
            finish_reason="tool_calls"
            if self._calls and result.finish_reason == "stop"
            else result.finish_reason,
        )


def _ends_with_a_token(result: Result) -> bool:
    """Say whether the model has ended its turn itself, with an end-of-sequence or a stop token."""
    return result.finish_reason == "stop" and result.stop_string is None
