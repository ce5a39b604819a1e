"""Drafts by n-gram lookup: what followed the last few tokens when they last occurred."""

import attrs

from executor.drafters.base import Drafter, Drafts
from phases.plans import DraftPlan, Entry

NGRAM_SIZES = (4, 3, 2)  # The longest match wins.


@attrs.define
class _Index:
    following: dict[tuple[int, ...], int] = attrs.field(factory=dict)  # The position after each n-gram.
    length: int = 0  # Positions before this are indexed.


class LookupDrafter(Drafter):
    def __init__(self) -> None:
        self._indexes: dict[int, _Index] = {}

    def propose(self, plan: DraftPlan) -> Drafts:
        return Drafts([self._continuation(entry) for entry in plan.entries])

    def release(self, request: int) -> None:
        self._indexes.pop(request, None)

    def _continuation(self, entry: Entry) -> list[int]:
        tokens, index = entry.tokens, self._indexes.setdefault(entry.request, _Index())

        def ngrams(end: int) -> list[tuple[int, ...]]:
            return [tuple(tokens[end - size : end]) for size in NGRAM_SIZES if size <= end]

        for position in range(index.length, len(tokens)):
            index.following.update(dict.fromkeys(ngrams(position), position))
        index.length = len(tokens)

        for ngram in ngrams(len(tokens)):
            if (start := index.following.get(ngram)) is not None:
                # A match near the end means that the text is repeating with that period.
                period = tokens[start : start + entry.rows]
                return [period[offset % len(period)] for offset in range(entry.rows)]
        return []
