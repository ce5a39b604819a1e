"""Sampling options must hold at every position, and drafts must not bend the distribution.

An engine may use random numbers differently when it speculates. So a sampled reply is held to its own
logprobs, and never to the other engine's reply.
"""

import itertools
import math
from collections import Counter

import attrs

from phases.probe.cases import Case
from phases.probe.checks.equality import PENALTY
from phases.probe.comparing import NearTieError, UndecidedError, require
from phases.probe.replies import Reply, SkippedError, Token
from phases.probe.session import Session, with_logprobs

_SURPRISE = math.log(2e7)  # A sound engine fails one statistical test in ten million.
_FEWEST_SAMPLES, _MOST_SAMPLES, _SAMPLE_TOKENS = 3, 48, 48
_TOP_P = 0.01


def seed(session: Session, case: Case) -> None:
    body = session.body(case) | {"temperature": 1, "seed": case.seed}
    has_logprobs = "logprobs" not in session.unsupported
    body = with_logprobs(body) if has_logprobs else body
    # The first request may miss the cache and so round differently, but the next two meet the same state.
    first, second = session.ask(body), session.ask(body)
    if first.text != second.text and session.settings.tolerance:
        first, second = second, session.ask(body)
        if first.text != second.text and not (first.tokens and second.tokens):
            raise UndecidedError
        if first.text != second.text and not _drawn_from_the_same(first, second):
            raise NearTieError
    require(first.text == second.text, "one seed gives two replies", first.text, second.text)


def _drawn_from_the_same(first: Reply, second: Reply) -> bool:
    """Any rounding can change a draw, so only equal logprobs put the blame on the random numbers."""
    for own, other in zip(first.tokens or (), second.tokens or (), strict=False):
        if own != other:
            return bool(own.top) and own.top[:2] == other.top[:2] and own.text != other.text
    return False


def distribution(session: Session, case: Case) -> None:
    """Wherever one of the two likeliest tokens was drawn, the logprobs give the odds between them."""
    session.need("logprobs")
    body = session.body(attrs.evolve(case, max_tokens=_SAMPLE_TOKENS))
    body = with_logprobs(body | {"temperature": 1, "top_p": 1, "top_k": 2})
    texts: set[str] = set()
    draws: list[tuple[float, bool]] = []
    for count in range(1, _MOST_SAMPLES + 1):
        session.commands.clear()
        reply = session.ask(body)
        texts.add(reply.text)
        own = [draw for token in reply.tokens or () if (draw := _draw(token))]
        draws += own
        if len(texts) == 1:
            surprise = -(count - 1) * sum(math.log(chance) for chance, _ in own)
            problem = f"{count} requests without a seed all get the same reply"
            require(surprise < _SURPRISE, problem, "different replies", reply.text)
        expected, got = sum(chance for chance, _ in draws), sum(won for _, won in draws)
        variance = sum(chance * (1 - chance) for chance, _ in draws)
        # This is Bernstein's bound, which needs no large sample.
        bound = _SURPRISE / 3 + math.sqrt(_SURPRISE**2 / 9 + 2 * variance * _SURPRISE)
        problem = f"in {count} replies, the likelier token wins the wrong share of {len(draws)} close draws"
        require(abs(got - expected) <= bound, problem, f"{expected:.0f} +- {bound:.0f}", got)
        # Only a count that looks suspicious is worth more requests.
        if count >= _FEWEST_SAMPLES and (got - expected) ** 2 <= 3 * variance:
            break
    if not draws:
        raise SkippedError("the model is too sure of every token")


def _draw(token: Token) -> tuple[float, bool] | None:
    """Return the likeliest token's chance against the second, and whether it won."""
    if len(token.top) < 2:
        return None
    (_, first), (_, second) = token.top[:2]
    # A server's default `min_p` may rule out a second token that is far behind.
    if token.logprob not in (first, second) or not 0 < first - second < math.log(5):
        return None
    return 1 / (1 + math.exp(second - first)), token.logprob == first


def top_p(session: Session, case: Case) -> None:
    session.need("logprobs")
    body = session.body(case) | {"temperature": 1, "top_p": _TOP_P, "seed": case.seed}
    tokens = session.ask(with_logprobs(session.varied(case, body))).tokens or ()
    # Where one token fills the nucleus by itself, nothing else may be drawn.
    certain = [
        (i, token) for i, token in enumerate(tokens) if token.top and token.top[0][1] > math.log(2 * _TOP_P)
    ]
    if not certain:
        raise SkippedError("no token is likely enough to fill the nucleus")
    for index, token in certain:
        is_best = token.logprob >= token.top[0][1] - session.settings.tolerance
        require(is_best, f"token {index} lies outside top_p", token.top[0], (token.text, token.logprob))


def penalty(session: Session, case: Case) -> None:
    """A token that is repeated must still beat every fresh token once it has paid its penalty."""
    session.need("logprobs")
    # Some engines penalise the prompt's tokens too, and a chat template's are unknown here.
    session.need("completions")
    body = session.body(attrs.evolve(case, chat=False))
    tokens = session.ask(with_logprobs(body | {"frequency_penalty": PENALTY})).tokens or ()
    is_applied = any(token.top and token.logprob < token.top[0][1] for token in tokens)
    if not is_applied:
        # These logprobs may include the penalty, so take them from a reply without one, while that agrees.
        pairs = zip(session.baseline(body).tokens or (), tokens, strict=False)
        tokens = tuple(
            own for own, _ in itertools.takewhile(lambda pair: pair[0].text == pair[1].text, pairs)
        )
    counts: Counter[str] = Counter()
    for index, token in enumerate(tokens):
        if not token.text.isascii():
            break  # One record may stand for several tokens, whose counts are then unknown.
        fresh = [
            (other, value)
            for other, value in token.top
            if _is_plain(other) and not counts[other] and other.strip() not in case.prompt
        ]
        if fresh and _is_plain(token.text) and (repeats := counts[token.text]):
            score = token.logprob - PENALTY * repeats + session.settings.tolerance + 1e-3
            got = {"token": token.text, "logprob": token.logprob, "earlier_uses": repeats}
            expected = {"token": fresh[0][0], "logprob": fresh[0][1], "earlier_uses": 0}
            require(score >= fresh[0][1], f"token {index} wins only without its penalty", expected, got)
        counts[token.text] += 1
    if not is_applied and max(counts.values(), default=0) < 2:
        raise SkippedError("the penalty had no repeat to act on")


def _is_plain(text: str) -> bool:
    return bool(text) and text.isascii() and "\\x" not in text and not text.startswith("token_id:")
