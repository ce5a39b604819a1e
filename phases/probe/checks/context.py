"""Near the end of the context a draft has no room, and the engine must draft less or not at all."""

import attrs

from phases.probe.cases import Case
from phases.probe.comparing import require, require_same
from phases.probe.replies import Body, SkippedError
from phases.probe.session import Session

MAX_UNASKED_CONTEXT = 8192  # Filling a longer context is costly, so the user must ask for it.
_FILLER = " a b c d"
_RESERVED = 2  # Engines differ in whether the last tokens of the context can be used.


def edge(session: Session, case: Case) -> None:
    context = session.settings.max_context or session.engine.max_context
    if context is None:
        raise SkippedError("needs the context's size, which the engine does not give")
    if context > MAX_UNASKED_CONTEXT and not session.settings.max_context:
        raise SkippedError(f"a context of {context:,} tokens is filled only if its size is given")

    def filled(copies: int, max_tokens: int) -> Body:
        return session.body(attrs.evolve(case, prompt="a" + _FILLER * copies, max_tokens=max_tokens))

    short, longer = (session.baseline(filled(copies, 1)).prompt_tokens for copies in (1, 2))
    if short is None or longer is None or longer <= short:
        raise SkippedError("needs usage, to measure a prompt")
    copies, spare = divmod(context - short - _RESERVED - 2 - case.offset % 12, longer - short)
    if copies < 0:
        raise SkippedError("the context is too short")
    room = _RESERVED + 2 + case.offset % 12 + spare
    # The first limit fits. The others may be refused, but must not break anything.
    for limit in (room - _RESERVED, room, room + 8):
        body = filled(1 + copies, limit)
        session.commands.clear()
        try:
            got = session.ask(session.varied(case, body))
        except SkippedError:
            if limit < room:
                raise
            continue
        if got.finish_reason == "length" and got.prompt_tokens and got.completion_tokens is not None:
            fits = min(limit, context - got.prompt_tokens - _RESERVED)
            problem = "a reply ends before both max_tokens and the context's end"
            require(got.completion_tokens >= fits, problem, fits, got.completion_tokens)
        if session.plain and limit < room:
            what = "the reply at the context's end"
            require_same(session.ask_plain(body), got, what, session.settings.tolerance)
