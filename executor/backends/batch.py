"""The host's view of one forward: lengths and pages, never contents."""

import attrs

from phases.table import Phase


@attrs.frozen
class Batch:
    """Request i brings `rows[i]` rows, whose KV fills the last of its `kv_lens[i]` slots.

    Slot s of a request lies at offset `s % page_size` of page `pages[i][s // page_size]`; a page table may
    be longer than this forward needs.

    Without `tree_starts`, a row's position is its slot and it sees every slot up to its own. With them, a
    row sees the slots before `tree_starts[i]`, and slot `tree_starts[i] + j` where its mask has column j
    set. Its own column is its last. The slots that it sees take consecutive positions, its own last.
    """

    phase: Phase
    rows: tuple[int, ...]
    kv_lens: tuple[int, ...]
    pages: tuple[tuple[int, ...], ...]
    tree_starts: tuple[int, ...] | None = None
    level: int = 0  # Which forward of its step this is; a draft takes several.
