"""Suffix lookup proposes what followed the end of the text the last time that it occurred."""

from collections.abc import Iterable, Sequence

from executor.drafters.base import Drafter, Drafts
from executor.drafters.corpus import Corpus
from executor.drafters.suffix_search import GAP, MAX_MATCH, Match, find_suffix, pack
from phases.host.validation import whole_number
from phases.plans import DraftPlan, Entry

MIN_WINDOW = 2 * MAX_MATCH
MAX_WINDOW = 1 << 20


class LookupDrafter(Drafter):
    """Lookup searches a request's newest `window` tokens, and `history` tokens of requests that have ended.

    A token held costs up to 4 bytes. `history` is off by default, since with it one request's text changes
    another's speed, which could reveal that text. A `corpus` of token ids is searched for every request.
    """

    name = "lookup"

    def __init__(
        self, *, window: int = 8192, history: int = 0, corpus: Iterable[Sequence[int]] | None = None
    ) -> None:
        self._corpus = None if corpus is None else Corpus(corpus)
        self._window = whole_number("window", window, MIN_WINDOW, MAX_WINDOW)
        self._history_size = 0
        if history != 0:
            self._history_size = whole_number("history, unless 0,", history, MIN_WINDOW, MAX_WINDOW)
        self._history = ""
        # Each request has its newest tokens here, and its length when they were read.
        self._texts: dict[int, tuple[str, int]] = {}
        self._given: dict[int, str] = {}  # These are a request's `lookup_ids`, if it has any.

    def propose(self, plan: DraftPlan) -> Drafts:
        return Drafts([self._draft(entry) for entry in plan.entries])

    def release(self, request: int) -> None:
        self._given.pop(request, None)
        held = self._texts.pop(request, None)
        if held and self._history_size:
            self._history = (self._history + held[0] + GAP)[-self._history_size :]

    def _draft(self, entry: Entry) -> list[int]:
        text, read = self._texts.get(entry.request, ("", 0))
        text = (text + pack(entry.tokens[max(read, len(entry.tokens) - self._window) :]))[-self._window :]
        self._texts[entry.request] = text, len(entry.tokens)

        best = find_suffix(text, text, entry.rows)
        if len(best.following) < entry.rows:
            # A match this near the end means that the text is repeating with that period.
            best = Match(best.length, [*best.following] * entry.rows)
        if entry.params.lookup_ids and entry.request not in self._given:
            self._given[entry.request] = pack(entry.params.lookup_ids)
        for source in filter(None, (self._given.get(entry.request), self._history)):
            best = max(best, find_suffix(text, source, entry.rows), key=lambda match: match.length)
        if self._corpus:
            best = max(best, self._corpus.find(entry.tokens, entry.rows), key=lambda match: match.length)
        # The longer the text has agreed, the longer it is likely to go on agreeing.
        return list(best.following[: min(entry.rows, max(0, 2 * best.length - 1))])
