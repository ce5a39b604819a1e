"""`specphase diagram` draws the machine, a draft tree or a trace."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from phases.cli.shape_option import parse_shape
from phases.cli.table_option import TableOption, is_machine_file, load_machine, load_table, source_of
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
    TOML = "toml"


class DrafterKind(StrEnum):
    NONE = "none"
    LOOKUP = "lookup"
    MODEL = "model"
    HEAD = "head"


_EXTENSIONS = {
    ".mmd": Format.MERMAID,
    ".dot": Format.DOT,
    ".gv": Format.DOT,
    ".svg": Format.SVG,
    ".toml": Format.TOML,
}
# Each kind of output takes only these options.
_TAKES = {
    "a trace": {"TRACE", "--output", "--table"},
    "--against": {"--against", "--view", "--format", "--output", "--table"},
    "a machine file": {"--format", "--output", "--table"},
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
    against: Annotated[
        str | None, typer.Option(metavar="FILE.toml|MODULE:NAME", help="Mark what differs from this machine.")
    ] = None,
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
    """Draw the phase table, the request lifecycle, buffer shapes, a draft tree or a trace.

    With -o FILE.toml or --format toml, write the table as a machine file.
    """
    if files := [path for path in traces or () if is_machine_file(path)]:
        raise InvalidInputError(f"name a machine file with --table, as in --table {files[0]}")
    options = {
        "TRACE": traces or None, "--output": output, "--view": view, "--format": form, "--table": table,
        "--drafter": drafter, "--overlap": overlap or None, "--mixed": mixed or None, "--shape": shape,
        "--all": directory, "--against": against,
    }  # fmt: skip
    view = view or (View.PHASES if shape is None else View.TREE)
    subject = "a trace" if traces else "--all" if directory else f"--view {view}"
    form = form or (_EXTENSIONS.get(output.suffix.lower()) if output else Format.MERMAID)
    if subject.startswith("--view") and form is Format.TOML:
        subject = "a machine file"
    elif subject == "--view phases" and against is not None:
        subject = "--against"
    for name, value in options.items():
        if value is not None and name not in _TAKES[subject]:
            raise InvalidInputError(f"{name} does not apply to {subject}")
    if (overlap or mixed) and drafter is None:
        flag = "--overlap" if overlap else "--mixed"
        raise InvalidInputError(f"{flag} needs --drafter: the whole table covers both settings")

    if traces:
        _draw_trace(traces, output, table)
    elif directory:
        from phases.diagram.gallery import gallery

        for name, text in gallery(load_table(table)).items():
            _write(directory / name, text, [source_of(table)])
    else:
        from phases.check import export_table
        from phases.diagram import to_dot, to_mermaid, to_svg

        if form is None:
            raise InvalidInputError(f"name the file {', '.join(_EXTENSIONS)}, or give --format")
        if form is Format.TOML:
            text = export_table(load_machine(table))
        else:
            render = {Format.MERMAID: to_mermaid, Format.DOT: to_dot, Format.SVG: to_svg}[form]
            if against is None:
                text = render(_drawing(view, table, drafter, overlap, mixed, shape))
            else:
                text = render(_comparison(table, against))
        if output:
            _write(output, text, [source_of(table), source_of(against)])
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
    if drafter is None:
        return draw_table(load_machine(spec)) if view is View.PHASES else draw_buffers(load_table(spec))
    table = load_table(spec)
    if view is View.PHASES:
        return gallery.draw_pruned(table, drafter, overlap=overlap, mixed=mixed)
    capabilities = gallery.DRAFTERS[drafter]
    features = capabilities is not None and capabilities.needs_target_features
    return draw_buffers(
        prune(table, capabilities, mixed=True), f"Buffers with drafter {drafter}", features=features
    )


def _comparison(spec: str | None, against: str) -> "Drawing":
    from phases.diagram import draw_comparison

    return draw_comparison(load_machine(spec), load_machine(against), (spec or "the shipped table", against))


def _draw_trace(traces: list[Path], output: Path | None, spec: str | None) -> None:
    from phases.diagram.page import trace_page

    if output is None or output.suffix.lower() not in (".html", ".htm"):
        raise InvalidInputError("a trace is drawn as a page: name it, as in -o run.html")
    page = trace_page(*traces, table=None if spec is None else load_machine(spec))
    _write(output, page, [*traces, source_of(spec)])


def _write(path: Path, text: str, inputs: Sequence[Path | None]) -> None:
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    check_output(path, inputs)
    write_text(path, text)
