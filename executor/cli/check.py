"""`specphase check`: prove a table, or hold a trace to the rules."""

from pathlib import Path
from typing import Annotated

import typer

from executor.cli.shape_option import parse_shape
from executor.cli.table_option import TableOption, load_table
from phases.check import Bounds, check_table
from phases.errors import InvalidInputError

_DEFAULT = Bounds()


def check(
    context: typer.Context,
    file: Annotated[Path | None, typer.Argument(help="A trace to check, in place of the machine.")] = None,
    table: TableOption = None,
    requests: Annotated[
        int, typer.Option(help="Requests in all; each may go to any rank.")
    ] = _DEFAULT.requests,
    ranks: Annotated[int, typer.Option(help="Data-parallel ranks.")] = _DEFAULT.ranks,
    shape: Annotated[str | None, typer.Option(help="The draft.", show_default="tree:[[0],[1],[0,0]]")] = None,
    prompt_tokens: Annotated[int, typer.Option(help="In each prompt.")] = _DEFAULT.prompt_tokens,
    max_tokens: Annotated[int, typer.Option(help="In each output.")] = _DEFAULT.max_tokens,
    chunk_tokens: Annotated[int, typer.Option(help="Prompt tokens in one forward.")] = _DEFAULT.chunk_tokens,
    pages: Annotated[int, typer.Option(help="In each rank's pool.")] = _DEFAULT.pages,
    page_size: Annotated[int, typer.Option(help="Tokens in a page.")] = _DEFAULT.page_size,
    drafter: Annotated[
        list[str] | None, typer.Option(help="none, lookup, model or head. Repeatable.", show_default="all")
    ] = None,
    overlap: Annotated[bool | None, typer.Option(help="Check one setting only.", show_default="both")] = None,
    prefix_cache: Annotated[bool, typer.Option(help="Check with the prefix cache too.")] = True,
    max_states: Annotated[int, typer.Option(help="Give up past this many.")] = _DEFAULT.max_states,
    priority: Annotated[bool, typer.Option(help="Require the shipped order of phases.")] = True,
    every_row: Annotated[bool, typer.Option(help="Require that every row is taken.")] = True,
    trace: Annotated[Path | None, typer.Option(help="Write a counterexample here as a trace.")] = None,
) -> None:
    """Explore the machine in every interleaving, or check a trace."""
    if file is not None:
        from phases.check.trace import check_trace

        for option in context.command.params:
            source = context.get_parameter_source(option.name or "")
            if option.name != "file" and source and source.name == "COMMANDLINE":
                raise InvalidInputError(f"{option.opts[0]} applies to the model checker, not to a trace")
        verdict = check_trace(file)
        print(verdict)
        raise typer.Exit(0 if verdict.ok else 1)

    if (draft := _DEFAULT.shape if shape is None else parse_shape(shape)) is None:
        raise InvalidInputError("the checker needs a fixed --shape, such as chain:2")
    bounds = Bounds(
        requests=requests,
        ranks=ranks,
        shape=draft,
        prompt_tokens=prompt_tokens,
        max_tokens=max_tokens,
        chunk_tokens=chunk_tokens,
        pages=pages,
        page_size=page_size,
        drafters=tuple(name.lower() for name in drafter) if drafter else _DEFAULT.drafters,
        overlap=_DEFAULT.overlap if overlap is None else (overlap,),
        prefix_cache=prefix_cache,
        max_states=max_states,
    )
    report = check_table(load_table(table), bounds, priority=priority, every_row=every_row)
    print(report)
    if trace and report.counterexample:
        try:
            with trace.open("w", encoding="utf-8") as output:
                report.counterexample.write_trace(output)
        except OSError as error:
            raise InvalidInputError(f"cannot write {trace}: {error.strerror}") from None
    raise typer.Exit(0 if report.ok else 1)
