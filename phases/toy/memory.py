"""In the toy's paged KV memory, whatever is unwritten, rejected or freed reads as poison."""

from collections.abc import Iterable

import attrs

from phases.plans import Entry

POISON = -1


@attrs.define
class Memory:
    page_size: int
    cells: dict[tuple[int, int], int] = attrs.field(factory=dict)  # The key is a page and an offset.

    def address(self, entry: Entry, slot: int) -> tuple[int, int]:
        index, offset = divmod(slot, self.page_size)
        return entry.pages[index], offset

    def read(self, entry: Entry, slots: Iterable[int]) -> list[int]:
        return [self.cells.get(self.address(entry, slot), POISON) for slot in slots]

    def write(self, entry: Entry, slot: int, cell: int) -> None:
        self.cells[self.address(entry, slot)] = cell

    def poison(self, entry: Entry, slots: Iterable[int]) -> None:
        for slot in slots:
            self.cells.pop(self.address(entry, slot), None)

    def poison_page(self, page: int) -> None:
        for offset in range(self.page_size):
            self.cells.pop((page, offset), None)
