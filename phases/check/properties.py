"""What the checker proves besides the rules, each stated without reference to any table."""

from enum import StrEnum

from phases.errors import Rule
from phases.guards import Facts
from phases.table import Phase


class Property(StrEnum):
    REACHABLE = "reachable"
    NO_DEAD_END = "no-dead-end"
    PRIORITY = "priority"
    LIFECYCLE = "lifecycle"
    ENDS_ONCE = "ends-once"
    SAME_OUTPUT = "same-output"
    FREED_AFTER_FLIGHT = "freed-after-flight"
    NO_CRASH = "no-crash"
    DRAINS = "drains"


class BrokenError(Exception):
    """A rule or a property that does not hold."""

    def __init__(self, name: Rule | Property, detail: str) -> None:
        super().__init__(name, detail)
        self.name, self.detail = name, detail

    def __str__(self) -> str:
        return f"{self.name} is broken: {self.detail}"


def most_urgent(previous: str, facts: Facts, *, after_chunk: bool) -> tuple[Phase, str]:
    """The phase that must come next, and why: the first claim that holds."""
    claims = (
        (previous == Phase.DRAFT and facts.proposed, Phase.VERIFY, "a draft is proposed"),
        (previous == Phase.DRAFT, Phase.DECODE, "no rank proposed anything"),
        (facts.features_waiting, Phase.DRAFT_EXTEND, "target features are waiting"),
        (facts.prompt_admitted and not (facts.running and after_chunk), Phase.EXTEND, "a chunk is due"),
        (facts.speculating and facts.drafter_behind, Phase.DRAFT_EXTEND, "the drafter is behind"),
        (facts.speculating, Phase.DRAFT, "a request has room for a draft"),
        (facts.running, Phase.DECODE, "requests are running"),
        (True, Phase.IDLE, "no rank has work"),
    )
    return next((phase, reason) for holds, phase, reason in claims if holds)
