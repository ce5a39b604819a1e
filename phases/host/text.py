"""Tokens become text that is safe to show: it has whole characters, and no part of a stop string."""

import bisect
import codecs
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

import attrs

from phases.errors import InvalidInputError

Decode = Callable[[Sequence[int]], str]

_REPLACEMENT = "\ufffd"
_CHARACTER_TOKENS = 4  # A character has at most four bytes, and so spans at most four tokens with text.


class Vocabulary(ABC):
    """A vocabulary is a `Decode` that knows each token's bytes, and so where each character ends."""

    special_ids: Mapping[str, int]  # The special tokens are keyed by their spelling. They have no bytes.

    @abstractmethod
    def token_bytes(self, token: int, *, first: bool = False) -> bytes:
        """Return what the token adds to a text. The `first` token with bytes may lose a leading space."""

    def __call__(self, tokens: Sequence[int]) -> str:
        reader = _ByteReader(self)
        return "".join(map(reader.read, tokens)) + reader.rest()

    def check_stops(self, stops: Sequence[str]) -> None:
        """A stop string can name a special token, but cannot join one to text, in which it never appears."""
        texts = "\0".join(stop for stop in stops if stop not in self.special_ids)
        if special := next((special for special in self.special_ids if special in texts), None):
            raise InvalidInputError(
                f"the special token {special!r} must be a stop string of its own, not part of a longer one"
            )


@attrs.define
class _ByteReader:
    """This reader takes whole characters from a vocabulary's bytes."""

    _vocabulary: Vocabulary
    _started: bool = False  # It says whether any token so far had bytes.
    _partial: bytes = b""  # These bytes begin an unfinished character.
    _from_prompt: int = 0  # This many of those bytes are the prompt's.

    def follow(self, prompt: Sequence[int]) -> None:
        newest = filter(None, map(self._vocabulary.token_bytes, reversed(prompt)))
        last_bytes = b"".join(reversed(list(itertools.islice(newest, _CHARACTER_TOKENS))))
        _, self._partial = _whole_characters(last_bytes)
        self._started, self._from_prompt = bool(last_bytes), len(self._partial)

    def read(self, token: int) -> str:
        data = self._partial + self._vocabulary.token_bytes(token, first=not self._started)
        self._started = self._started or bool(self._vocabulary.token_bytes(token))
        text, self._partial = _whole_characters(data)
        if text and self._from_prompt:
            # A character that the prompt began belongs to the output only if the output finishes it.
            if not data.startswith(text[0].encode()):
                text, self._partial = _whole_characters(data[self._from_prompt :])
            self._from_prompt = 0
        return text

    def rest(self) -> str:
        return self._partial[self._from_prompt :].decode(errors="replace")


def _whole_characters(data: bytes) -> tuple[str, bytes]:
    """Return the text of `data`, and the bytes at its end that may yet become a character."""
    text, used = codecs.utf_8_decode(data, "replace", False)
    return text, data[used:]


@attrs.define
class _WindowReader:
    """This reader takes whole characters from any other `Decode`, by decoding the last few tokens again."""

    _decode: Decode
    _window: list[int] = attrs.field(factory=list)
    _taken: int = 0  # This many characters of the window's text have been passed on.

    def follow(self, tokens: Sequence[int]) -> None:
        """Keep the newest tokens that decode to whole characters, since a leading space depends on them."""
        recent = list(itertools.islice(filter(self._has_text, reversed(tokens)), 2 * _CHARACTER_TOKENS))[::-1]
        for end in range(len(recent), 0, -1):
            for start in reversed(range(end)):
                if _REPLACEMENT not in (text := self._decode(recent[start:end])):
                    self._window, self._taken = recent[start:end], len(text)
                    return

    def read(self, token: int) -> str:
        if not self._has_text(token):
            return ""
        self._window.append(token)
        text, taken = self._decode(self._window), self._taken
        whole = self._taken = max(taken, len(text.rstrip(_REPLACEMENT)))
        if not text.endswith(_REPLACEMENT):
            self.follow(self._window)
        if len(self._window) > 4 * _CHARACTER_TOKENS:
            # After so long a run of broken characters, only the last can still become whole.
            whole = max(whole, len(text) - 1)
            del self._window[:-_CHARACTER_TOKENS]
            self._taken = len(self._decode(self._window)) - (len(text) - whole)
        return text[taken:whole]

    def rest(self) -> str:
        return self._decode(self._window)[self._taken :]

    def _has_text(self, token: int) -> bool:
        # A lone space would be stripped as a leading one, so the token is decoded twice over.
        return bool(self._decode([token, token]))


@attrs.define
class TextStream:
    _reader: _ByteReader | _WindowReader
    _stops: list[str]  # They are sorted.
    _special_stops: Mapping[int, str]  # A stop string spells each of these special tokens.
    _held: str = ""  # This text may turn out to begin a stop string.
    stopped_by: str | None = None

    @classmethod
    def after(
        cls, prompt: Sequence[int], decode: Decode, stops: tuple[str, ...], *, verbatim: bool = False
    ) -> "TextStream":
        """Start the text after `prompt`. With `verbatim` it is the output's bytes, which a constraint saw."""
        reader: _ByteReader | _WindowReader = _WindowReader(decode)
        special_ids: Mapping[str, int] = {}
        if isinstance(decode, Vocabulary):
            reader, special_ids = _ByteReader(decode, started=verbatim), decode.special_ids
        if not verbatim:
            reader.follow(prompt)
        special_stops = {special_ids[stop]: stop for stop in stops if stop in special_ids}
        return cls(reader, sorted(stops), special_stops)

    def push(self, token: int, *, may_stop: bool) -> tuple[str, bool]:
        """Return the text that `token` releases, and whether it completed a stop string."""
        if may_stop and token in self._special_stops:
            self.stopped_by = self._special_stops[token]
            return self.rest(), True
        old = len(self._held)
        text = self._held + self._reader.read(token)
        found = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops if may_stop)
        if matches := [match for match in found if match[0] >= 0]:
            start, self.stopped_by = min(matches)
            return text[:start], True
        # Text that is passed over here is released, so each character is passed over only once.
        safe = next((start for start in range(len(text)) if self._begins_a_stop(text[start:])), len(text))
        self._held = text[safe:]
        return text[:safe], False

    def rest(self) -> str:
        """Return what is still held back, for a request that has ended without a stop string."""
        return self._held + self._reader.rest()

    def _begins_a_stop(self, text: str) -> bool:
        following = bisect.bisect_right(self._stops, text)
        return following < len(self._stops) and self._stops[following].startswith(text)
