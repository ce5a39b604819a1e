"""Lookup searches a corpus for every request. A suffix array keeps a search short at any size."""

import bisect
import collections
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from executor.drafters.suffix_search import GAP, SUFFIX_SIZES, Match
from executor.models.tokenization import Tokenizer
from phases.errors import InvalidInputError
from phases.host.validation import token_ids

MAX_TOKENS = 1 << 24
MAX_FILE_BYTES = 1 << 26
PIECE_CHARS = 1 << 16  # A tokenizer needs many times a text's size, so it gets a file in pieces.
SORTED_TOKENS = 32  # Places are sorted by this many of the tokens before them. It is a power of two.
VOTERS = 32  # At most this many equally good places vote on what follows.
_GAP = ord(GAP)


class Corpus:
    def __init__(self, texts: Iterable[Sequence[int]]) -> None:
        parts, size = [np.array([_GAP], np.int32)], 0
        for text in texts:
            if not isinstance(text, list | tuple):
                raise InvalidInputError(
                    f"a corpus is a list of lists of token ids, not of {type(text).__name__}"
                )
            if (size := size + len(text) + 1) > MAX_TOKENS:
                raise InvalidInputError(f"a corpus may have at most {MAX_TOKENS} tokens")
            parts.append(np.array([*token_ids("the corpus", text, _GAP), _GAP], np.int32))
        # The text is held newest token first, since a match grows backwards from its end.
        self._backwards = np.concatenate(parts)[::-1].copy()
        places = _sorted_places(self._backwards)
        self._places = places[self._backwards[places - 1] != _GAP].astype(np.int32)  # A token must follow.

    def find(self, tokens: Sequence[int], count: int) -> Match:
        """Find the longest match of the text's end, and up to `count` tokens that most often follow it."""
        wanted, places = list(tokens[-SORTED_TOKENS:])[::-1], self._places
        length = len(wanted)

        def before(number: int) -> list[int]:
            place = places[number]
            return list(self._backwards[place : place + length].tolist())

        numbers = range(len(places))
        at = bisect.bisect_left(numbers, wanted, key=before)
        length = max((_shared(wanted, before(n)) for n in numbers[max(0, at - 1) : at + 1]), default=0)
        if length < SUFFIX_SIZES[0]:
            return Match()
        first = bisect.bisect_left(numbers, wanted[:length], hi=at, key=before)
        end = bisect.bisect_right(numbers, wanted[:length], lo=at, key=before)
        voters = places[first : end : -(-(end - first) // VOTERS)].tolist()
        return Match(length, list(self._voted(voters, count)))

    def _voted(self, places: Sequence[int], count: int) -> Iterator[int]:
        following = [self._backwards[max(0, place - count) : place][::-1].tolist() for place in places]
        for depth in range(count):
            if not (votes := collections.Counter(own[depth] for own in following if own[depth] != _GAP)):
                return
            ((token, _),) = votes.most_common(1)
            following = [own for own in following if own[depth] == token]
            yield token


def read_corpus(path: Path, tokenizer: Tokenizer | None) -> list[list[int]]:
    if tokenizer is None:
        raise InvalidInputError("a corpus file needs a tokenizer; give LookupDrafter(corpus=) token ids")
    tokens: list[int] = []
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise InvalidInputError(f"the corpus {path} must be a file of at most {MAX_FILE_BYTES >> 20} MiB")
        with path.open(encoding="utf-8-sig") as file:
            while len(tokens) <= MAX_TOKENS and (
                piece := file.read(PIECE_CHARS) + file.readline(PIECE_CHARS)
            ):
                tokens += tokenizer.encode(piece, add_special_tokens=False, verbose=False)
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{path} is not UTF-8 text: {error.reason}") from None
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    return [tokens]


def _sorted_places(tokens: NDArray[np.int32]) -> NDArray[np.intp]:
    """Each pass ranks the places by twice as many tokens, from two ranks of the pass before."""
    ranks, width = tokens.astype(np.int64), 1
    while width < SORTED_TOKENS:
        pairs = ranks << 32
        pairs[:-width] += ranks[width:] + 1
        ranks, width = np.unique(pairs, return_inverse=True)[1], 2 * width
    return np.argsort(ranks, kind="stable")


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
