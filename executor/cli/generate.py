"""`specphase generate`."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import attrs
import typer

from executor.cli import engine_options as options
from executor.cli.prompts_file import MAX_LINE_CHARS, PromptLine, read_prompts
from executor.ranks.place import DEFAULT_TIMEOUT, Place
from phases import Event, InvalidInputError, Result, SamplingParams
from phases.cli.backend_options import BackendOption, KernelsOption, kernel_names
from phases.cli.shape_option import ShapeOption, parse_shape

if TYPE_CHECKING:
    from executor.engine.engine import Engine

# A model's text must not drive the terminal.
_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\t"), ord("\n"), ord("\r")}, "\ufffd")


def generate(
    prompt: Annotated[str | None, typer.Argument(help="Read from standard input if left out.")] = None,
    prompts: Annotated[Path | None, typer.Option(help="A JSON Lines file of prompts.")] = None,
    raw: options.RawOption = False,
    model: options.ModelOption = options.DEFAULT_MODEL,
    draft: options.DraftOption = options.DEFAULT_DRAFT,
    shape: ShapeOption = "auto",
    backend: BackendOption = "auto",
    quantize: options.QuantizeOption = "none",
    draft_quantize: options.DraftQuantizeOption = "auto",
    kernels: KernelsOption = None,
    rank_timeout: options.RankTimeoutOption = DEFAULT_TIMEOUT,
    max_tokens: options.MaxTokensOption = 256,
    temperature: options.TemperatureOption = 0.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    trace: Annotated[Path | None, typer.Option(help="Write a trace of every step to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one result per line.")] = False,
) -> None:
    """Generate text. In a terminal, tokens that came from a draft are green.

    Under torchrun, rank 0 reads the prompts, shares them out and prints the results.
    """
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)
    draft_shape, place = parse_shape(shape), Place.from_environment()
    lines = _prompt_lines(prompt, prompts) if place.rank == 0 else []
    if trace and place.ranks > 1:
        trace = trace.parent / f"{trace.stem}.rank{place.rank}{trace.suffix}"
    with contextlib.ExitStack() as stack:
        try:
            trace_file = trace and stack.enter_context(trace.open("w", encoding="utf-8"))
        except OSError as error:
            raise InvalidInputError(f"cannot write {trace}: {error.strerror}") from None
        engine, encoded = options.open_engine(
            model,
            draft,
            backend,
            lines,
            raw=raw,
            shape=draft_shape,
            quantize=options.keyword(quantize),
            draft_quantize=options.keyword(draft_quantize),
            kernels=kernel_names(kernels),
            rank_timeout=rank_timeout,
        )
        stack.enter_context(engine)
        if trace_file:
            from phases.check.trace import TraceWriter

            TraceWriter(trace_file, ranks=place.ranks).attach(engine.loop)
        if engine.peers:
            engine.peers.check_same(
                {"--max-tokens": max_tokens, "--temperature": temperature, "--seed": seed}
            )
            encoded = _share_of(engine.peers.share(encoded)[0], place)
        results = []
        for event in _in_order(engine, [engine.submit(ids, params) for ids in encoded]):
            if place.rank == 0:
                _show(event, as_json)
            results += [event.result] if event.result else []
        for result in _other_ranks_results(engine, results):
            _show(Event(0, (), result.text, (False,), (result.text,), None, result), as_json)
            results.append(result)
    if place.rank:
        return
    print(_summary(results, engine.backend.name), file=sys.stderr)
    if errors := [result.error for result in results if result.error]:
        print(f"specphase: {len(errors)} request(s) failed: {errors[0]}", file=sys.stderr)
        raise typer.Exit(1)


def _prompt_lines(prompt: str | None, prompts: Path | None) -> list[PromptLine]:
    if prompts is not None:
        if prompt is not None:
            raise InvalidInputError("give a prompt or --prompts, not both")
        return read_prompts(prompts)
    if prompt is None:
        if sys.stdin.isatty():
            raise InvalidInputError("give a prompt as an argument, on standard input or with --prompts")
        try:
            with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
                prompt = stdin.read(MAX_LINE_CHARS).removesuffix("\n")
        except UnicodeDecodeError as error:
            raise InvalidInputError(f"standard input is not UTF-8 text: {error.reason}") from None
    if not prompt.strip():
        raise InvalidInputError("the prompt is empty")
    return [PromptLine("", prompt)]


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
        engine.step()  # To hear of the other ranks' work.
    while engine.busy:
        engine.step()


def _share_of(prompts: list[list[int]], place: Place) -> list[list[int]]:
    """Consecutive ones, so that rank 0 has the first and can stream them."""
    start, end = (-(-len(prompts) * rank // place.ranks) for rank in (place.rank, place.rank + 1))
    return prompts[start:end]


def _other_ranks_results(engine: "Engine", own: Sequence[Result]) -> list[Result]:
    """In order, on rank 0 alone."""
    if engine.peers is None:
        return []
    import cattrs

    _, *others = engine.peers.share([attrs.asdict(result) for result in own] if engine.rank else [])
    return (
        [] if engine.rank else [cattrs.structure(result, Result) for results in others for result in results]
    )


def _show(event: Event, as_json: bool) -> None:
    if not as_json and not sys.stdout.isatty():
        print(event.text, end="", flush=True)
    elif not as_json:
        for piece, drafted in zip(event.pieces, event.drafted, strict=True):
            typer.secho(piece.translate(_CONTROLS), fg="green" if drafted else None, nl=False)
    if event.result is not None:
        print(json.dumps(attrs.asdict(event.result)) if as_json else "", flush=True)


def _summary(results: Sequence[Result], backend: str) -> str:
    tokens = sum(len(result.token_ids) for result in results)
    stats = [result.stats for result in results]
    parts = [f"{tokens} tokens on {backend}"]
    if seconds := sum(own.decode_seconds for own in stats):
        parts.append(
            f"{(tokens - len(results)) / seconds:.1f} tokens/s" + " per request" * (len(results) > 1)
        )
    if drafted := sum(own.drafted for own in stats):
        parts.append(f"{sum(own.accepted for own in stats) / drafted:.0%} of drafts accepted")
    if passes := sum(own.target_passes for own in stats):
        parts.append(f"{tokens / passes:.2f} tokens per target pass")
    return ", ".join(parts)
