"""In the toy's memory, whatever is unwritten, rejected or freed reads as poison."""

from collections.abc import Iterable, Iterator, Sequence

import attrs

from phases.kv.pool import RESERVED_PAGE
from phases.plans import Entry
from phases.toy.model import ToyModel

POISON = -1


@attrs.frozen
class RecurrentState:
    """A state is the feature of the last token that it covers, and the next token's cell is made from it."""

    length: int
    feature: int


_NO_STATE = RecurrentState(POISON, POISON)


@attrs.define
class Memory:
    """One model's KV lies in the main pages, and once more in the pages of each window."""

    page_size: int
    cells: dict[tuple[int, int], int] = attrs.field(factory=dict)  # The key is a page and an offset.
    window_cells: dict[tuple[int, int, int], int] = attrs.field(factory=dict)  # The key starts with a window.
    states: dict[int, RecurrentState] = attrs.field(factory=dict)  # The key is a state slot.
    state_slots: dict[int, int] = attrs.field(factory=dict)  # Each request last ran on this one.

    def address(self, entry: Entry, slot: int) -> tuple[int, int]:
        index, offset = divmod(slot, self.page_size)
        return entry.pages[index], offset

    def read(self, entry: Entry, slots: Iterable[int]) -> list[int]:
        return [self.cells.get(self.address(entry, slot), POISON) for slot in slots]

    def read_before_row(self, entry: Entry, slots: Sequence[int]) -> list[int]:
        """Read the cells before a row. One that lies within a window must be in that window's pages too."""
        cells = self.read(entry, slots)
        for window, table in entry.window_pages.items():
            for place in range(max(0, len(slots) - window + 1), len(slots)):
                index, offset = divmod(slots[place], self.page_size)
                if self.window_cells.get((window, table[index], offset)) != cells[place]:
                    cells[place] = POISON
        return cells

    def write(self, entry: Entry, slot: int, cell: int) -> None:
        self.cells[self.address(entry, slot)] = cell
        for address in self._window_addresses(entry, slot):
            self.window_cells[address] = cell

    def poison(self, entry: Entry, slots: Iterable[int]) -> None:
        for slot in slots:
            self.cells.pop(self.address(entry, slot), None)
            for address in self._window_addresses(entry, slot):
                self.window_cells.pop(address, None)

    def poison_page(self, page: int) -> None:
        for offset in range(self.page_size):
            self.cells.pop((page, offset), None)

    def open_state(self, model: ToyModel, entry: Entry) -> int:
        """Make the copies that precede a forward, and return the number of tokens that its slot covers."""
        use = entry.state
        assert use is not None
        self.state_slots[entry.request] = use.slot
        if use.load is not None:
            self.states[use.slot] = self.states.get(use.load, _NO_STATE)
        elif entry.start == 0:
            self.states[use.slot] = RecurrentState(0, model.attend([]))
        state = self.states.setdefault(use.slot, _NO_STATE)
        if use.save is not None:
            self.states[use.save] = state
        return state.length

    def last_feature(self, model: ToyModel, entry: Entry, cells: Sequence[int]) -> int:
        """Return the feature of the token before the entry. Only a model with no state works it out again."""
        return self.states[entry.state.slot].feature if entry.state else model.attend(cells)

    def advance_state(self, entry: Entry, features: Sequence[int]) -> None:
        """The slot counts its tokens itself, so that the plan cannot hide a wrong length."""
        if entry.state:
            length = self.states[entry.state.slot].length + len(features)
            self.states[entry.state.slot] = RecurrentState(length, features[-1])

    def poison_state(self, request: int) -> None:
        if request in self.state_slots:
            self.states.pop(self.state_slots.pop(request), None)

    def _window_addresses(self, entry: Entry, slot: int) -> Iterator[tuple[int, int, int]]:
        index, offset = divmod(slot, self.page_size)
        for window, table in entry.window_pages.items():
            if table[index] != RESERVED_PAGE:
                yield window, table[index], offset
