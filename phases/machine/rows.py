"""A table is a list of rows, each of which leads from one state to another when its guard holds."""

from collections.abc import Callable, Mapping
from enum import StrEnum
from typing import Any

import attrs

from phases.errors import InvalidInputError
from phases.machine.expressions import Expression, Fact, Guard, always, label, parts_of
from phases.machine.facts import FACT_NAMES, Facts


class Phase(StrEnum):
    """The shipped table has these phases. Any other string can name a phase too."""

    IDLE = "IDLE"
    EXTEND = "EXTEND"
    DECODE = "DECODE"
    DRAFT = "DRAFT"
    VERIFY = "VERIFY"
    DRAFT_EXTEND = "DRAFT_EXTEND"
    MIXED = "MIXED"


class Trigger(StrEnum):
    STEP = "step"
    ABORT = "abort"
    FAIL = "fail"
    OVERLAP = "overlap"  # The step just launched stays in flight. With no such row, its picks are read now.


@attrs.frozen(cache_hash=True)
class Row:
    source: str
    trigger: str
    target: str
    guard: Callable[[Facts], bool] = always

    def __str__(self) -> str:
        guard = "" if self.guard is always else f" [{label(self.guard)}]"
        return f"{self.source} --{self.trigger}{guard}--> {self.target}"


@attrs.frozen(eq=False)
class Table:
    """A phase table may bring a `Stage` for each phase of its own, and facts about the `Scheduler`."""

    initial: str
    rows: tuple[Row, ...] = attrs.field(converter=tuple[Row, ...])
    stages: Mapping[str, Any] = attrs.field(factory=dict)
    extra_facts: Mapping[str, Callable[[Any], bool]] = attrs.field(factory=dict)

    def __attrs_post_init__(self) -> None:
        if taken := FACT_NAMES & self.extra_facts.keys():
            raise InvalidInputError(f"{min(taken)} is a shipped fact, so an extra fact needs another name")
        used = {part.name for part in self._expressions if isinstance(part, Fact)}
        if unknown := used - FACT_NAMES - self.extra_facts.keys():
            raise InvalidInputError(f"a guard asks for {min(unknown)}, which is not among the table's facts")

    @property
    def states(self) -> tuple[str, ...]:
        ends = (state for row in self.rows for state in (row.source, row.target))
        return tuple(dict.fromkeys((self.initial, *ends)))

    @property
    def named_guards(self) -> tuple[Guard, ...]:
        """Return the named guards, each after those that its definition uses."""
        return tuple(part for part in self._expressions if isinstance(part, Guard) and part is not always)

    def successors(self, state: str) -> tuple[str, ...]:
        """Return the states that are one step away."""
        steps = (row for row in self.rows if (row.source, row.trigger) == (state, Trigger.STEP))
        return tuple(dict.fromkeys(row.target for row in steps))

    @property
    def _expressions(self) -> list[Expression]:
        return parts_of(row.guard for row in self.rows)
