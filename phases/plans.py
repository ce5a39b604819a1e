"""Each phase has one frozen plan, which says what to run and gives the shape of every buffer.

Plans hold counts. Contents that may live on a device travel as handles, which only the executor opens.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, TypeVar, overload

import attrs

from phases.contract.kernels import Kernel
from phases.contract.lockstep import Load
from phases.contract.reports import Shape
from phases.host.params import SamplingParams
from phases.host.shapes import DraftShape
from phases.machine.rows import Phase
from phases.planner import Prices

Handle = object
T = TypeVar("T")


@attrs.frozen(eq=False)
class Prefix(Sequence[int]):
    """A prefix is a snapshot, at no cost, of the first tokens of a list that only grows."""

    _tokens: Sequence[int]
    _length: int

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[int]: ...
    def __getitem__(self, index: int | slice) -> int | Sequence[int]:
        if not isinstance(index, slice):
            return self._tokens[range(self._length)[index]]
        start, stop, step = index.indices(self._length)
        return self._tokens[start:stop:step] if step > 0 else self._tokens[: self._length][index]


@attrs.frozen
class StateUse:
    """A recurrent model's forward continues the state in `slot`, which is empty at position 0."""

    slot: int
    load: int | None = None  # Before the forward, this saved state is copied into the slot.
    save: int | None = None  # Before the forward, the slot is copied to this one. It never comes with `load`.


@attrs.frozen
class Entry:
    """An entry is one request's share of a step: `rows` rows, starting with the token at position `start`."""

    request: int
    start: int
    rows: int
    pages: tuple[int, ...]
    tokens: Sequence[int]  # They are the prompt and the committed output.
    prompt_len: int
    params: SamplingParams
    seed: int
    # These two are for the model that the plan runs. Pages behind a window are the reserved page.
    window_pages: Mapping[int, tuple[int, ...]] = attrs.field(factory=dict, hash=False)
    state: StateUse | None = None

    @property
    def end(self) -> int:
        return self.start + self.rows

    @property
    def scored_rows(self) -> int:
        """Count the first rows of a target forward that score the prompt's next token."""
        if self.params.prompt_logprobs is None or len(self.tokens) > self.prompt_len:
            return 0
        return max(0, min(self.end, self.prompt_len - 1) - self.start)

    @property
    def tokens_in_flight(self) -> bool:
        """Say whether the rows' tokens come from the step in flight, through the plan's `carry`."""
        return self.start >= len(self.tokens)


@attrs.frozen
class Proposal:
    """A proposal is what `DRAFT` made. Its tokens and parents are behind the handle."""

    counts: Mapping[int, int]  # Each request has this many nodes.
    handle: Handle = None
    # This many of a request's first nodes form a chain whose drafter KV lies in its final slots.
    cached: Mapping[int, int] = attrs.field(factory=dict)
    # The drafter's confidence predicts this many accepted nodes.
    expected: Mapping[int, float] = attrs.field(factory=dict)
    sources: Mapping[int, str] = attrs.field(factory=dict)  # Statistics use these drafters' names.
    # A draft that the host made has its nodes' parents here. Only traces use them.
    parents: Mapping[int, Sequence[int]] = attrs.field(factory=dict)
    free: frozenset[int] = frozenset()  # These requests' drafts came from a drafter that runs no forward.


@attrs.frozen
class Order:
    """An order says what one request may draft."""

    nodes: int
    depth: int
    prices: Prices | None = None  # A drafter that `cuts_by_confidence` gets these when the planner is on.
    calibration: float = 1.0  # The drafter's probabilities are multiplied by this.
    scratch: int = 0  # The drafter may write this many KV slots past the committed tokens.
    # A draft that takes no forward may have this many nodes instead. Only then can `nodes` be 0.
    free_nodes: int = 0


@attrs.frozen(kw_only=True)
class Plan:
    phase: ClassVar[str]
    # A phase of a table's own runs with the kernels of this shipped phase, and by default with its method.
    forward_mode: ClassVar[str | None] = None
    # Each buffer's dimensions are names of the plan's attributes.
    buffers: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    entries: tuple[Entry, ...] = ()
    vocab_size: int = 0
    feature_size: int = 0  # It is 0 unless the drafter needs the target's features.
    # Among several ranks, this load covers every rank's target forward, so that they can run one shape.
    padding: Load | None = None

    @classmethod
    def is_served_by(cls, kernel: Kernel, layout: str) -> bool:
        return kernel.serves(cls.phase, layout) or kernel.serves(cls.forward_mode or cls.phase, layout)

    @property
    def mode(self) -> str:
        """Return the name by which kernels and graphs are chosen."""
        return self.forward_mode or self.phase

    @property
    def parts(self) -> tuple["Plan", ...]:
        """A plan that joins others in one forward has their entries, in this order."""
        return (self,)

    def split(self, picks: Sequence[T]) -> Iterator[tuple["Plan", Sequence[T]]]:
        """Yield each part with its own picks."""
        for part in self.parts:
            count = len(part.picking)
            yield part, picks[:count]
            picks = picks[count:]

    @property
    def batch(self) -> int:
        return len(self.entries)

    @functools.cached_property
    def rows(self) -> int:
        return sum(entry.rows for entry in self.entries)

    @property
    def picking(self) -> tuple[Entry, ...]:
        """Return the entries that get tokens from this step."""
        return ()

    @property
    def runtime_draft_len(self) -> int:
        """Return the most draft nodes, without the root, that this step verifies for one request."""
        return 0

    @property
    def shift(self) -> int:
        """Return how far a token's slot in the drafter's KV lies before its position."""
        return 1 if self.feature_size else 0

    def first_pick(self, entry: Entry) -> int:
        """Return the position of the first token that this step picks or proposes for the entry."""
        return max(len(entry.tokens), entry.start + 1)

    @functools.cached_property
    def buffer_shapes(self) -> Mapping[str, Shape]:
        """An empty plan has no buffers, and there are no features unless a drafter needs them."""
        return {
            name: tuple(getattr(self, size) for size in sizes)
            for name, sizes in self.buffers.items()
            if self.entries and (self.feature_size or "feature_size" not in sizes)
        }


@attrs.frozen(kw_only=True)
class IdlePlan(Plan):
    phase = Phase.IDLE


@attrs.frozen(kw_only=True)
class ExtendPlan(Plan):
    """The entries are chunks of prompts. After a preemption, the prompt includes the output so far."""

    phase: ClassVar[str] = Phase.EXTEND
    forward_mode = Phase.EXTEND
    buffers: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "tokens": ("rows",),
        "logits": ("last_chunks", "vocab_size"),
        "features": ("rows", "feature_size"),
    }

    @property
    def picking(self) -> tuple[Entry, ...]:
        return tuple(entry for entry in self.entries if entry.end == len(entry.tokens))

    @property
    def last_chunks(self) -> int:
        return len(self.picking)


@attrs.frozen(kw_only=True)
class DecodePlan(Plan):
    phase: ClassVar[str] = Phase.DECODE
    forward_mode = Phase.DECODE
    buffers: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "tokens": ("batch",),
        "logits": ("batch", "vocab_size"),
        "features": ("batch", "feature_size"),
    }

    carry: Handle = None  # The last target forward left this.

    @property
    def picking(self) -> tuple[Entry, ...]:
        return self.entries


@attrs.frozen(kw_only=True)
class DraftPlan(Plan):
    """An entry's `rows` is its budget: it may propose the first so many nodes of `shape`, or fewer."""

    phase: ClassVar[str] = Phase.DRAFT
    forward_mode = Phase.DRAFT
    buffers: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "draft_tokens": ("batch", "budget"),
        "parents": ("batch", "budget"),
    }

    shape: DraftShape
    orders: tuple[Order, ...] = ()  # Each entry has one.

    @functools.cached_property
    def budget(self) -> int:
        return max((entry.rows for entry in self.entries), default=0)

    def first_pick(self, entry: Entry) -> int:
        return entry.start


@attrs.frozen(kw_only=True)
class VerifyPlan(Plan):
    """An entry's rows are its newest token, the root, and then its draft nodes, if it has any."""

    phase: ClassVar[str] = Phase.VERIFY
    forward_mode = Phase.VERIFY
    buffers: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "draft_tokens": ("batch", "runtime_draft_len"),
        "tree_mask": ("batch", "width", "width"),
        "tokens": ("rows",),
        "logits": ("rows", "vocab_size"),
        "features": ("rows", "feature_size"),
    }

    proposal: Proposal
    max_draft_len: int

    @property
    def picking(self) -> tuple[Entry, ...]:
        return self.entries

    @functools.cached_property
    def draft_lens(self) -> tuple[int, ...]:
        """Count each entry's draft nodes."""
        return tuple(self.proposal.counts.get(entry.request, 0) for entry in self.entries)

    @property
    def runtime_draft_len(self) -> int:
        return max(self.draft_lens, default=0)

    @property
    def width(self) -> int:
        return 1 + self.runtime_draft_len


@attrs.frozen(kw_only=True)
class MixedPlan(Plan):
    """A round and a prompt chunk share one forward. A round that would decode is a verify with no nodes.

    Each entry that picks has a row in `draft_tokens` and `tree_mask`. A prompt's last token is a bare root.
    """

    phase: ClassVar[str] = Phase.MIXED
    forward_mode = Phase.EXTEND
    buffers: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "draft_tokens": ("picks", "runtime_draft_len"),
        "tree_mask": ("picks", "width", "width"),
        "tokens": ("rows",),
        "logits": ("logit_rows", "vocab_size"),
        "features": ("rows", "feature_size"),
    }

    round: VerifyPlan
    chunk: ExtendPlan

    @property
    def parts(self) -> tuple[Plan, ...]:
        return self.round, self.chunk

    @property
    def picking(self) -> tuple[Entry, ...]:
        return self.round.entries + self.chunk.picking

    @property
    def picks(self) -> int:
        return len(self.picking)

    @property
    def logit_rows(self) -> int:
        return self.round.rows + self.chunk.last_chunks

    @property
    def runtime_draft_len(self) -> int:
        return self.round.runtime_draft_len

    @property
    def width(self) -> int:
        return self.round.width


@attrs.frozen(kw_only=True)
class DraftExtendPlan(Plan):
    """The rows are tokens that the drafter lacks.

    An entry whose tokens are in flight has rows for the longest path that could be accepted. Those past the
    real path hold valid tokens of no meaning. With features, position p pairs with the feature at p - 1.
    """

    phase: ClassVar[str] = Phase.DRAFT_EXTEND
    forward_mode = Phase.DRAFT_EXTEND
    buffers: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "tokens": ("rows",),
        "features": ("rows", "feature_size"),
    }

    carry: Handle = None  # The last target forward left this.
