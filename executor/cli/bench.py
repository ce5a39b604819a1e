"""`specphase bench` times an engine, and shows saved reports."""

import contextlib
import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import attrs
import typer

from executor.cli import engine_options as options
from executor.cli.prompts_file import PromptLine, located, read_prompts
from executor.cli.sampling_options import sampling_flags
from phases import InvalidInputError, SamplingParams
from phases.cli.backend_options import BackendOption
from phases.cli.shape_option import parse_shape
from phases.host.files import check_output, write_text
from phases.host.validation import whole_number

if TYPE_CHECKING:
    from executor.bench.measure import Workload
    from executor.bench.report import Report
    from executor.engine.engine import Engine

MAX_BATCH = 4096
MAX_CONTEXT = 1 << 20
MAX_REPEATS = 1000
LLAMA_CPP_DRAFT_ROOM = 64
BANDWIDTH_CONTEXTS = (512, 4000)  # `--bandwidth` runs these if nothing else is asked for.


def bench(
    prompts: Annotated[
        Path | None, typer.Option(help="A JSON Lines file of prompts and their tasks.")
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Use only the first so many prompts.")] = None,
    raw: options.RawOption = False,
    model: options.ModelOption = options.DEFAULT_MODEL,
    draft: options.DraftOption = options.DEFAULT_DRAFT,
    shape: Annotated[list[str] | None, typer.Option(help="A mode, as in generate. Repeatable.")] = None,
    plain: Annotated[bool, typer.Option(help="Run plain decoding as one of the modes.")] = True,
    single: Annotated[bool, typer.Option(help="Run the prompts one at a time.")] = True,
    batch: Annotated[list[int] | None, typer.Option(help="Run so many requests at once. Repeatable.")] = None,
    context: Annotated[list[int] | None, typer.Option(help="Prefill so many tokens. Repeatable.")] = None,
    bandwidth: Annotated[
        bool, typer.Option("--bandwidth", help="Hold forwards against the limits of memory and arithmetic.")
    ] = False,
    llama_cpp: Annotated[
        list[str] | None, typer.Option(help="A llama-server command, to take turns on the file. Repeatable.")
    ] = None,
    repeats: Annotated[int, typer.Option(help="Run everything so many times, and take medians.")] = 1,
    backend: BackendOption = "auto",
    quantize: options.QuantizeOption = "none",
    draft_quantize: options.DraftQuantizeOption = "auto",
    max_batch: options.MaxBatchOption = None,
    max_context: options.MaxContextOption = None,
    kv_tokens: options.KvTokensOption = None,
    max_tokens: Annotated[int, typer.Option(help="The most new tokens for each prompt.")] = 64,
    temperature: options.TemperatureOption = None,
    seed: Annotated[int, typer.Option(help="The seed of every request.")] = 0,
    name: Annotated[str | None, typer.Option(help="This run's name in tables and charts.")] = None,
    report: Annotated[list[Path] | None, typer.Option(help="Show a saved report too. Repeatable.")] = None,
    peer: Annotated[list[Path] | None, typer.Option(help="Show a peer's figures too. Repeatable.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw a bar chart in this SVG file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print this run's report as JSON.")] = False,
) -> None:
    """Time plain against speculative decoding, taking turns; or show saved reports."""
    from executor.bench import tables
    from executor.bench.peers import read_peer
    from executor.bench.report import PLAIN, Report, Setup, read_report, to_json

    flags = sampling_flags(max_tokens, temperature, seed)
    whole_number("--repeats", repeats, 1, MAX_REPEATS)
    batches = sorted({whole_number("--batch", size, 1, MAX_BATCH) for size in batch or ()})
    lengths = sorted({whole_number("--context", size, 1, MAX_CONTEXT) for size in context or ()})
    if bandwidth and not (prompts or lengths):
        lengths = list(BANDWIDTH_CONTEXTS)
    lines = read_prompts(prompts) if prompts else []
    lines = lines[: limit if limit is None else whole_number("--limit", limit, 1)]
    params = [line.params(flags) for line in lines]
    shapes = {"".join(text.lower().split()): parse_shape(text) for text in shape or ["auto"]}
    drafting = options.keyword(draft) is not None
    reports = [*map(read_report, report or ()), *map(read_peer, peer or ())]
    runs = bool(lengths or batches or (lines and single))
    for is_wrong, message in [
        (batches and not lines, "--batch needs --prompts"),
        (not runs and not reports, "nothing to do: give --prompts, --context, --report or --peer"),
        (
            not runs and (as_json or bandwidth or llama_cpp),
            "--json, --bandwidth and --llama-cpp need a run: give --prompts or --context",
        ),
        (llama_cpp and not Path(model).is_file(), "--llama-cpp needs a GGUF file's path as --model"),
        (not drafting and (shape or not plain), "--shape and --no-plain need a drafter, but --draft is none"),
        (chart and chart.suffix.lower() != ".svg", f"--chart takes an .svg file, not {chart}"),
    ]:
        if is_wrong:
            raise InvalidInputError(message)
    if chart:
        check_output(chart, [prompts, *(report or ()), *(peer or ())])

    if runs:
        from executor.bench.llama_cpp import check_params, parse_command
        from executor.bench.measure import Mode, Workload
        from executor.bench.process import seconds_since_start

        commands = [parse_command(command) for command in llama_cpp or ()]
        for line, own in zip(lines, params, strict=True) if commands else ():
            with located(line.where):
                check_params(own)
        drafting = drafting and bool(batches or (lines and single))  # Contexts run plain.
        # The engine's own loop keeps what it learns from one request to the next, which `auto` relies on.
        own_shape = None if "auto" in shapes else next(iter(shapes.values()))
        modes = [Mode(PLAIN)] if plain else []
        for text, parsed in shapes.items() if drafting else ():
            modes.append(Mode(text if shape else "speculative", None if parsed is own_shape else parsed))
        filler = [PromptLine(where=f"--context {n}", content=[at % 50 for at in range(n)]) for n in lengths]
        weights = options.keyword(quantize)
        engine, resolved = options.open_engine(
            model,
            draft if drafting else "none",
            backend,
            [*lines, *filler],
            raw=raw,
            shape=own_shape,
            max_batch=max(batches, default=None) if max_batch is None else max_batch,
            max_context=max_context,
            kv_tokens=kv_tokens,
            distributed=False,
            prefix_cache=False,  # Every mode must read its prompt.
            quantize=weights,
            draft_quantize=options.keyword(draft_quantize),
        )
        workload = Workload(
            modes=modes,
            params=SamplingParams(**flags),
            prompts=resolved.prompts[: len(lines)],
            prompt_params=params,
            tasks=[line.task for line in lines] if single else [],
            batches=batches,
            contexts=resolved.prompts[len(lines) :],
            repeats=repeats,
        )
        setup = Setup(
            model=model,
            prompts=prompts.name if prompts else None,
            prompt_count=len(lines),
            max_tokens=max_tokens,
            temperature=temperature or 0.0,
            threads=getattr(engine.backend, "threads", None),
            repeats=repeats,
            draft=resolved.draft or None,
            backend=engine.backend.name,
        )
        blank = Report(name=name or f"specphase {weights or ''}".strip(), setup=setup)
        with engine, contextlib.ExitStack() as servers:
            for line, ids in zip([*lines, *filler], resolved.prompts, strict=True):
                with located(line.where):
                    engine.check(ids, line.params(flags))
            blank = attrs.evolve(blank, start_up_s=seconds_since_start())
            workload = _with_llama_cpp(workload, commands, Path(model), setup.threads, servers)
            reports.insert(0, _measured(engine, workload, blank, bandwidth))

    try:
        print(to_json(reports[0]), flush=True) if as_json else tables.show(reports)
    finally:  # Either output is worth having without the other.
        if chart:
            from executor.bench.chart import chart as draw

            write_text(chart, draw(reports))


def _with_llama_cpp(
    workload: "Workload",
    commands: list[list[str]],
    file: Path,
    threads: int | None,
    servers: contextlib.ExitStack,
) -> "Workload":
    from executor.bench.llama_cpp import serving
    from executor.bench.measure import Mode

    longest = max(map(len, [*workload.prompts, *workload.contexts]))
    most_new = max(own.max_tokens or 0 for own in [workload.params, *workload.prompt_params])
    modes = list(workload.modes)
    for number, command in enumerate(commands, 1):
        name = " ".join(["llama.cpp", *command[1:]])
        name += f" ({number})" if any(mode.name == name for mode in modes) else ""
        server = serving(command, file, threads, longest + most_new + LLAMA_CPP_DRAFT_ROOM)
        modes.append(Mode(name, peer=servers.enter_context(server)))
    return attrs.evolve(workload, modes=modes)


def _measured(engine: "Engine", workload: "Workload", blank: "Report", bandwidth: bool) -> "Report":
    import rich.console
    import rich.progress

    from executor.backends.cpu import CpuBackend
    from executor.bench.limits import traffic_of, with_limits
    from executor.bench.measure import measure
    from executor.bench.process import peak_rss_mib
    from executor.bench.timing import RequestFailedError

    cpu = isinstance(engine.backend, CpuBackend)
    if bandwidth and not cpu:
        raise InvalidInputError(f"--bandwidth needs the cpu back end, not {engine.backend.name}")
    progress = functools.partial(
        rich.progress.track,
        description="Measuring",
        auto_refresh=False,  # A thread that redraws would take time from the kernels.
        console=rich.console.Console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )
    try:
        report = measure(engine, workload, blank, traffic_of(engine) if cpu else None, progress)
    except RequestFailedError as error:
        print(f"specphase: a request failed: {error}", file=sys.stderr)
        raise typer.Exit(1) from None
    # The peak is read first, since the bandwidth probe takes memory of its own.
    report = attrs.evolve(report, peak_rss_mib=peak_rss_mib())
    return with_limits(engine, report, workload.repeats) if bandwidth else report
