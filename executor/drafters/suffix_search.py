"""A suffix search finds where the end of a text occurred before.

Tokens are held as a string with one character each. `str.rfind` scans thousands of them in microseconds, so
there is no index that a step would have to build first.
"""

import sys
from collections.abc import Iterable, Sequence

import attrs

SUFFIX_SIZES = (2, 3, 4, 8, 16)  # These lengths are tried, and the longest that occurs wins.
MAX_MATCH = 33  # A match this long earns the longest draft that a shape allows.
GAP = chr(sys.maxunicode)  # It separates two requests' texts. No vocabulary is that large.


@attrs.frozen
class Match:
    length: int = 0
    following: Sequence[int] = ()


def pack(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def find_suffix(text: str, source: str, count: int) -> Match:
    """Find the end of `text` in `source`, and return up to `count` of the tokens that follow it there."""
    end = 0
    for size in SUFFIX_SIZES:
        # A longer suffix cannot end later than a shorter one, so `source` is scanned only once in all.
        if size > len(text) or not (found := _last_end(text[-size:], source, end or len(source) - 1)):
            break
        end = found
    if not end:
        return Match()
    length, limit = 0, min(MAX_MATCH, end, len(text))
    while length < limit and source[end - 1 - length] == text[-1 - length]:
        length += 1
    return Match(length, list(map(ord, source[end : end + count].partition(GAP)[0])))


def _last_end(suffix: str, source: str, limit: int) -> int:
    """Return the end of the last occurrence in `source[:limit]` that a token follows, or else 0."""
    while (start := source.rfind(suffix, 0, limit)) >= 0:
        end = start + len(suffix)
        if source[end] != GAP:
            return end
        limit = end - 1
    return 0
