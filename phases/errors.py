"""Things go wrong in three ways: input is bad, a rule is broken, or a rank is lost."""

from enum import StrEnum


class InvalidInputError(ValueError):
    """An argument, a file or a request is refused. The message names the cause."""


class ContextLengthError(InvalidInputError):
    """A prompt leaves no room for a reply, in the context or in the KV pool."""


class RankError(RuntimeError):
    """A rank has died, stalled or dropped out of a step. The others cannot go on."""


class Rule(StrEnum):
    LEGAL_TRANSITION = "legal-transition"
    DRAFT_LEN = "draft-len"
    BUFFER_SHAPE = "buffer-shape"
    PHASE_TYPE = "phase-type"
    PLAN_BEFORE_RUN = "plan-before-run"
    PADDING = "padding"
    PAGE_LEDGER = "page-ledger"
    CAUGHT_UP = "caught-up"
    LOCKSTEP = "lockstep"
    KERNEL_PHASE = "kernel-phase"
    CAPABILITY = "capability"
    SEED_STREAM = "seed-stream"
    ONE_COMMIT = "one-commit"
    STATE_COMMIT = "state-commit"


class RuleViolationError(RuntimeError):
    """A table, an executor or the loop has a bug. A request is never at fault."""

    def __init__(self, rule: Rule, phase: str, detail: str) -> None:
        super().__init__(rule, phase, detail)
        self.rule, self.phase, self.detail = rule, phase, detail

    def __str__(self) -> str:
        return f"{self.rule} broken in {self.phase}: {self.detail}"
