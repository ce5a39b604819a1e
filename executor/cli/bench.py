"""`specphase bench` times an engine, and shows saved reports."""

from pathlib import Path
from typing import Annotated

import typer

from executor.cli import engine_options as options
from executor.cli.draft_option import named_drafters
from executor.cli.questions import chosen, read_questions
from executor.cli.sampling_options import sampling_flags
from phases import InvalidInputError
from phases.cli.backend_options import BackendOption
from phases.cli.shape_option import parse_shape
from phases.host.files import check_output, write_text
from phases.host.shapes import MAX_DRAFT_TOKENS
from phases.host.validation import whole_number

DEFAULT_MAX_TOKENS = 64
MAX_BATCH = 4096
MAX_CONTEXT = 1 << 20
MAX_REPEATS = 1000
BANDWIDTH_CONTEXTS = (512, 4000)  # `--bandwidth` runs these if nothing else is asked for.


def bench(
    prompts: Annotated[
        Path | None,
        typer.Option(help="A JSON Lines file of prompts and their tasks, or Spec-Bench's questions."),
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Use only the first so many prompts.")] = None,
    per_task: Annotated[int | None, typer.Option(help="Use only the first so many of each task.")] = None,
    raw: options.RawOption = False,
    model: Annotated[
        str | None, typer.Option(help="The target, as in generate, or else the recorded one.")
    ] = None,
    draft: Annotated[
        list[str] | None, typer.Option(help="A drafter as in generate, or NAME=that. Repeatable.")
    ] = None,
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
    record: Annotated[
        Path | None, typer.Option(help="Store the target's outputs and costs in this file.")
    ] = None,
    replay: Annotated[
        Path | None, typer.Option(help="Try the drafters on a recording, with no target.")
    ] = None,
    best_tree: Annotated[
        list[int] | None, typer.Option(help="In a replay, find the best tree of so many nodes. Repeatable.")
    ] = None,
    repeats: Annotated[int, typer.Option(help="Run everything so many times, and take medians.")] = 1,
    backend: BackendOption = "auto",
    quantize: Annotated[
        str | None, typer.Option(help="The target's weights: none, int8, q4_k or int4.")
    ] = None,
    draft_quantize: options.DraftQuantizeOption = "auto",
    revision: options.RevisionOption = None,
    cache_dir: options.CacheDirOption = None,
    tokenizer: options.TokenizerOption = None,
    threads: options.ThreadsOption = None,
    max_batch: options.MaxBatchOption = None,
    max_context: options.MaxContextOption = None,
    kv_tokens: options.KvTokensOption = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(help="The most new tokens for each prompt.", show_default=str(DEFAULT_MAX_TOKENS)),
    ] = None,
    temperature: options.TemperatureOption = None,
    seed: Annotated[int | None, typer.Option(help="The seed of every request.", show_default="0")] = None,
    name: Annotated[str | None, typer.Option(help="This run's name in tables and charts.")] = None,
    report: Annotated[list[Path] | None, typer.Option(help="Show a saved report too. Repeatable.")] = None,
    peer: Annotated[list[Path] | None, typer.Option(help="Show a peer's figures too. Repeatable.")] = None,
    chart: Annotated[Path | None, typer.Option(help="Draw a bar chart in this SVG file.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write each mode's figures by task to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print this run's report as JSON.")] = False,
) -> None:
    """Time plain against speculative decoding, taking turns; or replay a recording; or show saved reports."""
    from executor.bench import tables
    from executor.bench.drafting import to_csv
    from executor.bench.peers import read_peer
    from executor.bench.report import read_reports, to_json

    flags = sampling_flags(
        DEFAULT_MAX_TOKENS if max_tokens is None else max_tokens, temperature, 0 if seed is None else seed
    )
    whole_number("--repeats", repeats, 1, MAX_REPEATS)
    batches = sorted({whole_number("--batch", size, 1, MAX_BATCH) for size in batch or ()})
    lengths = sorted({whole_number("--context", size, 1, MAX_CONTEXT) for size in context or ()})
    budgets = sorted({whole_number("--best-tree", nodes, 1, MAX_DRAFT_TOKENS) for nodes in best_tree or ()})
    for flag, count in (("--limit", limit), ("--per-task", per_task)):
        whole_number(flag, 1 if count is None else count, 1)
    if bandwidth and not (prompts or lengths):
        lengths = list(BANDWIDTH_CONTEXTS)
    lines = chosen(read_questions(prompts), limit, per_task) if prompts else []
    shapes = {"".join(text.lower().split()): parse_shape(text) for text in shape or ()}
    drafters = named_drafters(draft or [options.DEFAULT_DRAFT])
    reports = [*(own for path in report or () for own in read_reports(path)), *map(read_peer, peer or ())]
    runs = bool(lengths or batches or (lines and single) or replay)
    recorded = [prompts, record, max_tokens, temperature, seed, max_context, max_batch, kv_tokens]
    for is_wrong, message in [
        (
            replay and (any(own is not None for own in recorded) or raw),
            "--replay takes its prompts, sampling options and sizes from the recording",
        ),
        (
            replay and (batches or lengths or llama_cpp or not single),
            "--replay runs one request at a time, with no --batch, --context, --bandwidth or --llama-cpp",
        ),
        (budgets and not replay, "--best-tree needs --replay"),
        ((batches or record) and not lines, f"{'--batch' if batches else '--record'} needs --prompts"),
        (not (runs or reports or record), "nothing to do: give --prompts, --context, --report or --peer"),
        (
            not runs and (as_json or bandwidth or llama_cpp),
            "--json, --bandwidth and --llama-cpp need a run: give --prompts or --context",
        ),
        (llama_cpp and not Path(model or "").is_file(), "--llama-cpp needs a GGUF file's path as --model"),
        (
            not all(options.keyword(own) for _, own in drafters) and (shape or not plain),
            "--shape and --no-plain need a drafter, but --draft is none",
        ),
        (chart and chart.suffix.lower() != ".svg", f"--chart takes an .svg file, not {chart}"),
    ]:
        if is_wrong:
            raise InvalidInputError(message)
    outputs = [path for path in (record, csv, chart) if path]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise InvalidInputError("--record, --csv and --chart need a file each")
    for path in outputs:
        check_output(path, [prompts, replay, *(report or ()), *(peer or ())])

    own_reports = []
    if runs or record:
        from executor.cli.bench_runs import Job, run_live, run_replay

        job = Job(
            name=name,
            model=model,
            drafters=drafters,
            shapes=shapes,
            plain=plain,
            repeats=repeats,
            backend=backend,
            quantize=quantize,
            draft_quantize=draft_quantize,
            source=options.Source(revision, cache_dir, tokenizer),
            threads=threads,
            prompts=prompts,
            lines=lines,
            flags=flags,
            raw=raw,
            single=single,
            batches=batches,
            lengths=lengths,
            bandwidth=bandwidth,
            llama_cpp=llama_cpp or (),
            max_batch=max(batches, default=None) if max_batch is None else max_batch,
            max_context=max_context,
            kv_tokens=kv_tokens,
        )
        own_reports = run_replay(job, replay, limit, per_task, budgets) if replay else run_live(job, record)

    reports = [*own_reports, *reports]
    try:
        print(to_json(*own_reports), flush=True) if as_json else tables.show(reports)
    finally:  # Each output is worth having without the others.
        if csv:
            write_text(csv, to_csv(reports))
        if chart:
            from executor.bench.chart import chart as draw

            write_text(chart, draw(reports))
