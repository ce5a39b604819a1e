"""A request moves through the states of its lifecycle by a table."""

from enum import StrEnum

import attrs

from phases.estimates.acceptance import NEW_REQUEST, Acceptance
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
    tokens: list[int]  # It holds the prompt, then the committed output, and only grows.
    prompt_len: int
    params: SamplingParams
    seed: int
    limit: int  # The request may hold this many tokens, prompt included.
    stream: TextStream
    _cursor: Cursor = attrs.field(factory=lambda: Cursor(LIFECYCLE.initial))
    lifecycle: Machine = _MACHINE

    prefilled: int = 0  # While the request is not running, this many tokens have target KV.
    drafter_len: int = 0  # The drafter's state covers this many tokens.
    # The prefix cache's keys are kept, since hashing is costly.
    page_keys: list[bytes] = attrs.field(factory=list)
    offered: int = 0  # The cache knows of this many of its pages.
    offered_drafts: int = 0  # The cache knows this many of them to hold drafter KV.
    junction: int = 0  # Its tokens part from those of earlier requests after this many pages.
    drafter_failed: bool = False
    acceptance: Acceptance = NEW_REQUEST
    calibration: float = 1.0  # The drafter's probabilities are multiplied by this.
    drafted_for_free: bool = False  # Its last draft took no forward.

    pieces: list[str] = attrs.field(factory=list)
    logprobs: list[TokenLogprob] = attrs.field(factory=list)
    prompt_logprobs: list[TokenLogprob] | None = None
    runs: list[int] = attrs.field(factory=list)  # Each target pass gave this many drafted tokens.
    # Each target pass that verified a draft has the drafter's name and the node count here.
    drafts: dict[int, tuple[str, int]] = attrs.field(factory=dict)
    cached_tokens: int = 0
    preemptions: int = 0
    admitted_at: float | None = None
    first_token_at: float | None = None
    drafter_prefill_seconds: float = 0.0

    @property
    def state(self) -> str:
        return self._cursor.state

    @property
    def running(self) -> bool:
        return self._cursor.state is State.RUNNING

    @property
    def kv_len(self) -> int:
        """Count the tokens with target KV. A running request's newest token, the root, has none yet."""
        return len(self.tokens) - 1 if self.running else self.prefilled

    @property
    def is_scoring(self) -> bool:
        """Say whether the prompt's logprobs are wanted and not yet complete."""
        return self.prompt_logprobs is not None and len(self.tokens) == self.prompt_len

    def change(self, change: Change) -> None:
        self.lifecycle.fire(self._cursor, change)
