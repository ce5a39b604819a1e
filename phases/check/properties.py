"""The checker proves these properties besides the rules. None is stated with reference to a table."""

from enum import StrEnum

from phases.errors import Rule
from phases.machine.facts import Facts
from phases.machine.rows import Phase


class Property(StrEnum):
    REACHABLE = "reachable"
    ASSUMPTION = "assumption"
    NO_DEAD_END = "no-dead-end"
    PRIORITY = "priority"
    LIFECYCLE = "lifecycle"
    ENDS_ONCE = "ends-once"
    SAME_OUTPUT = "same-output"
    FREED_AFTER_FLIGHT = "freed-after-flight"
    NO_CRASH = "no-crash"
    DRAINS = "drains"


class BrokenError(Exception):
    """A rule or a property does not hold."""

    def __init__(self, name: Rule | Property, detail: str) -> None:
        super().__init__(name, detail)
        self.name, self.detail = name, detail

    def __str__(self) -> str:
        return f"{self.name} is broken: {self.detail}"


def most_urgent(previous: str, facts: Facts, *, after_chunk: bool) -> tuple[Phase, str]:
    """Return the phase that must come next, and why. The first claim that holds wins."""
    rides = facts.can_mix and facts.prompt_admitted and not after_chunk
    must_wait = facts.running and (after_chunk or facts.can_mix)
    claims = (
        (previous == Phase.DRAFT and rides, Phase.MIXED, "a chunk can ride in the round"),
        (previous == Phase.DRAFT and facts.proposed, Phase.VERIFY, "a draft is proposed"),
        (previous == Phase.DRAFT, Phase.DECODE, "no rank proposed anything"),
        (facts.verify_in_flight, Phase.DRAFT_EXTEND, "a verify is in flight"),
        (facts.features_waiting, Phase.DRAFT_EXTEND, "target features are waiting"),
        (facts.prompt_admitted and not must_wait, Phase.EXTEND, "a chunk is due"),
        (facts.running and facts.decode_in_flight, Phase.DECODE, "a decode is in flight"),
        (facts.drafter_behind and not facts.catch_up_ran, Phase.DRAFT_EXTEND, "the drafter is behind"),
        (facts.drafter_ready, Phase.DRAFT, "a request is ready for a draft"),
        (facts.running and rides, Phase.MIXED, "a chunk can ride in the round"),
        (facts.running, Phase.DECODE, "requests are running"),
        (True, Phase.IDLE, "no rank has work"),
    )
    return next((phase, reason) for holds, phase, reason in claims if holds)


def must_overlap(phase: str, facts: Facts) -> bool:
    """Say whether the host would wait for this step's picks although the next step has no need of them."""
    if phase == Phase.VERIFY:
        return facts.can_overlap and facts.drafter_overlaps
    will_mix = facts.can_mix and facts.prompt_admitted
    reasons = (will_mix, facts.speculating, facts.features_needed, facts.tokens_needed, facts.out_of_room)
    return phase == Phase.DECODE and facts.can_overlap and not any(reasons)
