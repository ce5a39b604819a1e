"""Finds where the end of a text occurred before, at a cost that does not grow with what is held."""

from collections.abc import Iterator, Sequence

import attrs

KEY_SIZES = (16, 8, 4, 3, 2)  # The lengths of the suffixes that are indexed. The longest that is known wins.
MAX_MATCH = 33  # Earns the longest draft that a shape allows.
MIN_WINDOW = 2 * MAX_MATCH
MAX_WINDOW = 1 << 20
GAP = -1  # Stands between two requests' texts.


@attrs.frozen
class Match:
    length: int = 0
    following: Sequence[int] = ()


@attrs.define
class SuffixIndex:
    """At most `window` tokens, and `len(KEY_SIZES)` keys for each. When full, it keeps the newer half."""

    window: int
    tokens: list[int] = attrs.field(factory=list)
    # By a suffix's hash, the position after its latest occurrence.
    _ends: dict[int, int] = attrs.field(factory=dict)

    def extend(self, tokens: Sequence[int]) -> None:
        if len(self.tokens) + len(tokens) > self.window:
            tokens = [*self.tokens, *tokens][-max(self.window // 2, min(len(tokens), self.window)) :]
            self.tokens, self._ends = [], {}
        for token in tokens:
            # A suffix is indexed only once something follows it, so it never matches itself.
            if token != GAP:
                self._ends.update(dict.fromkeys(_keys(self.tokens), len(self.tokens)))
            self.tokens.append(token)

    def match(self, text: Sequence[int], count: int) -> Match:
        """An occurrence of the end of `text`, with up to `count` tokens that followed it."""
        end = next((self._ends[key] for key in _keys(text) if key in self._ends), None)
        if end is None:
            return Match()
        length, limit = 0, min(MAX_MATCH, end, len(text))
        while length < limit and self.tokens[end - 1 - length] == text[-1 - length]:
            length += 1
        following = self.tokens[end : end + count]
        return Match(length, following[: following.index(GAP)] if GAP in following else following)


def _keys(text: Sequence[int]) -> Iterator[int]:
    return (hash(tuple(text[-size:])) for size in KEY_SIZES if size <= len(text))
