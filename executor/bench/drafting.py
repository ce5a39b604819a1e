"""This module compares drafters. It lists how each mode drafted on each task, for tables, charts and CSV."""

import csv
import io
from collections.abc import Iterator, Sequence

from executor.bench.report import PLAIN, Ratio, Report, Row, grouped, printable

OVERALL = "overall"


def speculative_rows(reports: Sequence[Report]) -> list[tuple[str, Row]]:
    """List the overall rows, and then each task's if there are several."""
    return [(task, row) for task, row in _rows(reports) if row.figures.drafted_share is not None]


def speed_up_of(row: Row) -> Ratio | None:
    return row.figures.over.get(PLAIN, {}).get("decode_tok_s")


def to_csv(reports: Sequence[Report]) -> str:
    """Give a line for each report, mode and task, at one request at a time."""
    lines = [_line(task, row) for task, row in _rows(reports)]
    file = io.StringIO()
    writer = csv.DictWriter(
        file, [*dict.fromkeys(name for line in lines for name in line)], lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(lines)
    return file.getvalue()


def _rows(reports: Sequence[Report]) -> Iterator[tuple[str, Row]]:
    tasks = grouped(reports, lambda report: report.per_task)
    for groups in (
        grouped(reports, lambda report: {OVERALL: report.overall}),
        tasks if len(tasks) > 1 else {},
    ):
        yield from ((task, row) for task, rows in groups.items() for row in rows)


def _line(task: str, row: Row) -> dict[str, object]:
    figures, speed_up = row.figures, speed_up_of(row)
    return {
        "name": _as_text(row.report.name),
        "mode": _as_text(row.mode),
        "task": _as_text(task),
        "times": "predicted" if row.report.replayed else "measured",
        "decode_tok_s": figures.decode_tok_s,
        "speed_up": speed_up and speed_up.overall,
        "speed_up_least": speed_up and speed_up.least,
        "speed_up_most": speed_up and speed_up.most,
        "tokens_per_pass": figures.tokens_per_pass,
        "acceptance": figures.acceptance,
        "drafted_share": figures.drafted_share,
        "drafter_failures": figures.drafter_failures,
        **{f"depth_{depth}": share for depth, share in enumerate(figures.accepted_by_depth, 1)},
        **{f"drafted_by_{printable(name)}": share for name, share in figures.drafted_by.items()},
    }


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" * name.lstrip().startswith(("=", "+", "-", "@")) + printable(name)
