"""A pool lends out numbered pages, and keeps those that the prefix cache knows until they are needed."""

import attrs

from phases.kv.prefix_cache import PrefixCache

RESERVED_PAGE = 0  # Filler rows write here. It is no part of the pool, whose pages count from 1.


@attrs.frozen
class PoolUse:
    """These three counts of pages add up to the pool."""

    free: int
    held: int
    cached: int  # These are kept for later requests, until they are needed for something else.


@attrs.define
class Pool:
    total: int
    free: list[int] = attrs.field(kw_only=True)  # Pages are taken from the end.
    cache: PrefixCache = attrs.field(factory=PrefixCache, kw_only=True)
    # It counts a shared page's holders beyond the first.
    sharers: dict[int, int] = attrs.field(factory=dict, kw_only=True)

    @free.default
    def _every_page(self) -> list[int]:
        return list(range(self.total, RESERVED_PAGE, -1))

    @property
    def available(self) -> int:
        """Count the pages that nobody holds."""
        return len(self.free) + len(self.cache.idle)

    def publish(self, key: bytes, page: int, *, drafted: bool = False) -> None:
        """Offer a full, held page to later requests."""
        cache = self.cache
        if (rival := cache.pages.get(key, page)) != page:
            if not self._replaces(rival, drafted=drafted):
                return
            self._drop(rival)
        cache.pages[key], cache.keys[page] = page, key
        if drafted:
            cache.drafted.add(page)

    def _replaces(self, rival: int, *, drafted: bool) -> bool:
        """Say whether a page takes the place of the one that has its key."""
        return rival in self.cache.idle

    def _use(self, holdings: int) -> PoolUse:
        return PoolUse(len(self.free), holdings - sum(self.sharers.values()), len(self.cache.idle))

    def _partition_fault(self, held: list[int], *, shared: bool) -> str | None:
        accounted = [*self.free, *self.cache.idle, *(set(held) if shared else held)]
        if sorted(accounted) == list(range(1, self.total + 1)):
            return None
        parts = f"free {self.free}, cached {list(self.cache.idle)} and held {held}"
        return f"{parts} do not partition {self.total} pages"

    def _take(self) -> int:
        if self.free:
            return self.free.pop()
        self._evict(page := next(iter(self.cache.idle)))
        return page

    def _evict(self, page: int) -> None:
        self.cache.forget(page)

    def _share(self, page: int) -> int:
        """Become a holder of a page that the cache knows."""
        if page in self.cache.idle:
            del self.cache.idle[page]
        else:
            self.sharers[page] = self.sharers.get(page, 0) + 1
        return page

    def _give_back(self, page: int) -> None:
        if others := self.sharers.pop(page, 0):
            if others > 1:
                self.sharers[page] = others - 1
        elif page in self.cache.keys:
            self.cache.idle[page] = None
        else:
            self.free.append(page)

    def _evict_next(self, page: int | None) -> None:
        """Put a page first in line for eviction, if it is cached and nobody holds it."""
        if page is not None and page in self.cache.idle:
            self.cache.idle.move_to_end(page, last=False)

    def _drop(self, page: int) -> None:
        if page in self.cache.idle:
            self.free.append(page)
        self.cache.forget(page)
