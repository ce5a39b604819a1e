"""A request, and the table of its lifecycle."""

from enum import StrEnum

import attrs

from phases.estimates.acceptance import Acceptance
from phases.host.params import SamplingParams
from phases.host.results import TokenLogprob
from phases.host.text import TextStream
from phases.machine.rows import Row, Table
from phases.machine.runtime import Cursor, Machine


class State(StrEnum):
    WAITING = "waiting"
    PREFILLING = "prefilling"
    RUNNING = "running"
    PREEMPTED = "preempted"
    FINISHED = "finished"


class Change(StrEnum):
    ADMIT = "admit"
    PREFILLED = "prefilled"
    PREEMPT = "preempt"
    END = "end"
    ABORT = "abort"
    FAIL = "fail"


LIFECYCLE = Table(
    initial=State.WAITING,
    rows=(
        Row(State.WAITING, Change.ADMIT, State.PREFILLING),
        Row(State.PREFILLING, Change.PREFILLED, State.RUNNING),
        Row(State.PREFILLING, Change.PREEMPT, State.PREEMPTED),
        Row(State.RUNNING, Change.PREEMPT, State.PREEMPTED),
        Row(State.PREEMPTED, Change.ADMIT, State.PREFILLING),
        Row(State.RUNNING, Change.END, State.FINISHED),
        Row(State.PREFILLING, Change.FAIL, State.FINISHED),
        Row(State.RUNNING, Change.FAIL, State.FINISHED),
        *(Row(state, Change.ABORT, State.FINISHED) for state in State if state is not State.FINISHED),
    ),
)
_MACHINE = Machine(LIFECYCLE)


@attrs.define(eq=False)
class Request:
    id: int
    tokens: list[int]  # The prompt, then the committed output. It only grows.
    prompt_len: int
    params: SamplingParams
    seed: int
    limit: int  # The most tokens that it may hold, prompt included.
    stream: TextStream
    _cursor: Cursor = attrs.field(factory=lambda: Cursor(LIFECYCLE.initial))
    lifecycle: Machine = _MACHINE

    prefilled: int = 0  # Tokens with target KV, while it is not running.
    drafter_len: int = 0  # Tokens that the drafter's state covers.
    page_keys: list[bytes] = attrs.field(factory=list)  # For the prefix cache; hashing is dear.
    offered: int = 0  # Pages that the cache knows of.
    offered_drafts: int = 0  # Those of them that it knows to hold drafter KV.
    drafter_failed: bool = False
    acceptance: Acceptance = attrs.field(factory=Acceptance)
    calibration: float = 1.0  # In the drafter's confidence.

    pieces: list[str] = attrs.field(factory=list)
    logprobs: list[TokenLogprob] = attrs.field(factory=list)
    runs: list[int] = attrs.field(factory=list)  # For each target pass, the drafted tokens that it gave.
    drafts: dict[int, tuple[str, int]] = attrs.field(factory=dict)  # By target pass: drafter and nodes.
    cached_tokens: int = 0
    preemptions: int = 0
    admitted_at: float | None = None
    first_token_at: float | None = None

    @property
    def state(self) -> str:
        return self._cursor.state

    @property
    def running(self) -> bool:
        return self._cursor.state is State.RUNNING

    @property
    def kv_len(self) -> int:
        """Tokens with target KV. A running request's newest token, the root, has none yet."""
        return len(self.tokens) - 1 if self.running else self.prefilled

    def change(self, change: Change) -> None:
        self.lifecycle.fire(self._cursor, change)
