"""A report says what was found, what was checked, and what was not."""

import json
from collections import Counter
from typing import Any

import attrs

JSON_VERSION = 1


@attrs.frozen
class Finding:
    check: str
    problem: str
    expected: Any
    got: Any
    commands: tuple[str, ...]  # Running these in order shows the problem.

    def __str__(self) -> str:
        lines = [f"FAILED {self.check}: {self.problem}", *self.commands]
        lines += [f"expected: {json.dumps(self.expected)}", f"got:      {json.dumps(self.got)}"]
        return "\n  ".join(lines)


@attrs.define
class Tally:
    """Each of a check's cases ends in one of these ways."""

    passed: int = 0
    failed: int = 0
    near_ties: int = 0  # Two replies parted where rounding can explain it.
    undecided: int = 0  # Two replies parted, and no logprobs say why.
    skipped: Counter[str] = attrs.field(factory=Counter)  # These are counted by reason.

    def __str__(self) -> str:
        counts = {"passed": self.passed, "failed": self.failed, "at a near-tie": self.near_ties}
        counts |= {"undecided": self.undecided, "skipped": self.skipped.total()}
        return ", ".join(f"{count} {name}" for name, count in counts.items() if count) or "not reached"


@attrs.frozen(kw_only=True)
class Report:
    engine: str
    against: str | None
    model: str | None
    seed: int
    requests: int
    checks: dict[str, Tally]
    required: tuple[str, ...]  # The user named these checks, so each must have judged a case.
    unsupported: tuple[str, ...]  # No check used these features.
    findings: tuple[Finding, ...]

    @property
    def incomplete(self) -> str | None:
        """Say why an empty list of findings would prove nothing."""
        if any(tally.undecided for tally in self.checks.values()):
            return "replies differed, and only logprobs can excuse that; a tolerance of 0 shows each one"
        judged = {name for name, tally in self.checks.items() if tally.passed or tally.failed}
        if not judged:
            return "nothing could be checked"
        if missed := [name for name in self.required if name not in judged]:
            return f"{', '.join(missed)} could not be checked"
        return None

    @property
    def ok(self) -> bool:
        return not self.findings and not self.incomplete

    def to_json(self) -> dict[str, Any]:
        checks = {name: attrs.asdict(tally, recurse=False) for name, tally in self.checks.items()}
        fields = attrs.asdict(self, recurse=False) | {"checks": checks}
        fields["findings"] = [attrs.asdict(finding) for finding in self.findings]
        return {"specphase_probe": JSON_VERSION, "ok": self.ok, "incomplete": self.incomplete} | fields

    def __str__(self) -> str:
        subject = self.engine + (f" against {self.against}" if self.against else "")
        model = f", model {self.model!r}" if self.model else ""
        lines = [f"{subject}{model}: {self.requests:,} requests, seed {self.seed}"]
        for name, tally in self.checks.items():
            lines.append(f"  {name:<11} {tally}")
            lines += [f"  {'':<11}   {reason} ({count})" for reason, count in tally.skipped.most_common(3)]
        lines += [f"Not used: {feature}" for feature in self.unsupported]
        lines += [f"\n{finding}" for finding in self.findings]
        if self.findings:
            return "\n".join([*lines, f"\n{len(self.findings)} of {len(self.checks)} checks failed."])
        return "\n".join([*lines, f"Incomplete: {self.incomplete}." if self.incomplete else "Nothing found."])
