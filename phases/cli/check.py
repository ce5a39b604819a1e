"""`specphase check` proves a machine, holds traces to the rules, or shows a model's kernels."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from phases.check import Bounds, check_machine, check_table, read_machine
from phases.check.conversion import runnable
from phases.cli.backend_options import BackendOption, KernelsOption, kernel_names
from phases.cli.flags import naming_flags
from phases.cli.shape_option import parse_shape
from phases.cli.table_option import TableOption, is_machine_file, load_machine
from phases.cli.trace_option import check_counterexample_output
from phases.errors import InvalidInputError
from phases.host.files import replacing
from phases.host.validation import whole_number

_DEFAULT = Bounds()
_FOR_A_MODEL = ("model", "backend", "gpu", "kernels")


def check(
    context: typer.Context,
    files: Annotated[
        list[Path] | None,
        typer.Argument(help="Machine files, named .toml; or else a trace, or one for each rank."),
    ] = None,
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
        list[str] | None,
        typer.Option(help="none, lookup, model, head or block. Repeatable.", show_default="all but block"),
    ] = None,
    overlap: Annotated[bool | None, typer.Option(help="Check one setting only.", show_default="both")] = None,
    mixed: Annotated[bool, typer.Option(help="Check with mixed chunks too.")] = True,
    prefix_cache: Annotated[bool, typer.Option(help="Check with the prefix cache too.")] = True,
    hybrid: Annotated[bool, typer.Option(help="Check with a recurrent state and a window too.")] = True,
    tensor_parallel: Annotated[bool, typer.Option(help="Check two ranks with the same rows too.")] = False,
    max_states: Annotated[int, typer.Option(help="Give up past this many.")] = _DEFAULT.max_states,
    priority: Annotated[bool, typer.Option(help="Require the shipped order of phases.")] = True,
    every_row: Annotated[bool, typer.Option(help="Require that every row is taken.")] = True,
    trace: Annotated[Path | None, typer.Option(help="Write a counterexample to this new file.")] = None,
    model: Annotated[str | None, typer.Option(help="Print the kernels that this model would run.")] = None,
    backend: BackendOption = "auto",
    gpu: Annotated[str | None, typer.Option(help="With --model: a compute capability, such as 10.0.")] = None,
    kernels: KernelsOption = None,
) -> None:
    """Explore the machine in every interleaving, check machine files or traces, or show a model's kernels."""
    given = {
        option.name or "": option.opts[0]
        for option in context.command.params
        if (source := context.get_parameter_source(option.name or "")) and source.name == "COMMANDLINE"
    }
    given.pop("files", None)
    if files and any(map(is_machine_file, files)):
        if not all(map(is_machine_file, files)):
            raise InvalidInputError("to hold a trace to a machine file, name the machine with --table")
        _refuse(given, "a machine file")
        verdicts = [check_machine(machine) for machine in [read_machine(path) for path in files]]
        print(*verdicts, sep="\n\n")
        raise typer.Exit(0 if all(verdict.ok for verdict in verdicts) else 1)
    if files:
        from phases.check.trace import check_trace

        given.pop("table", None)
        _refuse(given, "a trace")
        verdict = check_trace(*files, table=None if table is None else load_machine(table))
        print(verdict)
        raise typer.Exit(0 if verdict.ok else 1)
    if model is not None:
        _refuse(
            {name: flag for name, flag in given.items() if name not in (*_FOR_A_MODEL, "ranks")}, "--model"
        )
        describe_kernels = context.obj  # The executor supplies this, since reading a model needs torch.
        count = whole_number("--ranks", ranks, 1) if "ranks" in given else 1
        with naming_flags(_FOR_A_MODEL):
            print(describe_kernels(model, backend.strip().lower(), gpu, kernel_names(kernels), count))
        return
    _refuse({name: flag for name, flag in given.items() if name in _FOR_A_MODEL}, "the model checker")

    if (draft := _DEFAULT.shape if shape is None else parse_shape(shape)) is None:
        raise InvalidInputError("the checker needs a fixed --shape, such as chain:2")
    if trace:
        check_counterexample_output(trace)
    checked = load_machine(table)
    runnable(checked)  # Its refusal names facts, which must not be spelt as flags.
    gc.set_threshold(100_000)  # Nearly every state lives on, so collecting often would find nothing.
    with naming_flags(context.params):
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
            mixed=mixed,
            prefix_cache=prefix_cache,
            max_states=max_states,
            hybrid=hybrid,
            tensor_parallel=tensor_parallel,
        )
        report = check_table(checked, bounds, priority=priority, every_row=every_row)
    try:
        print(report)
    finally:  # Either output is worth having without the other.
        if trace and report.counterexample:
            with replacing(trace) as output:
                report.counterexample.write_trace(output)
    if trace and not report.counterexample:
        print(f"There is no counterexample, so {trace} was not written.")
    raise typer.Exit(0 if report.ok else 1)


def _refuse(given: dict[str, str], subject: str) -> None:
    for name, flag in given.items():
        owner = "--model" if name in _FOR_A_MODEL else "the model checker"
        raise InvalidInputError(f"{flag} applies to {owner}, not to {subject}")
