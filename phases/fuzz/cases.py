"""A fuzz case is a set-up and some actions. Saved cases leave defaults out, so defaults must never change."""

from enum import StrEnum
from typing import Literal

import attrs

from phases.errors import InvalidInputError
from phases.fuzz.properties import Property, policies_named
from phases.host.params import SamplingParams
from phases.host.shapes import DraftShape, DynamicTree, StaticTree
from phases.host.validation import real_number, whole_number
from phases.toy import Aim

MAX_SIZE = 256  # It limits every number in a set-up, and the length of a case.
MAX_WINDOWS = 4


def _check_windows(windows: tuple[int, ...]) -> None:
    whole_number("the number of windows", len(windows), 0, MAX_WINDOWS)
    for window in windows:
        whole_number("a window", window, 1, MAX_SIZE)


class DrafterKind(StrEnum):
    STATELESS = "stateless"
    MODEL = "model"
    HEAD = "head"
    BLOCK = "block"
    ASSISTANT = "assistant"


@attrs.frozen(kw_only=True)
class DrafterSetup:
    kind: DrafterKind = DrafterKind.STATELESS
    aim: Aim = Aim.PERFECT
    supports_trees: bool = True
    supports_overlap: bool = True
    max_context: int | None = None
    cuts_by_confidence: bool = False
    recurrent: bool = False  # Only a separate model can be.
    windows: tuple[int, ...] = ()
    drafts_for_free: bool = False

    def __attrs_post_init__(self) -> None:
        _check_windows(self.windows)
        if self.max_context is not None:
            whole_number("the drafter's max_context", self.max_context, 1, MAX_SIZE)


@attrs.frozen(kw_only=True)
class Setup:
    """A set-up is everything that is fixed before the first request."""

    ranks: int = 1
    max_context: int = 48
    pages: int = 64
    page_size: int = 4
    max_batch: int = 4
    chunk_tokens: int = 64
    tree: tuple[tuple[int, ...], ...] = ((0,), (0, 0))  # The draft shape has these paths.
    dynamic: tuple[int, int, int] | None = None  # Its depth, top_k and nodes replace `tree`.
    timings: int = 0  # Unless it is 0, the planner is on, and measures with a clock that has this seed.
    schedule: tuple[tuple[int, int], ...] = ()  # It holds `draft_len_schedule` as pairs.
    overlap: bool = False
    prefix_cache: bool = False
    batch_sizes: tuple[int, ...] = ()  # Batches are padded to these sizes.
    drafter: DrafterSetup | None = None
    page_order: int = 0  # Unless it is 0, it seeds a shuffle of the free list.
    mixed: bool = False
    max_slowdown: float | None = None
    # With this, the clock is steady, and a target forward takes a second and this much more for each row.
    row_seconds: float | None = None
    skip: tuple[Property, ...] = attrs.field(default=(), converter=policies_named)  # These go unchecked.
    recurrent: bool = False
    windows: tuple[int, ...] = ()
    # These mean what they do in `Config`.
    saved_states: int = 8
    save_interval: int = 4
    resume_margin: int = 1
    window_requests: int | None = None
    followers: int = 0  # With one rank, this many more take its rows, as under tensor parallelism.

    def __attrs_post_init__(self) -> None:
        for name in ("ranks", "max_context", "pages", "page_size", "max_batch", "chunk_tokens"):
            whole_number(name, getattr(self, name), 1, MAX_SIZE)
        for name, least in (("saved_states", 0), ("save_interval", 2), ("resume_margin", 1)):
            whole_number(name, getattr(self, name), least, MAX_SIZE)
        if self.window_requests is not None:
            whole_number("window_requests", self.window_requests, 1, MAX_SIZE)
        whole_number("followers", self.followers, 0, MAX_SIZE)
        _check_windows(self.windows)
        for size in self.batch_sizes:
            whole_number("a batch size", size, 1, MAX_SIZE)
        if self.max_slowdown is not None:
            real_number("max_slowdown", self.max_slowdown, 1, MAX_SIZE)
        if self.row_seconds is not None:
            real_number("row_seconds", self.row_seconds, 0, MAX_SIZE)
        _ = self.shape

    @property
    def shape(self) -> DraftShape:
        return StaticTree(self.tree) if self.dynamic is None else DynamicTree(*self.dynamic)


@attrs.frozen
class Submit:
    prompt: tuple[int, ...]  # It is cut to what the context and the pool can hold.
    params: SamplingParams = attrs.field(factory=SamplingParams)
    rank: int = 0  # It is taken modulo the number of ranks.

    def __attrs_post_init__(self) -> None:
        if not self.params.greedy and self.params.seed is None:
            raise InvalidInputError("a request that samples needs a seed, or the case could not be replayed")


@attrs.frozen
class Advance:
    transitions: int = 1

    def __attrs_post_init__(self) -> None:
        whole_number("transitions", self.transitions, 1, MAX_SIZE)


@attrs.frozen
class Abort:
    request: int = 0  # It indexes the unfinished requests, oldest first, modulo their number.


@attrs.frozen
class Fail:
    """The rank's next step fails or is interrupted at launch, or its next target forward fails later.

    That is when it is waited for, or else in the last token of its first pick.
    """

    at: Literal["launch", "wait", "pick", "interrupt"] = "launch"
    rank: int = 0


Action = Submit | Advance | Abort | Fail


@attrs.frozen
class Subject:
    """A subject is what `--target` or `--table` named. With neither, it is the toy."""

    target: str | None = None
    table: str | None = None


@attrs.frozen
class Case:
    """After the last action, the ranks run until all work has drained."""

    setup: Setup
    actions: tuple[Action, ...]
    # The command that found it had these options. They are only ever compared, and never imported.
    found_with: Subject | None = None
