"""Drafts by suffix lookup: what followed the end of the text when it last occurred."""

from collections.abc import Iterator, Sequence

import attrs

from executor.drafters.base import Drafter, Drafts
from phases.plans import DraftPlan, Entry
from phases.validation import whole_number

KEY_SIZES = (16, 8, 4, 3, 2)  # The lengths of the suffixes that are indexed. The longest that is known wins.
MAX_MATCH = 33  # Earns the longest draft that a shape allows.
MIN_WINDOW = 2 * MAX_MATCH
MAX_WINDOW = 1 << 20
_GAP = -1  # Stands between two requests' texts.


@attrs.frozen
class _Match:
    length: int = 0
    following: Sequence[int] = ()


@attrs.define
class _Index:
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
            if token != _GAP:
                self._ends.update(dict.fromkeys(_keys(self.tokens), len(self.tokens)))
            self.tokens.append(token)

    def match(self, text: Sequence[int], count: int) -> _Match:
        """An occurrence of the end of `text`, with up to `count` tokens that followed it."""
        end = next((self._ends[key] for key in _keys(text) if key in self._ends), None)
        if end is None:
            return _Match()
        length, limit = 0, min(MAX_MATCH, end, len(text))
        while length < limit and self.tokens[end - 1 - length] == text[-1 - length]:
            length += 1
        following = self.tokens[end : end + count]
        return _Match(length, following[: following.index(_GAP)] if _GAP in following else following)


def _keys(text: Sequence[int]) -> Iterator[int]:
    return (hash(tuple(text[-size:])) for size in KEY_SIZES if size <= len(text))


class LookupDrafter(Drafter):
    """Searches the newest `window` tokens of a request, and `history` tokens of requests that have ended.

    A token held costs up to 600 bytes. `history` is off by default, since with it one request's text
    changes another's speed, which could reveal that text.
    """

    name = "lookup"

    def __init__(self, *, window: int = 8192, history: int = 0) -> None:
        self._window = whole_number("window", window, MIN_WINDOW, MAX_WINDOW)
        self._history = None
        if history != 0:
            self._history = _Index(whole_number("history, unless 0,", history, MIN_WINDOW, MAX_WINDOW))
        self._indexes: dict[int, tuple[_Index, int]] = {}  # With how many of the request's tokens it has had.

    def propose(self, plan: DraftPlan) -> Drafts:
        return Drafts([self._draft(entry) for entry in plan.entries])

    def release(self, request: int) -> None:
        held = self._indexes.pop(request, None)
        if held and self._history:
            self._history.extend([*held[0].tokens, _GAP])

    def _draft(self, entry: Entry) -> list[int]:
        index, seen = self._indexes.get(entry.request) or (_Index(self._window), 0)
        index.extend(entry.tokens[max(seen, len(entry.tokens) - self._window) :])
        self._indexes[entry.request] = index, len(entry.tokens)

        best = index.match(index.tokens, entry.rows)
        if len(best.following) < entry.rows:
            # A match this near the end means that the text is repeating with that period.
            best = _Match(best.length, [*best.following] * entry.rows)
        if self._history:
            best = max(best, self._history.match(index.tokens, entry.rows), key=lambda match: match.length)
        # The longer the text has agreed, the longer it is likely to go on agreeing.
        return list(best.following[: min(entry.rows, max(0, 2 * best.length - 1))])
