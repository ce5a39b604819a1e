"""Turns tokens into text that is safe to show: whole characters, and no part of a stop string."""

from collections.abc import Callable, Sequence

import attrs

Decode = Callable[[Sequence[int]], str]

_REPLACEMENT = "\ufffd"
_LONGEST_PARTIAL = 3  # An unfinished UTF-8 character decodes to at most one replacement per byte.


@attrs.define
class TextStream:
    _decode: Decode
    _stops: tuple[str, ...]
    # A token's text can depend on its predecessor (a leading space), so one stays as context.
    _window: list[int] = attrs.field(factory=list)
    _taken: int = 0  # Characters of the window's text that have been passed on.
    _held: str = ""  # Text that may turn out to begin a stop string.

    def follow(self, token: int) -> None:
        """Continue after `token`, whose own text is not wanted."""
        text = self._decode([token])
        if _REPLACEMENT not in text:
            self._window, self._taken = [token], len(text)

    def push(self, token: int, *, may_stop: bool) -> tuple[str, bool]:
        """The text that `token` releases, and whether it completed a stop string."""
        old = len(self._held)
        text = self._held + self._characters(token)
        found = (text.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops if may_stop)
        if starts := [start for start in found if start >= 0]:
            self._window, self._taken, self._held = [], 0, ""
            return text[: min(starts)], True
        safe = min((_start_of_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe], False

    def rest(self) -> str:
        """What is still held back, for a request that has ended."""
        return self._held + self._decode(self._window)[self._taken :]

    def _characters(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = max(len(text.rstrip(_REPLACEMENT)), len(text) - _LONGEST_PARTIAL)
        new = text[self._taken : whole]
        self._taken += len(new)
        if new and whole == len(text):
            self.follow(token)
        return new


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest end of `text` starts that is a proper beginning of `stop`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
