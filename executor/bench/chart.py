"""This module draws a bar chart as SVG, with its own background so that it reads on any page."""

from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from executor.bench.report import PLAIN, Report, Row, grouped, printable
from phases.errors import InvalidInputError

MARGIN, LINE, BAR_HEIGHT, BAR_WIDTH, VALUE_WIDTH = 20, 26, 18, 380, 60
CHARACTER_WIDTH = 7.4  # This is generous, since the viewer's own font cannot be measured here.
MAX_LABEL_CHARS = 70

_STYLE = """
text { font: 13px -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #1f2328 }
.title, .value { font-weight: 600 }
.card { fill: #ffffff; stroke: #d1d9e0 }
.peer { fill: #8c959f } .plain { fill: #54aeff } .speculative { fill: #0969da }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .card { fill: #0d1117; stroke: #3d444d }
  .peer { fill: #6e7681 } .plain { fill: #1f6feb } .speculative { fill: #79c0ff }
}
"""

Bar = tuple[float, Row]


def chart(reports: Sequence[Report]) -> str:
    panels = dict(_panels(reports))
    if not panels:
        raise InvalidInputError("the reports hold no rates to chart")
    left = MARGIN + round(
        CHARACTER_WIDTH * max(len(_label(row)) for bars in panels.values() for _, row in bars)
    )
    marks, y = [], MARGIN
    for title, bars in panels.items():
        marks.append(f'<text class="title" x="{MARGIN}" y="{y + 13}">{title}</text>')
        longest = max(value for value, _ in bars)
        for value, row in sorted(bars, key=lambda bar: -bar[0]):
            y += LINE
            length = round(BAR_WIDTH * value / longest, 1)
            is_peer = row.report.peer or row.mode in row.report.peer_modes
            kind = "peer" if is_peer else "plain" if row.mode == PLAIN else "speculative"
            marks += [
                f'<text x="{left}" y="{y + 13}" text-anchor="end">{escape(_label(row))}</text>',
                f'<rect class="{kind}" x="{left + 10}" y="{y}" width="{length}" height="{BAR_HEIGHT}"/>',
                f'<text class="value" x="{left + 16 + length:g}" y="{y + 13}">{value:.1f}</text>',
            ]
        y += BAR_HEIGHT + MARGIN
    width = left + 10 + BAR_WIDTH + VALUE_WIDTH
    size = f'width="{width}" height="{y}" viewBox="0 0 {width} {y}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size}>',
            f"<title>{'; '.join(panels)}</title>",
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
        if bars := [(value, row) for row in rows if (value := getattr(row.figures, figure))]:
            yield f"{title} (tokens per second)", bars


def _label(row: Row) -> str:
    label = printable(row.report.label(row.mode))
    return label if len(label) <= MAX_LABEL_CHARS else label[: MAX_LABEL_CHARS - 1] + "…"
