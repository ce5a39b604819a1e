"""The layers that share a window have a pool of their own, and pages behind the window go back to it."""

from collections.abc import Iterable, Sequence

import attrs

from phases.kv.pool import RESERVED_PAGE, Pool, PoolUse


@attrs.define
class WindowGroup(Pool):
    """Page tables start at position 0, as the main ones do. Pages that have gone back read as reserved.

    The ledger keeps room here for as many pages as a request has in the main pool, up to `most_held`. So a
    step always finds its pages.
    """

    reach: int  # A row at the start of a page sees keys in this many pages before it.
    most_held: int
    held: dict[int, tuple[int, ...]] = attrs.field(factory=dict)
    passed: dict[int, int] = attrs.field(factory=dict)  # So many of a table's first pages have gone back.

    @property
    def use(self) -> PoolUse:
        return self._use(sum(map(len, self.held.values())) - sum(self.passed.values()))

    def partition_fault(self, *, shared: bool) -> str | None:
        held = [page for table in self.held.values() for page in table if page != RESERVED_PAGE]
        return self._partition_fault(held, shared=shared)

    def resumable(self, keys: Sequence[bytes]) -> set[int]:
        """Return each number of leading pages after which the cache has all that the window sees."""
        counts, last_gap = set(), None
        for index, key in enumerate(keys):
            if key not in self.cache.pages:
                last_gap = index
            if last_gap is None or index - last_gap >= self.reach:
                counts.add(index + 1)
        return counts

    def start(self, request: int, keys: Sequence[bytes]) -> None:
        """Let a request resume after the pages with these keys."""
        passed = self.passed[request] = max(0, len(keys) - self.reach)
        window = (self._share(self.cache.pages[key]) for key in keys[passed:])
        self.held[request] = (*[RESERVED_PAGE] * passed, *window)

    def cover(self, request: int, pages: int) -> tuple[int, ...]:
        """Return the request's table, made this long if it may hold as much."""
        table = self.held[request]
        if (missing := min(pages, self.passed[request] + self.most_held) - len(table)) > 0:
            table = self.held[request] = (*table, *(self._take() for _ in range(missing)))
        return table

    def offer(self, request: int, keys: Sequence[bytes], filled: Iterable[int]) -> None:
        for index in filled:
            if index >= self.passed[request]:
                self.publish(keys[index], self.held[request][index])

    def slide(self, request: int, first: int, kept: Sequence[int]) -> None:
        """Give back the pages that no row sees from page `first` on.

        A long request would flush the cache with them. So they are evicted first, unless they are the window
        before one of the `kept` pages, where a later request is likely to resume.
        """
        table, passed = self.held[request], first - self.reach
        if passed <= self.passed[request]:
            return
        for index in range(self.passed[request], passed):
            self._give_back(table[index])
            if not any(point - self.reach <= index < point for point in kept):
                self._evict_next(table[index])
        self.held[request], self.passed[request] = (*[RESERVED_PAGE] * passed, *table[passed:]), passed

    def truncate(self, request: int, pages: int) -> None:
        table = self.held[request]
        for page in reversed(table[max(pages, self.passed[request]) :]):
            self._give_back(page)
        self.held[request] = table[:pages]
        if not pages:
            del self.held[request], self.passed[request]
