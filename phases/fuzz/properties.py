"""The fuzzer demands these properties beyond the rules."""

from collections.abc import Iterable, Iterator
from enum import StrEnum

from phases.errors import InvalidInputError


class Property(StrEnum):
    SAME_TOKENS = "same-tokens"
    SAME_ENDING = "same-ending"
    SAME_TEXT = "same-text"
    SAME_LOGPROBS = "same-logprobs"
    SAME_DRAFTS = "same-drafts"
    ENDS_ONCE = "ends-once"
    ISOLATION = "isolation"
    REFUSAL = "refusal"
    PROGRESS = "progress"
    NO_CRASH = "no-crash"

    NEVER_REJECTED = "never-rejected"
    NO_STALL = "no-stall"
    NO_STARVATION = "no-starvation"

    TRUE_FACTS = "true-facts"
    FULL_BATCH = "full-batch"
    FULL_CHUNK = "full-chunk"
    FULL_DRAFT = "full-draft"
    BEST_DRAFT = "best-draft"
    CACHE_REUSE = "cache-reuse"
    SHORT_RESUME = "short-resume"
    SLIDING_WINDOW = "sliding-window"


# These describe the shipped table and stages, so a table of one's own is not held to them.
SHIPPED_POLICIES = frozenset(
    {
        Property.TRUE_FACTS,
        Property.FULL_BATCH,
        Property.FULL_CHUNK,
        Property.FULL_DRAFT,
        Property.BEST_DRAFT,
        Property.CACHE_REUSE,
        Property.SHORT_RESUME,
        Property.SLIDING_WINDOW,
    }
)
# Output is right without these, so an engine may choose otherwise.
POLICIES = SHIPPED_POLICIES | {Property.NEVER_REJECTED, Property.NO_STALL, Property.NO_STARVATION}

# A policy's audit yields what it finds and carries on, since that policy may be skipped.
Breaches = Iterator[tuple[Property, str]]


def policies_named(names: Iterable[str]) -> tuple[Property, ...]:
    if unknown := sorted(set(names) - POLICIES):
        choices = ", ".join(sorted(POLICIES))
        raise InvalidInputError(f"{unknown[0]!r:.40} cannot be skipped; the policies are {choices}")
    return tuple(sorted(map(Property, set(names))))
