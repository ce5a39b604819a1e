"""`python -m benchmarks.recurrent` times recurrent layers on `cpu`, with random weights shaped as Qwen3.5-2B.

A verify and its commit take turns with those of a model that has attention in every layer. With
`--llama-cpp`, prefill and plain decoding take turns with llama.cpp on the same file.
"""

import functools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks import random_qwen35
from executor import Checkpoint, Engine, SamplingParams
from executor.backends.batch import Batch
from executor.backends.cpu import CpuBackend
from executor.bench import llama_cpp
from executor.bench.figures import figures_of, ratio_of
from executor.bench.timing import Run, timed_run
from phases import Phase

PROMPT_TOKENS, NEW_TOKENS = 512, 33
ROWS = 4
CONTEXT = 64  # The verifies start here. A longer context would cost only the attention layers more.
ROUNDS, VERIFY_TURNS = 4, 12  # A turn has this many rounds.
PAGE_SIZE = 1024  # One page holds all the rounds.


def timed_rounds(backend: CpuBackend, file: Path) -> Iterator[float]:
    """Yields each round's seconds. It accepts its whole chain, so the next one has the most to replay."""
    checkpoint = Checkpoint.open(file)
    model = backend.load(checkpoint.description, checkpoint.open_weights())
    model.allocate(1, PAGE_SIZE, PAGE_SIZE, state_slots=2, kept_columns=ROWS)
    model.plan(batch := Batch(Phase.EXTEND, (CONTEXT,), (CONTEXT,), ((0,),), state_slots=(1,)))
    model.run(batch, torch.arange(CONTEXT), logit_rows=torch.tensor([0]))
    path, length = torch.arange(ROWS)[None], torch.tensor([ROWS])
    for start in range(CONTEXT, PAGE_SIZE, ROWS):
        batch = Batch(Phase.VERIFY, (ROWS,), (start + ROWS,), ((0,),), state_slots=(1,), frozen_at=(start,))
        tokens = torch.arange(start, start + ROWS)
        began = time.perf_counter()
        model.plan(batch)
        model.run(batch, tokens)
        model.commit([1], path, length)
        yield time.perf_counter() - began


def compare_verifies(backend: CpuBackend, hybrid: Path, attention_only: Path) -> None:
    models = [timed_rounds(backend, file) for file in (hybrid, attention_only)]
    _, *turns = (
        [statistics.mean(next(rounds) for _ in range(ROUNDS)) for rounds in models]
        for _ in range(1 + VERIFY_TURNS)
    )
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    ratios = [recurrent / attention for recurrent, attention in turns]
    print(
        f"a verify of {ROWS} rows with its commit: {1e3 * ours:.1f} ms, against {1e3 * theirs:.1f} with "
        f"attention; {statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"
    )


def compare_with_llama_cpp(backend: CpuBackend, file: Path, command: Sequence[str], turns: int) -> None:
    params, context = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True), 2 * PROMPT_TOKENS
    with (
        Engine.from_pretrained(file, backend=backend, max_context=context, max_batch=1) as engine,
        llama_cpp.serving(command, file, backend.threads, context) as server,
    ):
        rivals: list[Callable[[list[int]], Run]] = [
            lambda prompt: timed_run(engine, [prompt], params),
            functools.partial(server, params=params),
        ]
        # Each prompt is new, so no cache helps. The first is a short one, to warm up.
        lengths, tokens = [ROWS, *[PROMPT_TOKENS] * turns], range(engine.description.vocab_size - 1)
        prompts = (random.Random(seed).choices(tokens, k=length) for seed, length in enumerate(lengths))
        _, *runs = ([rival(prompt) for rival in rivals] for prompt in prompts)
    ours, theirs = zip(*runs, strict=True)
    for name, figure in {f"prefill of {PROMPT_TOKENS}": "prefill_tok_s", "decode": "decode_tok_s"}.items():
        own, other = (getattr(figures_of(each), figure) for each in (ours, theirs))
        ratio = ratio_of(figure, ours, theirs)
        assert ratio is not None
        print(
            f"{name}: {own:.1f} tokens/s, against llama.cpp's {other:.1f}; "
            f"{ratio.overall:.3f}x ({ratio.least:.3f} to {ratio.most:.3f})"
        )


def main(
    server: Annotated[
        str | None, typer.Option("--llama-cpp", help="The llama-server command, with any flags.")
    ] = None,
    turns: Annotated[int, typer.Option(min=1, help="The number of turns with llama.cpp.")] = 4,
    threads: Annotated[int | None, typer.Option(min=1, help="The default is one for each core.")] = None,
    tiny: Annotated[bool, typer.Option(help="Use four narrow layers, to try the benchmark out.")] = False,
) -> None:
    command, backend = llama_cpp.parse_command(server) if server else None, CpuBackend(threads)
    print(f"{backend.isa}, {backend.threads} threads")
    with tempfile.TemporaryDirectory() as folder:
        hybrid = random_qwen35.write(Path(folder, "hybrid.gguf"), tiny=tiny)
        attention_only = random_qwen35.write(Path(folder, "attention.gguf"), attention_only=True, tiny=tiny)
        compare_verifies(backend, hybrid, attention_only)
        if command:
            compare_with_llama_cpp(backend, hybrid, command, turns)


if __name__ == "__main__":
    typer.run(main)
