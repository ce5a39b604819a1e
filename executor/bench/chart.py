"""This module draws a bar chart as SVG, with its own background so that it reads on any page."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.sax.saxutils import escape

from executor.bench.drafting import OVERALL, speculative_rows, speed_up_of
from executor.bench.report import PLAIN, Ratio, Report, Row, grouped, printable
from phases.errors import InvalidInputError

MARGIN, LINE, BAR_HEIGHT, BAR_WIDTH, VALUE_WIDTH = 20, 26, 18, 380, 60
CHARACTER_WIDTH = 7.4  # This is generous, since the viewer's own font cannot be measured here.
MAX_LABEL_CHARS = 70
MAX_DEPTHS = 5

_STYLE = """
text { font: 13px -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title, .value { font-weight: 600 }
.card { fill: #ffffff; stroke: #d1d9e0 }
.range { stroke: #1f2328 }
.peer { fill: #8c959f } .plain { fill: #54aeff } .speculative { fill: #0969da }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .card { fill: #0d1117; stroke: #3d444d }
  .range { stroke: #e6edf3 }
  .peer { fill: #6e7681 } .plain { fill: #1f6feb } .speculative { fill: #79c0ff }
}
"""


class Bar(NamedTuple):
    value: float
    row: Row
    form: str = ".1f"
    spread: Ratio | None = None  # A line shows its range.

    @property
    def reach(self) -> float:
        return max(self.value, self.spread.most if self.spread else 0)


def chart(reports: Sequence[Report]) -> str:
    panels = dict(_panels(reports))
    if not panels:
        raise InvalidInputError("the reports hold no rates to chart")
    left = MARGIN + round(
        CHARACTER_WIDTH * max(len(_label(bar.row)) for bars in panels.values() for bar in bars)
    )
    marks, y = [], MARGIN
    for title, bars in panels.items():
        marks.append(f'<text class="title" x="{MARGIN}" y="{y + 13}">{escape(title)}</text>')
        scale = BAR_WIDTH / max(bar.reach for bar in bars)
        for bar in sorted(bars, key=lambda bar: -bar.value):
            value, row, form, spread = bar
            y += LINE
            length, reach = round(scale * value, 1), round(scale * bar.reach, 1)
            is_peer = row.report.peer or row.mode in row.report.peer_modes
            kind = "peer" if is_peer else "plain" if row.mode == PLAIN else "speculative"
            marks += [
                f'<text x="{left}" y="{y + 13}" text-anchor="end">{escape(_label(row))}</text>',
                f'<rect class="{kind}" x="{left + 10}" y="{y}" width="{length}" height="{BAR_HEIGHT}"/>',
                f'<text class="value" x="{left + 16 + reach:g}" y="{y + 13}">{value:{form}}</text>',
            ]
            if spread:
                ends = f"M{left + 10 + scale * spread.least:.1f} {y + BAR_HEIGHT / 2:g}H{left + 10 + reach:g}"
                marks.append(f'<path class="range" d="{ends}"/>')
        y += BAR_HEIGHT + MARGIN
    width = left + 10 + BAR_WIDTH + VALUE_WIDTH
    size = f'width="{width}" height="{y}" viewBox="0 0 {width} {y}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size}>',
            f"<title>{escape('; '.join(panels))}</title>",
            f"<style>{_STYLE}</style>",
            f'<rect class="card" x="0.5" y="0.5" width="{width - 1}" height="{y - 1}" rx="6"/>',
            *marks,
            "</svg>\n",
        ]
    )


def _panels(reports: Sequence[Report]) -> Iterator[tuple[str, list[Bar]]]:
    overall = grouped(reports, lambda report: {"": report.overall}).get("", [])
    panels = [("Decode, one request", "decode_tok_s", overall)]
    for size, rows in sorted(grouped(reports, lambda report: report.per_batch).items()):
        panels.append((f"Throughput, batch of {size}", "throughput_tok_s", rows))
    for size, rows in sorted(grouped(reports, lambda report: report.per_context).items()):
        panels.append((f"Prefill of {size} tokens", "prefill_tok_s", rows))
    for title, figure, rows in panels:
        if bars := [Bar(value, row) for row in rows if (value := getattr(row.figures, figure))]:
            yield f"{title} (tokens per second)", bars
    yield from _drafting_panels(speculative_rows(reports))


def _drafting_panels(rows: Sequence[tuple[str, Row]]) -> Iterator[tuple[str, list[Bar]]]:
    overall, by_task = [row for task, row in rows if task == OVERALL], dict[str, list[Bar]]()
    if bars := [
        Bar(own.overall, row, ".2f", own) for row in overall if (own := speed_up_of(row)) and own.most
    ]:
        yield "Speed-up, with the range of the single turns", bars
    for task, row in rows:
        if passes := row.figures.tokens_per_pass:
            by_task.setdefault(_short(task), []).append(Bar(passes, row, ".2f"))
    yield from ((f"Tokens per pass: {task}", bars) for task, bars in by_task.items())
    for depth in range(MAX_DEPTHS):
        shares = ((sum(row.figures.accepted_by_depth[depth : depth + 1]), row) for row in overall)
        if bars := [Bar(share, row, ".0%") for share, row in shares if share]:
            yield f"Drafts accepted to depth {depth + 1}", bars


def _label(row: Row) -> str:
    return _short(row.report.label(row.mode))


def _short(text: str) -> str:
    label = printable(text)
    return label if len(label) <= MAX_LABEL_CHARS else label[: MAX_LABEL_CHARS - 1] + "…"
