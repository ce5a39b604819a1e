"""A request must end at the right token, wherever in an accepted run that falls.

The runs cannot be seen from outside. So each case moves its ending over several tokens in a row, and
derives what to expect from one longer reply.
"""

import contextlib
import itertools
from typing import TypeVar

import attrs

from phases.probe.cases import Case
from phases.probe.comparing import FaultError, require, require_same
from phases.probe.replies import Body, Reply, SkippedError
from phases.probe.session import Session

Item = TypeVar("Item")
_SWEEP = 4  # A case tries its ending at this many offsets in a row.
_BROKEN_CHARACTER = "\ufffd"


def max_tokens(session: Session, case: Case) -> None:
    body = session.body(case)
    whole = session.baseline(body)
    ends = _token_ends(whole)
    length = whole.completion_tokens or len(whole.tokens or ()) or case.max_tokens
    # If the model ended the reply, a limit just past its end must change nothing.
    limits = [*range(1, length), *([length + 1] if whole.finish_reason == "stop" else [])]
    for limit in _window(limits, case):
        del session.commands[1:]
        got = session.ask(session.varied(case, body | {"max_tokens": limit}))
        count = max(got.completion_tokens or 0, len(got.tokens or ()))
        require(count <= limit, "a reply has more tokens than max_tokens", limit, count)
        if limit > length:
            expected = whole
        else:
            if limit <= len(ends):
                text = whole.text[: ends[limit - 1]]
            else:  # The place of the cut is unknown, but the text before it must agree.
                agrees = whole.text.startswith(got.text.rstrip(_BROKEN_CHARACTER))
                text = got.text if agrees else whole.text
            tokens = whole.tokens and whole.tokens[:limit]
            if whole.tokens and len(whole.tokens) < length and limit > len(ends):
                tokens, got = whole.tokens, attrs.evolve(got, tokens=None)  # Some records are missing.
            expected = Reply(text, "length", tokens, completion_tokens=limit)
        _compare(session, body, expected, got, f"the reply with max_tokens {limit}")


def stop_strings(session: Session, case: Case) -> None:
    body = session.body(case)
    whole = session.baseline(body)
    ends = _token_ends(whole)
    # Each stop string ends with a token, or one character into the next.
    cuts = [end + case.seed % 2 for end in ends] if len(ends) > _SWEEP else range(1, len(whole.text), 3)
    stops = [whole.text[max(0, cut - case.width) : cut].strip() for cut in cuts]
    for stop in _window([stop for stop in dict.fromkeys(stops) if _is_usable(stop)], case):
        start = whole.text.find(stop)
        end = start + len(stop)
        # A later stop string and a close limit may both fall in the same run, and neither may win.
        later = whole.text[end : end + case.width + 2].strip()
        has_later = _is_usable(later) and whole.text.find(later) >= end
        options: Body = {"stop": [later] * has_later + [stop]}
        count = next((index + 1 for index, own in enumerate(ends) if own >= end), None)
        if count and case.offset % 2:
            options["max_tokens"] = count + 1
        del session.commands[1:]
        got = session.ask(session.varied(case, body | options))
        expected = Reply(whole.text[:start], "stop", whole.tokens and whole.tokens[:count])
        require(stop not in got.text, "a reply holds its stop string", expected.summary(), got.summary())
        if count and (got.completion_tokens or 0) > count:  # Some engines leave the stop's tokens out.
            expected = attrs.evolve(expected, completion_tokens=count)
        if got.finish_reason == "stop" and len(got.text) < start and whole.text.startswith(got.text):
            # After a near-tie a stop string may come sooner, and hide the place where the replies part.
            for hidden in options["stop"]:
                with contextlib.suppress(FaultError):
                    _compare(session, body, expected, attrs.evolve(got, text=got.text + hidden), "")
        _compare(session, body, expected, got, f"the reply with the stop string {stop!r}")


def _is_usable(stop: str) -> bool:
    return bool(stop) and _BROKEN_CHARACTER not in stop and "\0" not in stop


def _window(items: list[Item], case: Case) -> list[Item]:
    if not items:
        raise SkippedError("the reply is too short to cut")
    first = min(case.offset % len(items), max(0, len(items) - _SWEEP))
    return items[first : first + _SWEEP]


def _token_ends(reply: Reply) -> list[int]:
    """Return where each token ends in the text, as far as that is certain."""
    tokens = reply.tokens or ()
    if len(tokens) < (reply.completion_tokens or 0):  # A character of several tokens may have one record.
        tokens = tuple(itertools.takewhile(lambda token: token.text.isascii(), tokens))
    ends = [0]
    for token in tokens:
        if not _is_usable(token.text) or not reply.text.startswith(token.text, ends[-1]):
            break
        ends.append(ends[-1] + len(token.text))
    return ends[1:]


def _compare(session: Session, body: Body, expected: Reply, got: Reply, what: str) -> None:
    if "messages" in body and expected.text.rstrip() == got.text.rstrip():  # A chat parser may trim it.
        expected = attrs.evolve(expected, text=got.text)
    require_same(expected, got, what, session.settings.tolerance)
