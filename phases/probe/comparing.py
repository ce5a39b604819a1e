"""This module tells a near-tie from a real difference.

Wide and single-token passes round differently, so on most engines two greedy replies may part. That is
harmless only if, where they part, the other reply's token was almost as likely as the expected one.
"""

import math
from typing import Any

import attrs

from phases.probe.replies import Reply, Token


class FaultError(Exception):
    def __init__(self, problem: str, expected: Any, got: Any) -> None:
        super().__init__(problem)
        self.problem, self.expected, self.got = problem, expected, got


class NearTieError(Exception):
    """Rounding explains a difference, so the rest of the case cannot be judged."""


class UndecidedError(Exception):
    """Two replies differ, and there are no logprobs to say why."""


def require(holds: object, problem: str, expected: Any, got: Any) -> None:
    if not holds:
        raise FaultError(problem, expected, got)


def require_same(expected: Reply, got: Reply, what: str, tolerance: float, penalty: float = 0.0) -> None:
    """Compare two greedy replies in everything that both report. `what` describes the second."""
    ours, theirs = expected.summary(), got.summary()
    differing = [name for name in ours if name in theirs and ours[name] != theirs[name]]
    if not differing and expected.tokens and got.tokens and _texts(expected) != _texts(got):
        differing, ours, theirs = ["list of tokens"], {"tokens": _texts(expected)}, {"tokens": _texts(got)}
    if differing:
        # With the same text in as many tokens, rounding has changed nothing.
        only_the_reason = (
            differing == ["finish_reason"] and "completion_tokens" in ours.keys() & theirs.keys()
        )
        if tolerance and not only_the_reason and _Ties(tolerance, penalty).explain(expected, got):
            raise NearTieError
        raise FaultError(f"{what} has the wrong {differing[0]}", ours, theirs)
    for index, (own, other) in enumerate(zip(expected.tokens or (), got.tokens or (), strict=False)):
        problem = f"{what} has another logprob for token {index}, {own.text!r}"
        require(abs(own.logprob - other.logprob) <= tolerance, problem, own.logprob, other.logprob)


def _texts(reply: Reply) -> list[str]:
    return [token.text for token in reply.tokens or ()]


@attrs.frozen
class _Ties:
    tolerance: float
    penalty: float  # This is the frequency penalty, which logprobs may or may not include.

    def explain(self, expected: Reply, got: Reply) -> bool:
        if not expected.tokens:
            if got.tokens:
                return self.explain(got, expected)
            if expected.text == got.text:
                return False
            raise UndecidedError
        if got.tokens and _is_complete(expected) and _is_complete(got):
            pairs = zip(expected.tokens, got.tokens, strict=False)
            return next(
                (self._parts(own, other.text) for own, other in pairs if own.text != other.text), False
            )
        return self._explain_text(expected, got.text)

    def _explain_text(self, expected: Reply, text: str) -> bool:
        """With no tokens to compare, follow the expected ones along the other reply's text."""
        tokens, start = expected.tokens or (), 0
        for index, token in enumerate(tokens):
            rest = text[start:]
            if not expected.text.startswith(token.text, start):
                # Special tokens and parts of characters are not spelt as in the text, so the place is lost.
                return any(self._has_rival(later) for later in tokens[index:])
            if not _is_complete(expected) and not (token.text + rest[: len(token.text)]).isascii():
                return True  # The tie may be in a record that is missing.
            if not rest.startswith(token.text):
                return self._parts(token, rest)
            if any(_may_begin(other, rest) and self._is_tie(token, value) for other, value in _others(token)):
                return True
            start += len(token.text)
        return text != expected.text and not _is_complete(expected)  # The end token may have no record.

    def _parts(self, token: Token, rest: str) -> bool:
        """Say whether rounding may have given the start of `rest` in place of `token`."""
        if not token.top:
            raise UndecidedError
        if any(_is_special(other) and self._is_tie(token, value) for other, value in _others(token)):
            return True
        if listed := [value for other, value in _others(token) if _may_begin(other, rest)]:
            return any(self._is_tie(token, value) for value in listed)
        return self.penalty > 0 or token.logprob - token.top[-1][1] <= self.tolerance

    def _has_rival(self, token: Token) -> bool:
        if not token.top:
            raise UndecidedError
        return self.penalty > 0 or any(self._is_tie(token, value) for _, value in _others(token))

    def _is_tie(self, token: Token, other: float) -> bool:
        """Engines count repeats in different ways, so any multiple of the penalty may close the gap."""
        gap = token.logprob - other
        return (
            abs(math.remainder(gap, self.penalty) if self.penalty and math.isfinite(gap) else gap)
            <= self.tolerance
        )


def _others(token: Token) -> list[tuple[str, float]]:
    return [pair for pair in token.top if pair != (token.text, token.logprob)]


def _is_complete(reply: Reply) -> bool:
    return len(reply.tokens or ()) >= (reply.completion_tokens or 0)


def _may_begin(token: str, rest: str) -> bool:
    is_part_of_a_character = "\ufffd" in token or "\\x" in token
    return (
        rest.startswith(token)
        or token.startswith(rest)
        or (is_part_of_a_character and not rest[:8].isascii())
    )


def _is_special(token: str) -> bool:
    """Such a token may add no text, so anything may follow it."""
    return token.startswith("<") and token.endswith(">")
