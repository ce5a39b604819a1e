"""`specphase diagram` draws the machine, a draft tree or a trace."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from phases.cli.shape_option import parse_shape
from phases.cli.table_option import TableOption, load_table, source_of
from phases.errors import InvalidInputError
from phases.host.files import check_output, write_text, writing_to

if TYPE_CHECKING:
    from phases.diagram import Drawing


class View(StrEnum):
    PHASES = "phases"
    REQUESTS = "requests"
    BUFFERS = "buffers"
    TREE = "tree"


class Format(StrEnum):
    MERMAID = "mermaid"
    DOT = "dot"
    SVG = "svg"


class DrafterKind(StrEnum):
    NONE = "none"
    LOOKUP = "lookup"
    MODEL = "model"
    HEAD = "head"


_EXTENSIONS = {".mmd": Format.MERMAID, ".dot": Format.DOT, ".gv": Format.DOT, ".svg": Format.SVG}
# Each kind of output takes only these options.
_TAKES = {
    "a trace": {"TRACE", "--output"},
    "--all": {"--all", "--table"},
    "--view phases": {"--view", "--format", "--output", "--table", "--drafter", "--overlap", "--mixed"},
    "--view requests": {"--view", "--format", "--output"},
    "--view buffers": {"--view", "--format", "--output", "--table", "--drafter"},
    "--view tree": {"--view", "--format", "--output", "--shape"},
}


def diagram(
    traces: Annotated[
        list[Path] | None, typer.Argument(help="A trace, or one for each rank, to draw as one HTML page.")
    ] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A file, in place of stdout.")] = None,
    view: Annotated[View | None, typer.Option(case_sensitive=False, help="Default: phases.")] = None,
    form: Annotated[
        Format | None,
        typer.Option("--format", case_sensitive=False, help="Default: by the file's extension, or mermaid."),
    ] = None,
    table: TableOption = None,
    drafter: Annotated[
        DrafterKind | None,
        typer.Option(case_sensitive=False, help="Keep only what can happen with this kind of drafter."),
    ] = None,
    overlap: Annotated[bool, typer.Option("--overlap", help="With --drafter: overlap is on.")] = False,
    mixed: Annotated[bool, typer.Option("--mixed", help="With --drafter: chunks are mixed.")] = False,
    shape: Annotated[
        str | None, typer.Option(help="Draw this draft: chain:5 or tree:[[0],[1],[0,0]].")
    ] = None,
    directory: Annotated[
        Path | None, typer.Option("--all", metavar="DIR", help="Write every diagram, as in diagrams/.")
    ] = None,
) -> None:
    """Draw the phase table, the request lifecycle, buffer shapes, a draft tree or a trace."""
    options = {
        "TRACE": traces or None, "--output": output, "--view": view, "--format": form, "--table": table,
        "--drafter": drafter, "--overlap": overlap or None, "--mixed": mixed or None, "--shape": shape,
        "--all": directory,
    }  # fmt: skip
    view = view or (View.PHASES if shape is None else View.TREE)
    subject = "a trace" if traces else "--all" if directory else f"--view {view}"
    for name, value in options.items():
        if value is not None and name not in _TAKES[subject]:
            raise InvalidInputError(f"{name} does not apply to {subject}")
    if (overlap or mixed) and drafter is None:
        flag = "--overlap" if overlap else "--mixed"
        raise InvalidInputError(f"{flag} needs --drafter: the whole table covers both settings")

    if traces:
        _draw_trace(traces, output)
    elif directory:
        from phases.diagram.gallery import gallery

        for name, text in gallery(load_table(table)).items():
            _write(directory / name, text, [source_of(table)])
    else:
        from phases.diagram import to_dot, to_mermaid, to_svg

        form = form or (_EXTENSIONS.get(output.suffix.lower()) if output else Format.MERMAID)
        if form is None:
            raise InvalidInputError(f"name the file {', '.join(_EXTENSIONS)}, or give --format")
        render = {Format.MERMAID: to_mermaid, Format.DOT: to_dot, Format.SVG: to_svg}[form]
        text = render(_drawing(view, table, drafter, overlap, mixed, shape))
        if output:
            _write(output, text, [source_of(table)])
        else:
            print(text, end="")


def _drawing(
    view: View, spec: str | None, drafter: str | None, overlap: bool, mixed: bool, shape: str | None
) -> "Drawing":
    from phases.diagram import draw_buffers, draw_table, draw_tree, gallery, prune

    if view is View.REQUESTS:
        return gallery.draw_requests()
    if view is View.TREE:
        tree = gallery.EXAMPLE_TREE if shape is None else parse_shape(shape)
        if tree is None:
            raise InvalidInputError("--shape auto has no fixed tree to draw")
        return draw_tree(tree)
    table = load_table(spec)
    if view is View.PHASES:
        return (
            gallery.draw_pruned(table, drafter, overlap=overlap, mixed=mixed)
            if drafter
            else draw_table(table)
        )
    if drafter is None:
        return draw_buffers(table)
    capabilities = gallery.DRAFTERS[drafter]
    features = capabilities is not None and capabilities.needs_target_features
    return draw_buffers(
        prune(table, capabilities, mixed=True), f"Buffers with drafter {drafter}", features=features
    )


def _draw_trace(traces: list[Path], output: Path | None) -> None:
    from phases.diagram.page import trace_page

    if output is None or output.suffix.lower() not in (".html", ".htm"):
        raise InvalidInputError("a trace is drawn as a page: name it, as in -o run.html")
    _write(output, trace_page(*traces), traces)


def _write(path: Path, text: str, inputs: Sequence[Path | None]) -> None:
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    check_output(path, inputs)
    write_text(path, text)
