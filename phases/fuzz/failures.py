"""A broken rule or property raises one of these errors."""

from collections.abc import Sequence

from phases.errors import Rule
from phases.fuzz.cases import Case
from phases.fuzz.properties import Property


class BrokenError(Exception):
    """An audit raises this, and the simulation then adds the case that led to it."""

    def __init__(self, name: Rule | Property, detail: str) -> None:
        super().__init__(detail)
        self.name = name


class FuzzFailureError(AssertionError):
    """`case` breaks the rule or property `name`. `trail` has a line for each transition up to that point."""

    def __init__(self, name: Rule | Property, detail: str, case: Case, trail: Sequence[str]) -> None:
        super().__init__(name, detail, case, trail)
        self.name, self.detail, self.case, self.trail = name, detail, case, trail

    def __str__(self) -> str:
        return f"{self.name} broken after {len(self.trail)} transitions: {self.detail}"

    @property
    def steps(self) -> int:
        """Count the case's actions or its transitions, whichever are more."""
        return max(len(self.case.actions), len(self.trail))
