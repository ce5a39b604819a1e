"""Drafts by suffix lookup: what followed the end of the text when it last occurred."""

from executor.drafters.base import Drafter, Drafts
from executor.drafters.suffix_index import GAP, MAX_WINDOW, MIN_WINDOW, Match, SuffixIndex
from phases.host.validation import whole_number
from phases.plans import DraftPlan, Entry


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
            self._history = SuffixIndex(whole_number("history, unless 0,", history, MIN_WINDOW, MAX_WINDOW))
        # By request, with how many of its tokens the index has had.
        self._indexes: dict[int, tuple[SuffixIndex, int]] = {}

    def propose(self, plan: DraftPlan) -> Drafts:
        return Drafts([self._draft(entry) for entry in plan.entries])

    def release(self, request: int) -> None:
        held = self._indexes.pop(request, None)
        if held and self._history:
            self._history.extend([*held[0].tokens, GAP])

    def _draft(self, entry: Entry) -> list[int]:
        index, seen = self._indexes.get(entry.request) or (SuffixIndex(self._window), 0)
        index.extend(entry.tokens[max(seen, len(entry.tokens) - self._window) :])
        self._indexes[entry.request] = index, len(entry.tokens)

        best = index.match(index.tokens, entry.rows)
        if len(best.following) < entry.rows:
            # A match this near the end means that the text is repeating with that period.
            best = Match(best.length, [*best.following] * entry.rows)
        if self._history:
            best = max(best, self._history.match(index.tokens, entry.rows), key=lambda match: match.length)
        # The longer the text has agreed, the longer it is likely to go on agreeing.
        return list(best.following[: min(entry.rows, max(0, 2 * best.length - 1))])
