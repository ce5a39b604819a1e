"""The checker holds a trace to the rules, a line at a time."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping

import attrs

from phases.check.trace.dialect import Dialect
from phases.check.trace.fields import OWN_PREFIX, UnknownFields
from phases.check.trace.history import HISTORY_CHECKS, LOCKSTEP, LOCKSTEP_WINDOW, History
from phases.check.trace.merging import MergedTraces
from phases.check.trace.reader import printable, shortened
from phases.check.trace.rules import STEP_CHECKS, Check
from phases.check.trace.schema import Record
from phases.check.trace.transitions import FACTS, GUARDS, PHASES, TRANSITION, Transitions
from phases.errors import Rule
from phases.machine.rows import Table
from phases.machine.spec import MachineSpec

FINDINGS_PER_RULE = 5
_OTHER_RULES = "other rules"


@attrs.frozen
class Finding:
    rule: str
    line: int
    rank: int
    phase: str
    detail: str
    path: str = ""  # It is given when there are several files.

    def __str__(self) -> str:
        where = f"{self.phase:.60} on rank {self.rank}"
        detail = shortened(self.detail, 500)
        return printable(f"{_place(self.path, self.line)}: {self.rule:.60} broken in {where}: {detail}")


@attrs.frozen
class TraceReport:
    path: str
    steps: int
    ranks: int
    findings: tuple[Finding, ...]  # Only the first few are kept for each rule.
    broken: Mapping[str, int]  # The counts include all of each rule's findings.
    checked: tuple[str, ...]  # Some part of each of these rules was checked.
    not_checked: Mapping[str, str]  # It says what each unchecked rule, or part of a rule, needs.
    notes: tuple[str, ...]
    gaps: tuple[str, ...] = ()  # Each says why the trace cannot pass, whether or not it breaks a rule.

    @property
    def ok(self) -> bool:
        return not self.broken and not self.gaps

    @property
    def verdict(self) -> str:
        if self.broken:
            return "broken: " + ", ".join(f"{rule} ({count:,})" for rule, count in self.broken.items())
        return "cannot pass" if self.gaps else "no rule broken"

    def __str__(self) -> str:
        lines = [printable(f"{self.path}: {self.steps:,} step(s) on {self.ranks} rank(s); {self.verdict}")]
        lines += (f"  {gap}" for gap in self.gaps)
        lines += (f"  {finding}" for finding in self.findings)
        if hidden := sum(self.broken.values()) - len(self.findings):
            lines.append(f"  and {hidden:,} more")
        lines += (f"Note: {note}" for note in self.notes)
        lines.append(f"Checked: {', '.join(self.checked) or 'nothing'}")
        if self.not_checked:
            width = max(map(len, self.not_checked))
            lines.append("Not checked:")
            lines += (f"  {name:{width}}  needs {needs}" for name, needs in self.not_checked.items())
        return "\n".join(lines)


class TraceChecker:
    """A checker yields (line number, step, the step's findings) once, and `report` then sums up."""

    def __init__(self, *paths: str | os.PathLike[str], table: Table | MachineSpec | None = None) -> None:
        self._traces = MergedTraces(paths)
        self._paths: dict[int, str] = {}  # With several files, this holds each rank's path.
        self.dialect = Dialect(self._traces.header, table)
        self.late_findings: list[Finding] = []  # A rank that stops early is found only at the end.
        self._transitions = Transitions(self.dialect)
        self._history = History(self.dialect)
        self._made: set[Check] = set()
        self._findings: list[Finding] = []
        self._broken: Counter[str] = Counter()
        self._fields = UnknownFields()
        # These checks are missed only by someone who gave a table, or the field that they read.
        self._expected = set() if table is None else {GUARDS, FACTS}
        self._halted = False
        self._fields.add("header", self.dialect.header)

    def __iter__(self) -> Iterator[tuple[int, Record, list[Finding]]]:
        for path, line, step in self._traces:
            step["phase"] = self.dialect.phase(step["phase"], step.get("model"))
            self._fields.add("step", step)
            self._expected.update(
                check for name, check in (("guard", GUARDS), ("facts", FACTS)) if name in step
            )
            problems: dict[str, str] = {}
            if violation := step.get("violation"):
                problems[violation["rule"]] = violation["detail"]
                self._halted = True
            for check, problem in self._verdicts(line, step):
                self._made.add(check)
                if problem:
                    problems.setdefault(check.rule, problem)
            rank, phase = step.get("rank", 0), step["phase"]
            if self._traces.readers[1:]:
                self._paths[rank] = path
            yield line, step, [self._keep(r, line, rank, phase, d) for r, d in problems.items()]
        if not self._halted:  # A broken rule stops its own rank first.
            killed = any(reader.truncated_line for reader in self._traces.readers)
            for number, detail in self._history.stragglers(killed=killed):
                last = self._history.ranks[number]
                self._made.add(LOCKSTEP)
                finding = self._keep(Rule.LOCKSTEP, last.line or 1, number, last.phase or "no phase", detail)
                self.late_findings.append(finding)

    def report(self) -> TraceReport:
        checked = [rule for rule in Rule if any(check.rule is rule for check in self._made)]
        expected = (check for check in (GUARDS, FACTS) if check in self._expected)
        checks = (TRANSITION, *expected, *HISTORY_CHECKS, *STEP_CHECKS)
        return TraceReport(
            path=", ".join(reader.path for reader in self._traces.readers),
            steps=sum(rank.steps for rank in self._history.ranks.values()),
            ranks=len(self._history.ranks),
            findings=tuple(self._findings),
            broken=dict(self._broken),
            checked=tuple(checked),
            not_checked={
                f"{rule} ({check.subject})" if check.subject else rule: check.needs
                for rule in Rule
                for check in checks
                if check.rule is rule and check not in self._made
            },
            notes=tuple(self._notes()),
            gaps=tuple(map(printable, self._gaps())),
        )

    def _verdicts(self, line: int, step: Record) -> Iterator[tuple[Check, str | None]]:
        yield from self._transitions.add(self._history.last_phase(step.get("rank", 0)), step)
        yield from self._history.add(line, step)
        for check, function in STEP_CHECKS.items():
            for problem in function(step, self.dialect):
                yield check, problem

    def _keep(self, rule: str, line: int, rank: int, phase: str, detail: str) -> Finding:
        finding = Finding(rule, line, rank, phase, detail, self._paths.get(rank, ""))
        # An engine may name rules of its own, but not without end.
        known = finding.rule in self._broken or len(self._broken) < 2 * len(Rule)
        rule = finding.rule if known else _OTHER_RULES
        self._broken[rule] += 1
        if self._broken[rule] <= FINDINGS_PER_RULE:
            self._findings.append(finding)
        return finding

    def _gaps(self) -> Iterator[str]:
        for name, meant in self._fields.misspelt.items():
            yield f'"{name}" was not read: write "{meant}", or "{OWN_PREFIX}{name}" for a field of your own'
        if not any(rank.steps for rank in self._history.ranks.values()):
            yield "the trace has no steps"
        elif self._made == {PHASES} and self._fields.ignored and not self._fields.misspelt:
            yield "only the names of phases were checked, as no known field switches another check on"

    def _notes(self) -> Iterator[str]:
        for reader in self._traces.readers:
            if line := reader.truncated_line:
                place = printable(_place(reader.path if self._traces.readers[1:] else "", line))
                yield f"{place}, the last, is truncated and was left out; the run was probably killed"
        if count := self._history.too_far_apart:
            yield (
                f"lockstep was not checked on {count:,} step(s) that came over {LOCKSTEP_WINDOW:,} steps "
                "after another rank's; give each rank's file by itself"
            )
        if self._fields.ignored:
            yield printable(f"unknown fields were ignored: {', '.join(sorted(self._fields.ignored))}")


def _place(path: str, line: int) -> str:
    return f"{path}, line {line}" if path else f"line {line}"


def check_trace(
    path: str | os.PathLike[str],
    *other_ranks: str | os.PathLike[str],
    table: Table | MachineSpec | None = None,
) -> TraceReport:
    """Report the broken rules. Raise `InvalidInputError` for a file that is not a trace.

    A `table` takes the place of the machine that the header describes.
    """
    checker = TraceChecker(path, *other_ranks, table=table)
    for _ in checker:
        pass
    return checker.report()
