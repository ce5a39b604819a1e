"""The host sees a forward's lengths and pages, and never its contents."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs

from phases.contract.lockstep import Load
from phases.plans import Entry, Plan, VerifyPlan

PageTables = tuple[tuple[int, ...], ...]  # Each request has one.


class Continuation(NamedTuple):
    """A forward continues one request's recurrent state in this way."""

    slot: int
    start: int  # The state is expected to cover this many tokens.
    advance: int  # It grows by this many, which is none if it is frozen.


@attrs.frozen
class Batch:
    """Request i brings `rows[i]` rows, whose KV fills the last of its `kv_lens[i]` slots.

    Slot s of a request lies at offset `s % page_size` of page `pages[i][s // page_size]`; a page table may
    be longer than this forward needs.

    Without `tree_starts`, a row's position is its slot and it sees every slot up to its own. With them, a
    row sees the slots before `tree_starts[i]`, and slot `tree_starts[i] + j` where its mask has column j
    set. Its own column is its last. The slots that it sees take consecutive positions, its own last.

    The caches of a window in `window_pages` have page tables of their own. A page that lies behind the
    window of every row may be the reserved page there, and is never read.

    A request's recurrent state advances by all its rows, unless it is frozen. Then it stays at
    `frozen_at[i]` tokens, and the row in slot s keeps its inputs in column `s - frozen_at[i]` of the state
    slot. Such a row continues the state through the columns of the slots that it sees, whichever forward
    filled them. A state that is to continue from position 0 is emptied first.
    """

    phase: str
    rows: tuple[int, ...]
    kv_lens: tuple[int, ...]
    pages: PageTables
    tree_starts: tuple[int, ...] | None = None
    level: int = 0  # A draft takes several forwards in one step, and this counts them.
    padding: Load | None = None  # All ranks agreed on this, if the forward needs the others' experts.
    window_pages: Mapping[int, PageTables] = attrs.field(factory=dict, hash=False)
    state_slots: tuple[int, ...] = ()  # A recurrent model needs one for each request. Slot 0 is for filler.
    frozen_at: tuple[int | None, ...] = ()  # If this is empty, every state advances.
    positions: tuple[int, ...] | None = None  # Rope turns each row by these, whichever keys it sees.

    @property
    def load(self) -> Load:
        """Shapes and graphs are chosen for this load."""
        return self.padding or Load.of(self.rows)

    def tables(self, window: int | None) -> PageTables:
        return self.pages if window is None else self.window_pages.get(window, self.pages)

    def state_uses(self) -> list[Continuation]:
        frozen_at = self.frozen_at or (None,) * len(self.rows)
        return [
            Continuation(slot, kv_len - rows, rows) if frozen is None else Continuation(slot, frozen, 0)
            for slot, rows, kv_len, frozen in zip(
                self.state_slots, self.rows, self.kv_lens, frozen_at, strict=True
            )
        ]

    @classmethod
    def of(cls, plan: Plan, *, tree: bool = False) -> "Batch":
        """Describes one forward over all of a plan's rows. Those that are verified leave states frozen."""
        frozen = [isinstance(part, VerifyPlan) for part in plan.parts for _ in part.entries]
        return cls.over(plan.mode, plan.entries, frozen, tree=tree)

    @classmethod
    def over(cls, phase: str, entries: Sequence[Entry], frozen: Sequence[bool], *, tree: bool) -> "Batch":
        slots = tuple(entry.state.slot for entry in entries if entry.state)
        frozen_at = (e.start if is_frozen else None for e, is_frozen in zip(entries, frozen, strict=True))
        windows = entries[0].window_pages if entries else ()
        return cls(
            phase=phase,
            rows=tuple(entry.rows for entry in entries),
            kv_lens=tuple(entry.end for entry in entries),
            pages=tuple(entry.pages for entry in entries),
            tree_starts=tuple(entry.start for entry in entries) if tree else None,
            window_pages={window: tuple(e.window_pages[window] for e in entries) for window in windows},
            state_slots=slots,
            frozen_at=tuple(frozen_at) if slots and any(frozen) else (),
        )


def pool_slots(pages: Sequence[int], page_size: int, start: int, end: int) -> list[int]:
    """Finds a request's slots from `start` to `end` in a pool whose pages are laid end to end."""
    return [pages[slot // page_size] * page_size + slot % page_size for slot in range(start, end)]
