"""`specphase generate` answers one prompt, or a file of them."""

import contextlib
import functools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import attrs
import typer

from executor.cli import engine_options as options
from executor.cli import sampling_options as sampling
from executor.cli.prompts_file import PromptLine, located, read_prompts, sampling_params
from executor.cli.standard_input import STDIN, has_unread_input, prompt_from
from executor.cli.terminal import note, show_text, summary
from executor.ranks.place import DEFAULT_TIMEOUT, Place
from phases import Config, Event, InvalidInputError, Result
from phases.cli.backend_options import BackendOption, KernelsOption, kernel_names
from phases.cli.shape_option import ShapeOption, parse_shape
from phases.cli.trace_option import check_trace_output
from phases.host.files import replacing

if TYPE_CHECKING:
    from executor.engine.engine import Engine


def generate(
    prompt: Annotated[
        list[str] | None,
        typer.Argument(help="Read from standard input if left out. A - beside it adds standard input."),
    ] = None,
    prompts: Annotated[Path | None, typer.Option(help="A JSON Lines file of prompts.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="Write each result to this file as it ends. Run again, it goes on.")
    ] = None,
    raw: options.RawOption = False,
    model: options.ModelOption = options.DEFAULT_MODEL,
    draft: options.DraftOption = options.DEFAULT_DRAFT,
    shape: ShapeOption = "auto",
    backend: BackendOption = "auto",
    quantize: options.QuantizeOption = "none",
    draft_quantize: options.DraftQuantizeOption = "auto",
    revision: options.RevisionOption = None,
    cache_dir: options.CacheDirOption = None,
    tokenizer: options.TokenizerOption = None,
    threads: options.ThreadsOption = None,
    kernels: KernelsOption = None,
    rank_timeout: options.RankTimeoutOption = DEFAULT_TIMEOUT,
    tensor_parallel: options.TensorParallelOption = None,
    max_batch: options.MaxBatchOption = None,
    max_context: options.MaxContextOption = None,
    kv_tokens: options.KvTokensOption = None,
    system: sampling.System = None,
    max_tokens: sampling.MaxTokens = None,
    min_tokens: sampling.MinTokens = None,
    temperature: sampling.Temperature = None,
    top_p: sampling.TopP = None,
    top_k: sampling.TopK = None,
    min_p: sampling.MinP = None,
    repetition_penalty: sampling.RepetitionPenalty = None,
    frequency_penalty: sampling.FrequencyPenalty = None,
    presence_penalty: sampling.PresencePenalty = None,
    seed: sampling.Seed = None,
    stop: sampling.Stop = None,
    ignore_eos: sampling.IgnoreEos = False,
    json_schema: sampling.JsonSchema = None,
    regex: sampling.Regex = None,
    logprobs: sampling.Logprobs = None,
    trace: Annotated[Path | None, typer.Option(help="Write a trace of every step to this file.")] = None,
    trace_tokens: Annotated[
        bool, typer.Option("--trace-tokens", help="Put the prompts, drafts and answers in the trace too.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one result per line.")] = False,
) -> None:
    """Generate text. In a terminal, tokens that came from a draft are green.

    Decoding is greedy unless you give a temperature, or a filter such as --top-p.

    Under torchrun, rank 0 reads the prompts, shares them out and prints the results. With --tensor-parallel
    all ranks run all of them.
    """
    if trace_tokens and not trace:
        raise InvalidInputError("--trace-tokens needs --trace FILE")
    if system and raw:
        raise InvalidInputError("--system needs the chat template, which --raw leaves out")
    flags = sampling.sampling_flags(
        max_tokens, temperature, seed, top_p=top_p, top_k=top_k, min_p=min_p, stop=stop,
        repetition_penalty=repetition_penalty, frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty, min_tokens=min_tokens, ignore_eos=ignore_eos or None,
        json_schema=json_schema, regex=regex, logprobs=logprobs,
    )  # fmt: skip
    draft_shape, place = parse_shape(shape), Place.from_environment()
    if output and not prompts:
        raise InvalidInputError("--output needs --prompts FILE")
    if output and place.ranks > 1:
        raise InvalidInputError("--output needs a single process: under torchrun, use --json")
    if prompts and prompt and place.rank == 0:
        raise InvalidInputError("give a prompt or --prompts, not both")
    given = _prompt_lines(prompt or [], prompts) if place.rank == 0 and not output else []
    lines = [line.with_default_system(system) for line in given]
    params = [line.params(flags) for line in lines]
    if trace and place.ranks > 1:
        trace = trace.parent / f"{trace.stem}.rank{place.rank}{trace.suffix}"
    if trace:
        check_trace_output(trace)
    source = options.Source(revision, cache_dir, tokenizer)
    open_engine = functools.partial(
        options.open_engine,
        model,
        draft,
        backend,
        lines,
        raw=raw,
        source=source,
        threads=threads,
        shape=draft_shape,
        quantize=options.keyword(quantize),
        draft_quantize=options.keyword(draft_quantize),
        kernels=kernel_names(kernels),
        rank_timeout=rank_timeout,
        tensor_parallel=tensor_parallel,
        max_batch=max_batch,
        max_context=max_context,
        kv_tokens=kv_tokens,
    )
    if prompts and output:
        from executor.cli.job import BatchJob

        if trace and trace.resolve() == output.resolve():
            raise InvalidInputError("--trace and --output need a file each")
        settings = source.fingerprints(model) | {
            "quantize": options.keyword(quantize),
            "max_context": max_context,
        }
        job = BatchJob(
            prompts=prompts, output=output, flags=flags, system=system, raw=raw, engine_settings=settings
        )
        with job.checked() as remaining:
            if remaining is None:
                return
            engine, _ = open_engine()
            with engine, _tracing(engine, trace, trace_tokens):
                is_complete = remaining.answer(engine)
        raise typer.Exit(0 if is_complete else 1)
    engine, resolved = open_engine()
    config = engine.loop.scheduler.config
    ignores_input = place.rank == 0 and bool(prompts or (prompt and STDIN not in prompt))
    with contextlib.ExitStack() as tracing:
        with engine:
            for line, ids, own in zip(lines, resolved.prompts, params, strict=True):
                with located(line.where):
                    engine.check(ids, own)
            tracing.enter_context(_tracing(engine, trace, trace_tokens))
            has_said_so = ignores_input and _note_unread_input(prompts)
            results = _answer(engine, lines, resolved.prompts, flags, as_json)
        if ignores_input and not has_said_so:
            _note_unread_input(prompts)  # A slow writer may have begun by now.
        if place.rank == 0:
            _note_early_endings(lines, results, max_tokens, config)
            print(summary(results, engine.backend.name), file=sys.stderr)
        if any(result.finish_reason == "error" for result in results):
            # This spares an earlier trace. Were another rank to fail, torchrun would kill rank 0 too soon.
            raise typer.Exit(0 if place.rank else 1)


@contextlib.contextmanager
def _tracing(engine: "Engine", trace: Path | None, include_tokens: bool) -> Iterator[None]:
    if trace is None:
        yield
        return
    from phases.check.trace import TraceWriter

    with replacing(trace, keep_partial=True) as file:
        decode = engine.constraints.vocabulary
        TraceWriter(file, include_tokens=include_tokens, decode=decode, ranks=engine.ranks).attach(
            engine.loop
        )
        yield


def _prompt_lines(arguments: Sequence[str], prompts: Path | None) -> list[PromptLine]:
    if prompts is not None:
        return read_prompts(prompts)
    if not (prompt := prompt_from(arguments)).strip():
        raise InvalidInputError("the prompt is empty")
    return [PromptLine(content=prompt)]


def _answer(
    engine: "Engine",
    lines: Sequence[PromptLine],
    prompts: Sequence[list[int]],
    flags: dict[str, Any],
    as_json: bool,
) -> list[Result]:
    """Only rank 0 has the lines and prints the answers, but every rank with prompts returns all results."""
    if engine.is_follower:
        engine.follow()
        return []
    peers = engine.peers if engine.tensor_parallel == 1 else None
    requests = [(ids, line.sampling) for ids, line in zip(prompts, lines, strict=True)]
    if peers:
        peers.check_same({f"--{name.replace('_', '-')}": value for name, value in flags.items()})
        requests = peers.share(requests)[0]
        # The shares are consecutive, so that rank 0 has the first prompts and can stream them.
        start, end = (-(-len(requests) * rank // engine.ranks) for rank in (engine.rank, engine.rank + 1))
        requests = requests[start:end]
    submitted = [engine.submit(ids, sampling_params(flags | own)) for ids, own in requests]
    results: list[Result] = []
    for event in _in_order(engine, submitted):
        if engine.rank == 0:
            _show(event, len(results), lines[len(results)], as_json)
        results += [event.result] if event.result else []
    if peers is None:
        return results
    import cattrs

    shares = peers.share([attrs.asdict(result) for result in results])
    everyone = [cattrs.structure(result, Result) for share in shares for result in share]
    for index in range(len(results), len(lines)):
        text = everyone[index].text
        _show(Event(0, (), text, (False,), (text,), None, everyone[index]), index, lines[index], as_json)
    return everyone


def _in_order(engine: "Engine", requests: Sequence[int]) -> Iterator[Event]:
    """The requests run together; each one's events are held until those before it have ended."""
    held: dict[int, list[Event]] = {request: [] for request in requests}
    for request in requests:
        while request in held:
            while not held[request]:
                for event in engine.step():
                    held[event.request_id].append(event)
            events, held[request] = held[request], []
            if events[-1].result is not None:
                del held[request]
            yield from events
    if not requests:
        engine.step()  # Only a step tells of the other ranks' work.
    while engine.busy:
        engine.step()


def _show(event: Event, index: int, line: PromptLine, as_json: bool) -> None:
    if not as_json:
        show_text(event)
    if event.result is not None:
        record = {"index": index, "id": line.id, **attrs.asdict(event.result)}
        print(json.dumps(record) if as_json else "", flush=True)


def _note_unread_input(prompts: Path | None) -> bool:
    if is_unread := has_unread_input(prompts):
        advice = "--prompts /dev/stdin reads it" if prompts else "put - after the prompt to append it"
        note(f"standard input was not read: {advice}")
    return is_unread


def _note_early_endings(
    lines: Sequence[PromptLine], results: Sequence[Result], max_tokens: int | None, config: Config
) -> None:
    """Each cause gets one note, however many prompts met it."""
    places: dict[str, list[str]] = {}
    for line, result in zip(lines, results, strict=True):
        if result.finish_reason == "error":
            cause = f"the request failed: {result.error}"
        elif result.finish_reason != "length":
            continue
        elif len(result.token_ids) == line.sampling.get("max_tokens", max_tokens):
            limit = 'its "max_tokens"' if "max_tokens" in line.sampling else f"--max-tokens {max_tokens}"
            cause = f"the answer was cut by {limit}"
        elif config.kv_tokens < config.max_context:
            cause = f"the answer was cut when the KV pool of {config.kv_tokens} tokens was full (--kv-tokens)"
        else:
            cause = f"the answer was cut at the end of the context of {config.max_context} tokens"
        places.setdefault(cause, []).append(line.where)
    for cause, (first, *others) in places.items():
        where = f"{first} and {len(others)} more" if others else first
        note(f"{where}: {cause}" if where else cause)
