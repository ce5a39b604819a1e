"""This module logs a line for each request, and each unknown field once. Neither holds a message's text."""

import itertools
import logging
import time
import urllib.parse
from collections.abc import Set

import attrs
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from executor.serve.replies import Reply

MAX_IGNORED_NAMES = 256
MAX_NAMES_IN_A_LINE = 16

_log = logging.getLogger("specphase.serve")


def _printable(text: str) -> str:
    """A client chose this text, and it must neither begin a line nor steer a terminal."""
    return urllib.parse.quote(text[:80], safe="/: ", errors="replace")


@attrs.frozen
class IgnoredFields:
    _seen: set[str] = attrs.field(factory=set)

    def note(self, names: Set[str]) -> None:
        room = min(MAX_NAMES_IN_A_LINE, MAX_IGNORED_NAMES - len(self._seen))
        if new := {name[:80] for name in itertools.islice(names - self._seen, room)} - self._seen:
            self._seen.update(new)
            _log.warning(
                "requests have what this server ignores: '%s'", "', '".join(sorted(map(_printable, new)))
            )


@attrs.frozen
class LogRequests:
    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, send_and_note)
        finally:
            address = (scope.get("client") or "-")[0]
            request = " ".join(map(_printable, (address, scope["method"], scope["path"])))
            outcome = _outcome(reply) if (reply := scope.get("state", {}).get("reply")) else ""
            _log.info("%s %d in %.2f s%s", request, status, time.perf_counter() - start, outcome)


def _outcome(reply: Reply) -> str:
    if not (results := reply.results.values()):
        return ": unfinished"
    prompt, cached = sum(r.prompt_tokens for r in results), sum(r.stats.cached_tokens for r in results)
    output, accepted = sum(len(r.token_ids) for r in results), sum(r.stats.accepted for r in results)
    reasons = ", ".join(sorted({result.finish_reason for result in results}))
    read = f"{prompt} prompt tokens ({cached} cached)"
    return f": {read}, {output} output tokens ({accepted} from drafts), {reasons}"
