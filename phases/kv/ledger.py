"""The ledger is the one owner of the KV pool's pages. Target and drafter share its page tables."""

from collections.abc import Sequence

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
class Ledger:
    total: int
    page_size: int
    free: list[int] = attrs.field()  # Pages are taken from the end.
    held: dict[int, tuple[int, ...]] = attrs.field(factory=dict)  # Each request has its page table here.
    cache: PrefixCache = attrs.field(factory=PrefixCache)
    sharers: dict[int, int] = attrs.field(factory=dict)  # It counts a shared page's holders beyond the first.

    @free.default
    def _every_page(self) -> list[int]:
        return list(range(self.total, RESERVED_PAGE, -1))

    @property
    def use(self) -> PoolUse:
        held = sum(map(len, self.held.values())) - sum(self.sharers.values())
        return PoolUse(len(self.free), held, len(self.cache.idle))

    def clear(self) -> None:
        self.free, self.held, self.cache, self.sharers = self._every_page(), {}, PrefixCache(), {}

    def partition_fault(self, *, shared: bool) -> str | None:
        """Check the pool page by page, where a step only adds up counts.

        Without `shared`, a page may have only one holder.
        """
        held = [page for table in self.held.values() for page in table]
        accounted = [*self.free, *self.cache.idle, *(set(held) if shared else held)]
        if sorted(accounted) == list(range(1, self.total + 1)):
            return None
        parts = f"free {self.free}, cached {list(self.cache.idle)} and held {self.held}"
        return f"{parts} do not partition {self.total} pages"

    def pages(self, request: int) -> tuple[int, ...]:
        return self.held.get(request, ())

    @property
    def available(self) -> int:
        """Count the pages that nobody holds."""
        return len(self.free) + len(self.cache.idle)

    def missing_pages(self, request: int, slots: int) -> int:
        """Count the further pages that the request needs in order to cover `slots`."""
        return max(0, -(-slots // self.page_size) - len(self.pages(request)))

    def max_slots(self, request: int) -> int:
        """Count the slots that the request could hold, were it given every available page."""
        return (len(self.pages(request)) + self.available) * self.page_size

    def start(self, request: int, known: Sequence[int], slots: int) -> bool:
        """Do as `resize` does, for a request with no pages yet. Its first are the `known` cached ones."""
        in_use = [page for page in known if page not in self.cache.idle]
        if slots > self.max_slots(request) + len(in_use) * self.page_size:
            return False
        for page in in_use:
            self.sharers[page] = self.sharers.get(page, 0) + 1
        for page in known:
            self.cache.idle.pop(page, None)
        self.held[request] = tuple(known)
        return self.resize(request, slots)

    def resize(self, request: int, slots: int) -> bool:
        """Reserve or release pages to just cover `slots`. If too few are left, only return False."""
        if slots > self.max_slots(request):
            return False
        pages, needed = self.pages(request), -(-slots // self.page_size)
        if needed > len(pages):
            self.held[request] = (*pages, *(self._take() for _ in range(needed - len(pages))))
        elif needed < len(pages):
            for page in reversed(pages[needed:]):  # This way a prefix loses its end before its beginning.
                self._give_back(page)
            self.held[request] = pages[:needed]
            if not needed:
                del self.held[request]
        return True

    def publish(self, key: bytes, page: int, *, drafted: bool) -> None:
        """Offer a full, held page to later requests. Of two with one key, one with drafter KV wins."""
        cache = self.cache
        if (rival := cache.pages.get(key, page)) != page:
            if rival in cache.drafted or not drafted:
                return
            if rival in cache.idle:
                self.free.append(rival)
            cache.forget(rival)
        cache.pages[key], cache.keys[page] = page, key
        if drafted:
            cache.drafted.add(page)

    def _take(self) -> int:
        if self.free:
            return self.free.pop()
        self.cache.forget(page := next(iter(self.cache.idle)))
        return page

    def _give_back(self, page: int) -> None:
        if others := self.sharers.pop(page, 0):
            if others > 1:
                self.sharers[page] = others - 1
        elif page in self.cache.keys:
            self.cache.idle[page] = None
        else:
            self.free.append(page)
