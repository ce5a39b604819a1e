"""A drawing is rendered as Mermaid, DOT or SVG. Only SVG needs a program: Graphviz's `dot`."""

import html
import re
import subprocess
import textwrap
from collections.abc import Iterable, Iterator

from phases.diagram.drawing import COLOURS, INK, PLAIN, Change, Drawing, Edge, Grid, Node
from phases.errors import InvalidInputError
from phases.machine.rows import Phase

_BOXES_PER_ROW = 3
_LEGEND_COLUMNS = 100
_LAYOUT_SECONDS = 60


def to_mermaid(drawing: Drawing) -> str:
    lines = [f"accTitle: {_mermaid_text([drawing.title])}"]
    for index, node in enumerate(drawing.nodes):
        opening, closing = ("{", "}") if node.choice else ("([", "])") if node.final else ("(", ")")
        label = _mermaid_text([node.text]) or " "
        details = drawing.details_of(index)
        text = f"<b>{label}</b><br>{_mermaid_text(details)}" if details else label
        lines.append(f'n{index}{opening}"{text}"{closing}')
    for edge in drawing.lines:
        label = f'|"{_mermaid_text(edge.labels)}"|' if edge.labels else ""
        arrow = "-.->" if edge.change is Change.REMOVED else "-->"
        lines.append(f"n{edge.source} {arrow}{label} n{edge.target}")
    for index in _initial(drawing):
        lines += (f'start{index}((" ")) --> n{index}', f"style start{index} fill:{INK},stroke:{INK}")
    lines += (f"n{upper} ~~~ n{lower}" for upper, lower in _stacked(drawing))
    if drawing.notes:
        lines += (f'notes["{_mermaid_text(drawing.notes)}"]', "style notes fill:none,stroke:none")
    if drawing.legend:
        entries = (f"<b>{_mermaid_text([a])}</b>: {_mermaid_text(_wrapped(b))}" for a, b in drawing.legend)
        lines.append(f'legend["{"<br>".join(entries)}"]')
        lines.append(f"style legend fill:{PLAIN[0]},stroke:{PLAIN[1]},color:{INK},text-align:left")
    if grid := drawing.grid:
        rows = (
            f"{name.rjust(4, chr(0xA0))} {' '.join('■' if cell else '·' for cell in row)}"
            for name, row in zip(grid.names, grid.cells, strict=True)
        )
        lines.append(f'grid["{_mermaid_text([grid.caption, *rows])}"]')
        lines.append("style grid fill:none,stroke:none,font-family:monospace")
    for index, node in enumerate(drawing.nodes):
        fill, outline = node.colours
        lines.append(f"style n{index} fill:{fill},stroke:{outline},color:{INK}")
    for index, edge in enumerate(drawing.lines):
        width = 3 if edge.change else 1.5
        lines.append(f"linkStyle {index} stroke:{drawing.colour_of(edge)},stroke-width:{width}px;")
    # Mermaid would otherwise wrap labels at 200 pixels.
    settings = '%%{init: {"flowchart": {"wrappingWidth": 2000, "rankSpacing": 65}}}%%'
    return "\n    ".join([f"{settings}\nflowchart TB", *lines]) + "\n"


def to_dot(drawing: Drawing) -> str:
    font = f'fontname="Helvetica", fontcolor="{INK}"'
    lines = [
        f"graph [{font}, fontsize=12, label=<{_dot_caption(drawing)}>, pad=0.25, nodesep=0.45, ranksep=0.4]",
        *(["pack=24 packmode=array_i2"] if drawing.grid else []),  # The grid goes beside the rest.
        f'node [{font}, fontsize=13, shape=box, style="rounded,filled", margin="0.2,0.1"]',
        f'edge [{font}, fontsize=11, color="{PLAIN[1]}", arrowsize=0.8]',
        *(
            f"n{index} [{_dot_node(node, drawing.details_of(index))}]"
            for index, node in enumerate(drawing.nodes)
        ),
    ]
    for index in _initial(drawing):
        lines.append(f'start{index} [shape=point, width=0.16, color="{INK}"]')
        lines.append(f'start{index} -> n{index} [color="{INK}", weight=10]')
    lines += (f"n{edge.source} -> n{edge.target} [{_dot_edge(drawing, edge)}]" for edge in drawing.lines)
    lines += (f"n{upper} -> n{lower} [style=invis]" for upper, lower in _stacked(drawing))
    if drawing.grid:
        lines.append(f'grid [shape=plain, style="", fontsize=11, label=<{_dot_grid(drawing.grid)}>]')
    return "\n    ".join(["digraph {", *lines]) + "\n}\n"


def to_svg(drawing: Drawing) -> str:
    try:
        done = subprocess.run(
            ["dot", "-Tsvg"],
            input=to_dot(drawing),
            capture_output=True,
            encoding="utf-8",
            timeout=_LAYOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise InvalidInputError(
            f"Graphviz found no layout in {_LAYOUT_SECONDS} s; try DOT or Mermaid"
        ) from None
    except FileNotFoundError:
        raise InvalidInputError("SVG needs Graphviz's `dot` on PATH; Mermaid and DOT need nothing") from None
    if done.returncode:
        raise InvalidInputError(f"Graphviz could not draw this: {' '.join(done.stderr.split()):.200}")
    return done.stdout


def _initial(drawing: Drawing) -> list[int]:
    return [index for index, node in enumerate(drawing.nodes) if node.initial]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(text, _LEGEND_COLUMNS, break_on_hyphens=False)


def _stacked(drawing: Drawing) -> Iterator[tuple[int, int]]:
    """Yield invisible edges that fold a drawing with no edges of its own into rows."""
    count = 0 if drawing.edges else len(drawing.nodes)
    return ((index - _BOXES_PER_ROW, index) for index in range(_BOXES_PER_ROW, count))


def _mermaid_text(lines: Iterable[str]) -> str:
    """Anything that Mermaid could read as syntax, HTML or Markdown becomes a character code."""
    unsafe = r"[^\w ,:■·\[\]]|(?<![^\W_])_|_(?![^\W_])|:(?! )"
    return "<br>".join(re.sub(unsafe, lambda match: f"#{ord(match[0])};", line) for line in lines)


def _dot_line(line: str) -> str:
    return html.escape(line, quote=False).replace("\\", "\\\\")


def _dot_caption(drawing: Drawing) -> str:
    """The caption lies under the picture: the title, the notes, and the legend in a box."""

    def cell(lines: Iterable[str]) -> str:
        text = "".join(f'{_dot_line(line)}<br align="left"/>' for line in lines)
        return f'<td align="left" valign="top">{text}</td>'

    def table(settings: str, rows: Iterable[str]) -> str:
        return f"<table {settings}>" + "".join(f"\n        <tr>{row}</tr>" for row in rows) + "</table>"

    rows = [f'<td height="40" valign="bottom"><b>{_dot_line(drawing.title)}</b></td>']
    rows += (cell(_wrapped(note)) for note in drawing.notes)
    if drawing.legend:
        box = f'cellborder="0" cellspacing="0" cellpadding="3" color="{COLOURS[Phase.IDLE][1]}"'
        entries = (cell([f"{term}  "]) + cell(_wrapped(meaning)) for term, meaning in drawing.legend)
        rows.append(f"<td>{table(box, entries)}</td>")
    return table('border="0"', rows)


def _dot_edge(drawing: Drawing, edge: Edge) -> str:
    colour = drawing.colour_of(edge)
    settings = [f'color="{colour}"']
    if edge.labels:
        settings.append(f"label=< {' <br/> '.join(map(_dot_line, edge.labels))} >")
    if edge.change:
        settings += (
            f'fontcolor="{colour}"',
            "penwidth=2",
            *["style=dashed"] * (edge.change is Change.REMOVED),
        )
    return ", ".join(settings)


def _dot_node(node: Node, details: tuple[str, ...]) -> str:
    fill, outline = node.colours
    colours = f'fillcolor="{fill}", color="{outline}"'
    if node.choice:
        return (
            f'label="{node.label}", shape=diamond, style=filled, margin=0, width=0.4, height=0.4, {colours}'
        )
    label = f"<b>{_dot_line(node.text)}</b>"
    if details:
        label += "<br/>" + "".join(f'{_dot_line(line)}<br align="left"/>' for line in details)
    return f"label=<{label}>, {colours}" + (", peripheries=2" if node.final else "")


def _dot_grid(grid: Grid) -> str:
    visible, masked = COLOURS[Phase.VERIFY][1], COLOURS[Phase.IDLE][0]
    rows = [
        f'<td colspan="{1 + len(grid.names)}">{_dot_line(grid.caption)}</td>',
        "<td></td>" + "".join(f'<td width="28">{name}</td>' for name in grid.names),
    ]
    for name, row in zip(grid.names, grid.cells, strict=True):
        cells = "".join(f'<td height="28" bgcolor="{visible if cell else masked}"></td>' for cell in row)
        rows.append(f'<td align="right">{name}</td>{cells}')
    return '<table border="0">' + "".join(f"\n        <tr>{row}</tr>" for row in rows) + "</table>"
