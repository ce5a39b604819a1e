"""Each toy drafter holds a copy of the target, so with a perfect aim only wrong state makes it miss."""

from collections.abc import Sequence
from enum import StrEnum

import attrs

from phases.host.shapes import DraftShape
from phases.plans import Entry, Order
from phases.protocol import DrafterCapabilities
from phases.toy.memory import POISON, Memory
from phases.toy.model import ToyModel, mix


class Aim(StrEnum):
    PERFECT = "perfect"
    NOISY = "noisy"  # The target's pick is one of its first three candidates.
    HOSTILE = "hostile"  # It proposes any number of nodes, with endings and equal siblings among them.
    SILENT = "silent"


@attrs.frozen
class ToyDrafter:
    """This drafter has no state, like n-gram lookup. Subclass it to plug in your own."""

    aim: Aim = Aim.PERFECT
    supports_trees: bool = True
    supports_overlap: bool = True
    max_context: int | None = None
    cuts_by_confidence: bool = False  # It is then given prices, though it takes no notice of them.
    windows: tuple[int, ...] = attrs.field(default=(), kw_only=True)  # Only a drafter with KV uses these.
    recurrent: bool = attrs.field(default=False, kw_only=True)  # Only a separate model uses this.
    # It is then asked in rounds in which the planner chose no draft.
    drafts_for_free: bool = attrs.field(default=False, kw_only=True)

    @property
    def capabilities(self) -> DrafterCapabilities:
        return DrafterCapabilities(
            supports_trees=self.supports_trees,
            supports_overlap=self.supports_overlap,
            max_context=self.max_context,
            cuts_by_confidence=self.cuts_by_confidence,
            drafts_for_free=self.drafts_for_free,
        )

    def count(self, entry: Entry) -> int:
        """Count the nodes that it will propose. The host needs this before the work has run."""
        if self.aim is Aim.HOSTILE:
            return mix(entry.start, entry.tokens[-1]) % (entry.rows + 1)
        return 0 if self.aim is Aim.SILENT else entry.rows

    def guess(self, ranking: Sequence[int], rank: int, history: Sequence[int]) -> int:
        """Return the child with this rank after `history`. `ranking` is its own model's, best first."""
        if self.aim is Aim.NOISY:
            rank -= (0, 0, 0, 1, 2)[mix(*history) % 5]
        if self.aim is Aim.HOSTILE:
            return (ranking[0], 0, history[-1], ranking[-1])[mix(rank, *history) % 4]
        return ranking[rank % len(ranking)]

    def catch_up(
        self, model: ToyModel, memory: Memory, entry: Entry, tokens: Sequence[int], features: Sequence[int]
    ) -> None:
        """Take the entry's rows: their tokens, and for each the target's feature one position earlier."""

    def context(self, model: ToyModel, memory: Memory, entry: Entry) -> list[int]:
        """Return the KV cells of the committed tokens, as its state has them."""
        return model.prefill(entry.tokens[:])

    def start_draft(self, memory: Memory, entry: Entry, order: Order) -> None:
        """Write whatever a draft needs before its first node."""

    def keep(self, memory: Memory, entry: Entry, node: int, cell: int) -> None:
        """Store the KV of a draft node that has children."""

    def cached(self, shape: DraftShape) -> int:
        """Count the first nodes that form a chain whose KV `keep` has left in its final slots."""
        return 0

    def release(self, request: int) -> None:
        """Forget whatever it holds for the request outside `memory`."""


@attrs.frozen
class ModelDrafter(ToyDrafter):
    """This drafter is a separate model with paged KV, and keeps the KV of accepted drafts."""

    @property
    def capabilities(self) -> DrafterCapabilities:
        own = attrs.evolve(super().capabilities, keeps_state=True, state_in_pages=True)
        return attrs.evolve(own, windows=self.windows, recurrent=self.recurrent)

    def catch_up(
        self, model: ToyModel, memory: Memory, entry: Entry, tokens: Sequence[int], features: Sequence[int]
    ) -> None:
        cells = self.context(model, memory, entry)
        own = [memory.last_feature(model, entry, cells)]
        for position, token in enumerate(tokens, entry.start):
            cells.append(model.cell(token, position, own[-1]))
            memory.write(entry, position, cells[-1])
            own.append(model.attend(cells))
        memory.advance_state(entry, own[1:])

    def context(self, model: ToyModel, memory: Memory, entry: Entry) -> list[int]:
        return memory.read_before_row(entry, range(entry.start))

    def keep(self, memory: Memory, entry: Entry, node: int, cell: int) -> None:
        memory.write(entry, entry.start + node, cell)

    def cached(self, shape: DraftShape) -> int:
        parents = shape.parents
        return next(node for node, parent in enumerate(parents) if parent != node - 1 or node not in parents)


@attrs.frozen
class HeadDrafter(ToyDrafter):
    """In an EAGLE-style head, slot p - 1 holds the token at p, paired with the target's feature at p - 1."""

    @property
    def capabilities(self) -> DrafterCapabilities:
        own = attrs.evolve(super().capabilities, keeps_state=True, state_in_pages=True)
        return attrs.evolve(own, feature_size=2, windows=self.windows)

    def catch_up(
        self, model: ToyModel, memory: Memory, entry: Entry, tokens: Sequence[int], features: Sequence[int]
    ) -> None:
        for position, (token, feature) in enumerate(zip(tokens, features, strict=True), entry.start):
            memory.write(entry, position - 1, model.cell(token, position, feature))

    def context(self, model: ToyModel, memory: Memory, entry: Entry) -> list[int]:
        return model.prefill(entry.tokens[:1]) + memory.read_before_row(entry, range(entry.start - 1))

    def keep(self, memory: Memory, entry: Entry, node: int, cell: int) -> None:
        """Drafts run on the head's own features, so their KV is worthless until it is rewritten."""
        memory.write(entry, entry.start - 1 + node, POISON)


@attrs.frozen
class BlockDrafter(HeadDrafter):
    """This head runs the root and its mask tokens in one forward, however few nodes it may propose."""

    block_rows: int = 5

    @property
    def capabilities(self) -> DrafterCapabilities:
        return attrs.evolve(super().capabilities, block_rows=self.block_rows, max_depth=self.block_rows - 1)

    def start_draft(self, memory: Memory, entry: Entry, order: Order) -> None:
        for row in range(1 + order.scratch if order.nodes else 0):
            memory.write(entry, entry.start - 1 + row, POISON)

    def keep(self, memory: Memory, entry: Entry, node: int, cell: int) -> None:
        """The block's rows are all the KV that a draft has."""


@attrs.frozen
class AssistantDrafter(HeadDrafter):
    """This head reads the target's KV. Of its own it reads one cell: the root's, from the newest feature."""

    @property
    def capabilities(self) -> DrafterCapabilities:
        return attrs.evolve(super().capabilities, reads_target_kv=True, state_in_pages=False, windows=())

    def context(self, model: ToyModel, memory: Memory, entry: Entry) -> list[int]:
        return memory.read(entry, [entry.start - 2])

    def keep(self, memory: Memory, entry: Entry, node: int, cell: int) -> None:
        """Its drafts have no KV."""
