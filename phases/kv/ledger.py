"""The ledger is the one owner of pages and state slots. Target and drafter share its main page tables."""

import sys
from collections.abc import Sequence

import attrs

from phases.kv.model_memory import ModelMemory
from phases.kv.pool import Pool, PoolUse
from phases.kv.prefix_cache import PrefixCache


@attrs.define
class Ledger(Pool):
    """Every token has a place in the main pool, which takes no memory if no layer has full attention."""

    page_size: int
    target: ModelMemory = attrs.field(factory=ModelMemory)
    drafter: ModelMemory = attrs.field(factory=ModelMemory)
    held: dict[int, tuple[int, ...]] = attrs.field(factory=dict)  # Each request has its page table here.

    @property
    def use(self) -> PoolUse:
        return self._use(sum(map(len, self.held.values())))

    def clear(self) -> None:
        self.free, self.held, self.cache, self.sharers = self._every_page(), {}, PrefixCache(), {}
        self.target, self.drafter = self.target.emptied(), self.drafter.emptied()

    def partition_fault(self, *, shared: bool) -> str | None:
        """Check every pool page by page, where a step only adds up counts.

        Without `shared`, a page may have only one holder.
        """
        for pool in (*self.target.pools, *self.drafter.pools):
            if pool.held.keys() != self.held.keys():
                return (
                    f"{list(self.held)} have main pages, but {list(pool.held)} are in {type(pool).__name__}"
                )
            if fault := pool.partition_fault(shared=shared):
                return f"in {type(pool).__name__}, {fault}"
        return self._partition_fault([page for table in self.held.values() for page in table], shared=shared)

    def pages(self, request: int) -> tuple[int, ...]:
        return self.held.get(request, ())

    def pages_for(self, slots: int) -> int:
        return -(-slots // self.page_size)

    def missing_pages(self, request: int, slots: int) -> int:
        """Count the further pages that the request needs in order to cover `slots`."""
        return max(0, self.pages_for(slots) - len(self.pages(request)))

    def spare(self) -> "Spare":
        pages, limits = [self.available], [sys.maxsize]
        for group in (*self.target.windows.values(), *self.drafter.windows.values()):
            pages.append(group.total - sum(min(len(table), group.most_held) for table in self.held.values()))
            limits.append(group.most_held)
        return Spare(self, pages, limits)

    def max_slots(self, request: int) -> int:
        """Count the slots that the request could hold, were it given every available page."""
        return self.spare().max_slots(request)

    def start(self, request: int, known: Sequence[int], slots: int) -> bool:
        """Do as `resize` does, for a request with no pages yet. Its first are the `known` cached ones.

        The caller then starts the request in `target` and `drafter`.
        """
        spare = self.spare()
        spare.pages[0] += sum(page not in self.cache.idle for page in known)
        if slots > spare.max_slots(request) or not (self.target.has_free_slot and self.drafter.has_free_slot):
            return False
        self.held[request] = tuple(map(self._share, known))
        return self.resize(request, slots)

    def resize(self, request: int, slots: int) -> bool:
        """Reserve or release pages to just cover `slots`. If too few are left, only return False."""
        pages, needed = self.pages(request), self.pages_for(slots)
        if needed > len(pages):
            if slots > self.max_slots(request):
                return False
            self.held[request] = (*pages, *(self._take() for _ in range(needed - len(pages))))
        elif needed < len(pages):
            for page in reversed(pages[needed:]):  # This way a prefix loses its end before its beginning.
                self._give_back(page)
            self.held[request] = pages[:needed]
            if not needed:
                del self.held[request]
            self.target.truncate(request, needed)
            self.drafter.truncate(request, needed)
        return True

    def _replaces(self, rival: int, *, drafted: bool) -> bool:
        """A page with drafter KV wins. So does one that was computed again for want of a state or a window.

        The older copy would be evicted before the pages that follow it, and so cut them off.
        """
        recomputed = bool(self.target.pools) and rival in self.cache.idle
        return recomputed or (drafted and rival not in self.cache.drafted)

    def _evict(self, page: int) -> None:
        for states in filter(None, (self.target.states, self.drafter.states)):
            states.forget(self.cache.keys[page])
        self.cache.forget(page)


@attrs.define
class Spare:
    """This is what the pools have left, while pages are promised to one request after another."""

    ledger: Ledger
    pages: list[int]  # The main pool comes first, and then each window's group.
    limits: list[int]  # No request needs more than this of a pool.

    def max_slots(self, request: int) -> int:
        held = len(self.ledger.pages(request))
        reaches = zip((held + pages for pages in self.pages), self.limits, strict=True)
        return min(reach for reach, limit in reaches if reach < limit) * self.ledger.page_size

    def promise(self, request: int, slots: int) -> None:
        held, missing = len(self.ledger.pages(request)), self.ledger.missing_pages(request, slots)
        for index, limit in enumerate(self.limits):
            self.pages[index] -= min(held + missing, limit) - min(held, limit)
