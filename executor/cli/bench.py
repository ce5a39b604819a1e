"""`specphase bench`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from executor.cli import engine_options as options
from executor.cli.prompts_file import read_prompts
from executor.cli.shape_option import ShapeOption, parse_shape
from phases import SamplingParams
from phases.validation import whole_number


def bench(
    prompts: Annotated[Path, typer.Option(help="A JSON Lines file of prompts, each with an optional task.")],
    raw: options.RawOption = False,
    model: options.ModelOption = options.DEFAULT_MODEL,
    draft: options.DraftOption = options.DEFAULT_DRAFT,
    shape: ShapeOption = "auto",
    backend: options.BackendOption = "auto",
    quantize: options.QuantizeOption = "none",
    draft_quantize: options.DraftQuantizeOption = "auto",
    max_tokens: options.MaxTokensOption = 64,
    temperature: options.TemperatureOption = 0.0,
    seed: Annotated[int, typer.Option(help="The seed of every request.")] = 0,
    limit: Annotated[int | None, typer.Option(help="Use only the first so many prompts.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Time plain against speculative decoding, one request at a time, taking turns."""
    params = SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)
    lines = read_prompts(prompts)[: limit if limit is None else whole_number("--limit", limit, 1)]
    engine, encoded = options.open_engine(
        model,
        draft,
        backend,
        lines,
        raw=raw,
        shape=parse_shape(shape),
        quantize=options.keyword(quantize),
        draft_quantize=options.keyword(draft_quantize),
    )
    from executor.bench import measure, show

    with engine:
        report = measure(engine, encoded, [line.task for line in lines], params)
    print(json.dumps(report)) if as_json else show(report)
