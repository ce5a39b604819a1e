"""Each active request of a recurrent model owns a state slot. Further slots hold saved states."""

from collections.abc import Sequence

import attrs

from phases.kv.pool import Pool, PoolUse
from phases.plans import StateUse


@attrs.define
class Holding:
    """Saved states are listed by the number of pages that they cover."""

    slot: int
    decided: int  # Whether to save is settled up to this many pages, since those steps may be under way.
    loading: dict[int, int] = attrs.field(factory=dict)  # The request's first forward starts from this one.
    saving: dict[int, int] = attrs.field(factory=dict)  # A step that is not yet committed fills these.
    passing_key: bytes | None = None  # The request's next save makes the one with this key needless.

    @property
    def saved(self) -> list[int]:
        return [*self.loading.values(), *self.saving.values()]


@attrs.define
class StateSlots(Pool):
    """The pool's pages are the slots for saved states. Each has the key of the last page that it covers."""

    owners: int  # This many further slots, numbered after the pool's, are for requests.
    unowned: list[int] = attrs.field()
    held: dict[int, Holding] = attrs.field(factory=dict)

    @unowned.default
    def _every_slot(self) -> list[int]:
        return list(range(self.total + self.owners, self.total, -1))

    @property
    def use(self) -> PoolUse:
        return self._use(sum(len(holding.saved) for holding in self.held.values()))

    def partition_fault(self, *, shared: bool) -> str | None:
        owned = [holding.slot for holding in self.held.values()]
        if sorted([*self.unowned, *owned], reverse=True) != self._every_slot():
            return f"unowned {self.unowned} and owned {owned} do not partition {self.owners} state slots"
        return self._partition_fault(
            [slot for own in self.held.values() for slot in own.saved], shared=shared
        )

    def resumable(self, keys: Sequence[bytes]) -> set[int]:
        """Return each number of leading pages after which a state is saved."""
        return {index + 1 for index, key in enumerate(keys) if key in self.cache.pages}

    def start(self, request: int, keys: Sequence[bytes]) -> None:
        """Let a request resume after the pages with these keys."""
        loading = {len(keys): self._share(self.cache.pages[keys[-1]])} if keys else {}
        self.held[request] = Holding(self.unowned.pop(), len(keys), loading)

    def use_at(self, request: int, pages: int | None, *, save: bool) -> StateUse:
        """Give the slots for a forward that starts after so many pages, or else inside a page."""
        own = self.held[request]
        if pages is None:
            return StateUse(own.slot)
        if save and pages > own.decided:
            own.decided = pages
            if self.available:
                own.saving[pages] = self._take()
        return StateUse(own.slot, own.loading.get(pages), own.saving.get(pages))

    def settle(self, request: int, begun: int, keys: Sequence[bytes], kept: Sequence[int]) -> None:
        """Committed forwards have reached into `begun` pages, so the copies before those are done."""
        own = self.held[request]
        for pages in [pages for pages in own.loading if pages < begun]:
            self._give_back(own.loading.pop(pages))
        for pages in [pages for pages in own.saving if pages < begun]:
            self.publish(keys[pages - 1], own.saving[pages])
            self._give_back(own.saving.pop(pages))
            if pages not in kept:
                self._evict_next(self.cache.pages.get(own.passing_key or b""))
                own.passing_key = keys[pages - 1]

    def forget(self, key: bytes) -> None:
        if key in self.cache.pages:
            self._drop(self.cache.pages[key])

    def release(self, request: int) -> None:
        own = self.held.pop(request)
        self.unowned.append(own.slot)
        for slot in own.saved:
            self._give_back(slot)
