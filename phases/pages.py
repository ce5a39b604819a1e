"""The page ledger: the one owner of the KV pool's pages. Target and drafter share its page tables."""

import attrs

RESERVED_PAGE = 0  # Filler rows write here. It is no part of the pool, whose pages count from 1.


@attrs.define
class Ledger:
    total: int
    page_size: int
    free: list[int] = attrs.field()  # Taken from the end.
    held: dict[int, tuple[int, ...]] = attrs.field(factory=dict)  # Page tables, by request.

    @free.default
    def _every_page(self) -> list[int]:
        return list(range(self.total, RESERVED_PAGE, -1))

    def pages(self, request: int) -> tuple[int, ...]:
        return self.held.get(request, ())

    def reach(self, request: int) -> int:
        """How many slots the request could hold, were it given every free page."""
        return (len(self.pages(request)) + len(self.free)) * self.page_size

    def resize(self, request: int, slots: int) -> bool:
        """Reserve or release pages so that they just cover `slots`. False, with no change, if too few."""
        pages = self.pages(request)
        needed = -(-slots // self.page_size)
        if needed > len(pages) + len(self.free):
            return False
        if needed > len(pages):
            self.held[request] = (*pages, *(self.free.pop() for _ in range(needed - len(pages))))
        elif needed < len(pages):
            self.free.extend(reversed(pages[needed:]))
            self.held[request] = pages[:needed]
            if not needed:
                del self.held[request]
        return True
