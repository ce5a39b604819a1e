"""This benchmark times work that must grow linearly, and the longest pause that a constraint gives a stream.

Run it with `python -m benchmarks.scaling`.
"""

import functools
import threading
import time
from collections.abc import Callable
from typing import Annotated, Any

import attrs
import typer

from executor import Checkpoint, Engine, SamplingParams
from executor.engine.pretrained import open_pretrained
from executor.models.tokenization import Tokenizer
from phases.host.params import MAX_PREDICTION_TOKENS

CONSTRAINTS: dict[str, dict[str, Any]] = {
    "words": {"regex": r"(\w+\s?){1,20}"},
    "too many words": {"regex": r"(\w+\s?){1,200}"},
    "a look back": {"regex": r"[\w ]*[aeiou][\w ]{12}"},
    "a long fixed text": {"regex": "(a{60000}){60000}"},
    **{
        f"{count} optional fields": {
            "json_schema": {"type": "object", "properties": {f"f{n}": {} for n in range(count)}}
        }
        for count in (128, 500)
    },
}


def tiny_engine(tokenizer: Tokenizer, context: int, *, drafts: bool = False) -> Engine:
    """The model is so small, and its attention so short, that the work around the forward dominates."""
    config = {
        "model_type": "mistral",
        "sliding_window": 16,
        "vocab_size": len(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": context,
    }
    model = Checkpoint.random(config)
    return Engine(model, draft=model if drafts else None, tokenizer=tokenizer)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def generating(engine: Engine, size: int, **options: Any) -> float:
    return seconds(
        lambda: engine.generate([[1]], SamplingParams(max_tokens=size, ignore_eos=True, **options))
    )


def aborting(engine: Engine, size: int) -> float:
    """Abort the youngest first, which a search of the queue would find last."""
    requests = [engine.submit([1]) for _ in range(size)]
    engine.step()
    taken = seconds(lambda: list(map(engine.abort, reversed(requests))))
    while engine.busy:
        engine.step()
    return taken


def longest_pause(engine: Engine, options: dict[str, Any], tokens: int) -> tuple[float, str]:
    """Time the longest step while another thread checks the constraint, and then while its request runs."""
    params = SamplingParams(max_tokens=tokens, temperature=1, seed=0, **options)
    refusals: list[str] = []

    def check() -> None:
        try:
            engine.check([1], params)
        except ValueError as error:
            refusals.append(str(error))

    checking, pauses = threading.Thread(target=check), [0.0]
    stream = engine.submit([1], SamplingParams(max_tokens=None, ignore_eos=True, speculate=False))
    checking.start()
    while checking.is_alive():
        pauses.append(seconds(engine.step))
    engine.abort(stream)
    if not refusals:
        engine.submit([1], params)
    while engine.busy:
        pauses.append(seconds(engine.step))
    return max(pauses), "refused" if refusals else "accepted"


def main(
    model: Annotated[
        str, typer.Option(help="Only its tokenizer is used.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    size: Annotated[int, typer.Option(help="The smaller size. The larger is ten times this.")] = 1000,
) -> None:
    tokenizer = open_pretrained(model, None)[2]
    assert tokenizer is not None
    with tiny_engine(tokenizer, 10 * size + 1) as engine:
        cases: dict[str, Callable[[int], float]] = {
            "plain tokens": functools.partial(generating, engine),
            "aborts": functools.partial(aborting, engine),
            "penalties": functools.partial(generating, engine, repetition_penalty=1.1, frequency_penalty=0.1),
            "tokens without text": functools.partial(
                generating, engine, logit_bias={tokenizer.eos_token_id: 100}
            ),
        }
        for name, case in cases.items():
            small, large = case(size), case(10 * size)
            print(f"{name}: {small:.3f} s for {size}, and {large / small:.1f} times that for {10 * size}")
        largest = SamplingParams(prediction=[1] * MAX_PREDICTION_TOKENS)
        checks = seconds(lambda: [engine.check([1], attrs.evolve(largest, seed=n)) for n in range(16)])
        print(f"checking the largest prediction for 16 choices: {checks:.3f} s")
    with tiny_engine(tokenizer, 4096, drafts=True) as engine:
        engine.constraints.prepare()
        for name, options in CONSTRAINTS.items():
            pause, verdict = longest_pause(engine, options, max(1, size // 4))
            print(f"{name}: {verdict}; the longest step took {pause:.3f} s")


if __name__ == "__main__":
    typer.run(main)
