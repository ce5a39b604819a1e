"""A drawing is rendered as Mermaid, DOT or SVG. Only SVG needs a program: Graphviz's `dot`."""

import html
import re
import subprocess
from collections.abc import Iterable, Iterator

from phases.diagram.drawing import COLOURS, INK, PLAIN, Drawing, Grid, Node
from phases.errors import InvalidInputError
from phases.machine.rows import Phase

_BOXES_PER_ROW = 3


def to_mermaid(drawing: Drawing) -> str:
    lines = [f"accTitle: {_mermaid_text([drawing.title])}"]
    for index, node in enumerate(drawing.nodes):
        opening, closing = ("{", "}") if node.choice else ("([", "])") if node.initial else ("(", ")")
        label = _mermaid_text([node.label]) or " "
        text = f"<b>{label}</b><br>{_mermaid_text(node.details)}" if node.details else label
        lines.append(f'n{index}{opening}"{text}"{closing}')
    for edge in drawing.edges:
        label = f'|"{_mermaid_text(edge.labels)}"|' if edge.labels else ""
        lines.append(f"n{edge.source} -->{label} n{edge.target}")
    lines += (f"n{upper} ~~~ n{lower}" for upper, lower in _stacked(drawing))
    if drawing.notes:
        lines += (f'notes["{_mermaid_text(drawing.notes)}"]', "style notes fill:none,stroke:none")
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
    for index, edge in enumerate(drawing.edges):
        lines.append(f"linkStyle {index} stroke:{drawing.nodes[edge.target].colours[1]},stroke-width:1.5px;")
    # Mermaid would otherwise wrap labels at 200 pixels.
    settings = '%%{init: {"flowchart": {"wrappingWidth": 2000, "rankSpacing": 65}}}%%'
    return "\n    ".join([f"{settings}\nflowchart TB", *lines]) + "\n"


def to_dot(drawing: Drawing) -> str:
    notes = "".join(f'{_dot_line(note)}<br align="left"/>' for note in drawing.notes)
    caption = f"<b>{_dot_line(drawing.title)}</b><br/>{notes}"
    font = f'fontname="Helvetica", fontcolor="{INK}"'
    lines = [
        f"graph [{font}, fontsize=12, label=<<br/> <br/>{caption}>, pad=0.25, nodesep=0.45, ranksep=0.4]",
        *(["pack=24 packmode=array_i2"] if drawing.grid else []),  # The grid goes beside the rest.
        f'node [{font}, fontsize=13, shape=box, style="rounded,filled", margin="0.2,0.1"]',
        f'edge [{font}, fontsize=11, color="{PLAIN[1]}", arrowsize=0.8]',
        *(f"n{index} [{_dot_node(node)}]" for index, node in enumerate(drawing.nodes)),
    ]
    for edge in drawing.edges:
        # An edge takes the colour of the phase that it leads to.
        colour = drawing.nodes[edge.target].colours[1]
        label = f", label=< {' <br/> '.join(map(_dot_line, edge.labels))} >" if edge.labels else ""
        lines.append(f'n{edge.source} -> n{edge.target} [color="{colour}"{label}]')
    lines += (f"n{upper} -> n{lower} [style=invis]" for upper, lower in _stacked(drawing))
    if drawing.grid:
        lines.append(f'grid [shape=plain, style="", fontsize=11, label=<{_dot_grid(drawing.grid)}>]')
    return "\n    ".join(["digraph {", *lines]) + "\n}\n"


def to_svg(drawing: Drawing) -> str:
    try:
        done = subprocess.run(["dot", "-Tsvg"], input=to_dot(drawing), capture_output=True, encoding="utf-8")
    except FileNotFoundError:
        raise InvalidInputError("SVG needs Graphviz's `dot` on PATH; Mermaid and DOT need nothing") from None
    if done.returncode:
        raise InvalidInputError(f"Graphviz could not draw this: {' '.join(done.stderr.split()):.200}")
    return done.stdout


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


def _dot_node(node: Node) -> str:
    fill, outline = node.colours
    colours = f'fillcolor="{fill}", color="{outline}"'
    if node.choice:
        return f'label="", shape=diamond, style=filled, width=0.4, height=0.4, {colours}'
    label = f"<b>{_dot_line(node.label)}</b>"
    if node.details:
        label += "<br/>" + "".join(f'{_dot_line(line)}<br align="left"/>' for line in node.details)
    return f"label=<{label}>, {colours}" + (", peripheries=2" if node.initial else "")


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
