"""This module sets reports side by side in tables. A column that no row fills is left out."""

import sys
from collections.abc import Iterator, Sequence

import rich.console
import rich.table
import rich.text

from executor.bench.drafting import OVERALL, speculative_rows, speed_up_of
from executor.bench.report import PLAIN, RATES, Figures, Ratio, Report, Row, RowCost, grouped, printable

Cells = dict[str, str]
MAX_DEPTHS = 12  # The CSV file has the deeper ones too.


def show(reports: Sequence[Report]) -> None:
    # In a pipe, no width forces a cell to wrap.
    console = rich.console.Console(width=None if sys.stdout.isatty() else 1000, highlight=False)
    for title, rows in _tables(reports):
        if rows:
            console.print(
                rich.text.Text(title, style="bold"), _table(rows, narrow=console.width < 120), "", sep="\n"
            )
    for report in reports:  # A table would fold a tree, which is there to be copied.
        for mode, tree in report.best_trees.items():
            print(printable(f"{report.name}, {mode}: --shape '{tree}'"))


def _tables(reports: Sequence[Report]) -> Iterator[tuple[str, list[Cells]]]:
    def label(row: Row) -> Cells:
        return {"": row.report.label(row.mode) if len(reports) > 1 else row.mode or row.report.name}

    overall = grouped(reports, lambda report: {"": report.overall}).get("", [])
    yield "Setup", [_setup(report) for report in reports]
    yield "One request at a time; rates in tokens/s", [label(row) | _overall(row) for row in overall]

    tasks = grouped(reports, lambda report: report.per_task)
    if len(tasks) > 1:
        yield (
            "By task",
            [{"task": task} | label(row) | _task(row, task) for task, rows in tasks.items() for row in rows],
        )
    drafting = [({"task": task} | label(row), task, row) for task, row in speculative_rows(reports)]
    yield "Drafting", [named | _drafter(row) for named, _, row in drafting]
    yield (
        "Drafts accepted to each depth",
        [label(row) | _depths(row) for _, task, row in drafting if task == OVERALL],
    )
    yield "Where the time goes", [label(row) | _time(row) for row in overall if row.figures.phase_s]

    batches = sorted(grouped(reports, lambda report: report.per_batch).items())
    yield (
        "Requests at once",
        [{"requests": str(size)} | label(row) | _batch(row, size) for size, rows in batches for row in rows],
    )
    contexts = sorted(grouped(reports, lambda report: report.per_context).items())
    yield (
        "Context length",
        [{"context": str(size)} | label(row) | _context(row) for size, rows in contexts for row in rows],
    )
    workloads = [
        ("one at a time", overall),
        *(tasks.items() if len(tasks) > 1 else ()),
        *((f"batch of {size}", rows) for size, rows in batches),
        *((f"context of {size}", rows) for size, rows in contexts),
    ]
    yield (
        "Ratios, with the range of the single turns",
        [
            {"task": name} | label(row) | own
            for name, rows in workloads
            for row in rows
            for own in _ratios(row)
        ],
    )
    yield (
        "One forward against its limits",
        [
            {"": report.name if len(reports) > 1 else "", "rows": str(rows)} | _row_cost(cost, report)
            for report in reports
            for rows, cost in report.per_rows.items()
        ],
    )


def _setup(report: Report) -> Cells:
    setup = report.setup
    return {
        "": report.name,
        "model": setup.model.rstrip("/").rpartition("/")[2],
        "prompts": f"{setup.prompt_count} of {setup.prompts}" if setup.prompts else "",
        "new tokens": str(setup.max_tokens),
        "T": f"{setup.temperature:g}",
        "times": "predicted" if report.replayed else "",
        "threads": _cell(setup.threads, "d"),
        "repeats": str(setup.repeats),
        "start-up s": _cell(report.start_up_s, ".1f"),
        "peak MiB": _cell(report.peak_rss_mib, ".0f"),
        "memory GB/s": _cell(report.bandwidth_gb_s, ".1f"),
        **{f"{kind} GMAC/s": _cell(rate, ".0f") for kind, rate in report.peak_gmac_s.items()},
    }


def _overall(row: Row) -> Cells:
    plain, figures = row.report.overall.get(PLAIN, Figures()), row.figures
    return {
        "decode": _cell(figures.decode_tok_s),
        "speed-up": _speed_up(figures.decode_tok_s, plain.decode_tok_s),
        "prefill": _cell(figures.prefill_tok_s, ".1f"),
        "throughput": _cell(figures.throughput_tok_s),
        "first token ms": _cell(figures.first_token_ms, ".0f"),
    } | _drafting(row)


def _task(row: Row, task: str) -> Cells:
    plain = row.report.per_task[task].get(PLAIN, Figures())
    return {
        "decode": _cell(row.figures.decode_tok_s),
        "speed-up": _speed_up(row.figures.decode_tok_s, plain.decode_tok_s),
        "first token ms": _cell(row.figures.first_token_ms, ".0f"),
    } | _drafting(row)


def _drafter(row: Row) -> Cells:
    figures, speed_up = row.figures, speed_up_of(row)
    by_drafter = figures.drafted_by if len(figures.drafted_by) > 1 else {}
    return {
        "tokens per pass": _cell(figures.tokens_per_pass),
        "rounds with a draft": _cell(figures.drafted_share, ".0%"),
        "drafted by": ", ".join(f"{name} {share:.0%}" for name, share in by_drafter.items()),
        "failures": _cell(figures.drafter_failures or None, "d"),
        "predicted speed-up" if row.report.replayed else "speed-up": _range(speed_up) if speed_up else "",
    }


def _depths(row: Row) -> Cells:
    shares = row.figures.accepted_by_depth[:MAX_DEPTHS] or [0]
    return {str(depth): _cell(share, ".0%") for depth, share in enumerate(shares, 1)}


def _time(row: Row) -> Cells:
    figures = row.figures
    return {
        "outside kernels": _cell(figures.host_share, ".1%"),
        "host ms per round": _cell(figures.host_ms_per_round),
        **_reading(row),
        **{f"{phase} s": _cell(seconds) for phase, seconds in figures.phase_s.items()},
    }


def _batch(row: Row, size: int) -> Cells:
    plain, figures = row.report.per_batch[size].get(PLAIN, Figures()), row.figures
    return {
        "throughput": _cell(figures.throughput_tok_s),
        "speed-up": _speed_up(figures.throughput_tok_s, plain.throughput_tok_s),
        "mean batch": _cell(figures.mean_batch, ".1f"),
        "host ms per request": _cell(figures.host_ms_per_request, ".3f"),
    } | _drafting(row)


def _context(row: Row) -> Cells:
    return {
        "prefill": _cell(row.figures.prefill_tok_s, ".1f"),
        "first token ms": _cell(row.figures.first_token_ms, ".0f"),
        "decode": _cell(row.figures.decode_tok_s),
    } | _reading(row)


def _ratios(row: Row) -> Iterator[Cells]:
    for other, ratios in row.figures.over.items():
        yield {"over": other} | {
            name: _range(own) for rate, name in RATES.items() if (own := ratios.get(rate))
        }


def _range(ratio: Ratio) -> str:
    return f"{ratio.overall:.2f}x ({ratio.least:.2f}-{ratio.most:.2f})"


def _row_cost(cost: RowCost, report: Report) -> Cells:
    limit, one_row = max(cost.memory_ms, cost.arithmetic_ms), report.per_rows.get(1)
    return {
        "ms": _cell(cost.ms, ".1f"),
        "over one row": _speed_up(cost.ms, one_row.ms if one_row else None),
        "limit ms": _cell(limit, ".1f"),
        "set by": "memory" if limit == cost.memory_ms else "arithmetic",
        "of the limit": f"{limit / cost.ms:.0%}" if cost.ms else "",
    }


def _drafting(row: Row) -> Cells:
    figures = row.figures
    return {
        "accepted": _cell(figures.acceptance, ".0%"),
        "tokens per pass": "" if row.mode == PLAIN else _cell(figures.tokens_per_pass),
        "same output": {None: "", True: "yes", False: "NO"}[figures.same_output],
    }


def _reading(row: Row) -> Cells:
    read, bandwidth = row.figures.read_gb_s, row.report.bandwidth_gb_s
    return {
        "read GB/s": _cell(read, ".1f"),
        "of bandwidth": f"{read / bandwidth:.0%}" if read and bandwidth else "",
    }


def _speed_up(rate: float | None, plain: float | None) -> str:
    return f"{rate / plain:.2f}x" if rate and plain else ""


def _cell(value: float | None, form: str = ".2f") -> str:
    return "" if value is None else format(value, form)


def _table(rows: Sequence[Cells], narrow: bool) -> rich.table.Table:
    table = rich.table.Table(box=None, pad_edge=False, collapse_padding=narrow, header_style="dim")
    headers = [h for h in dict.fromkeys(h for row in rows for h in row) if any(row.get(h) for row in rows)]
    for header in headers:
        is_text = header in ("", "task", "model", "prompts", "over", "drafted by")
        # A narrow terminal wraps the names, and of the other columns only the headers, between words.
        words = [*header.split(), *(row.get(header, "") for row in rows)]
        fixed = max(map(len, words)) if narrow and not is_text else None
        table.add_column(_text(header), justify="left" if is_text else "right", width=fixed, overflow="fold")
    for row in rows:
        table.add_row(*(_text(row.get(header, "")) for header in headers))
    return table


def _text(text: str) -> rich.text.Text:
    return rich.text.Text(printable(text))
