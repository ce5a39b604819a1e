"""A greedy reply must not depend on speculation, on streaming, or on the engine's other requests."""

import attrs

from phases.probe.cases import Case
from phases.probe.comparing import require_same
from phases.probe.replies import SkippedError
from phases.probe.session import Session, streamed

PENALTY = 2.0
# This is longer than a few pages of a KV cache.
_PREAMBLE = "Read these notes before you answer. The shop opens at nine, and closes at five on weekdays. " * 2


def same_as_plain(session: Session, case: Case) -> None:
    for penalty in (0.0, PENALTY):
        body = session.body(case) | ({"frequency_penalty": penalty} if penalty else {})
        session.commands.clear()
        try:
            expected = session.ask_plain(body)
            got = session.ask(session.varied(case, body))
        except SkippedError:
            if penalty:
                return  # The check of penalties lists this refusal.
            raise
        require_same(expected, got, "the reply with speculation", session.settings.tolerance, penalty)


def stream(session: Session, case: Case) -> None:
    session.need("stream")
    body, case = session.body(case), attrs.evolve(case, stream=True)
    whole = session.baseline(body)
    require_same(whole, session.ask(session.varied(case, body)), "the stream", session.settings.tolerance)
    # Text that may begin a stop string is held back, and must still come out when the reply ends.
    if (end := whole.text[-case.width :].replace("\ufffd", "").replace("\0", "")).strip():
        session.commands.pop()
        got = session.ask(session.varied(case, body | {"stop": [f"{end}@@@@"]}))
        if f"{end}@@@@" not in whole.text:
            what = "the stream that ends in part of a stop string"
            require_same(whole, got, what, session.settings.tolerance)


def batch_mates(session: Session, case: Case) -> None:
    if session.settings.concurrency < 2:
        raise SkippedError("needs a concurrency of 2 or more")
    body = session.body(case)
    alone = session.baseline(body)
    # The mates end at other times, and every second one samples.
    mates = [
        session.body(attrs.evolve(case, prompt=prompt, max_tokens=2 + (case.offset + 7 * index) % 24))
        | ({"temperature": 1, "seed": case.seed} if index % 2 else {})
        for index, prompt in enumerate(case.mates[: session.settings.concurrency - 1])
    ]
    place = case.seed % (len(mates) + 1)
    replies = session.ask_together([*mates[:place], session.varied(case, body), *mates[place:]])
    require_same(alone, replies[place], f"request {place + 1} of a batch", session.settings.tolerance)


def cache_hit(session: Session, case: Case) -> None:
    # The number makes the first request a miss, even when a case is tried again.
    start = f"{session.settings.seed}.{session.sent}. {_PREAMBLE}"
    body = session.body(attrs.evolve(case, prompt=start + case.prompt))
    cold = session.baseline(body)
    for prompt in (start + case.prompt + cold.text[: case.offset + 1], start + case.mates[0]):
        session.ask(session.body(attrs.evolve(case, prompt=prompt, max_tokens=4)))
    warm = session.ask(session.varied(case, body))
    require_same(cold, warm, "the reply after a cache hit", session.settings.tolerance)


def disconnect(session: Session, case: Case) -> None:
    session.need("stream")
    body = session.body(case)
    before = session.baseline(body)
    dropped = session.body(attrs.evolve(case, prompt=case.mates[0], max_tokens=64))
    session.abandon(streamed(dropped), 1 + case.offset % 4)
    after = session.ask(session.varied(case, body))
    require_same(before, after, "the reply after another's disconnect", session.settings.tolerance)
