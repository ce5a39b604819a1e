"""`python -m benchmarks.edits` sets the planner against fixed chains, with lookup, on text that is copied.

The default model has experts, so each further row of a verify reads further weights.
"""

import time
from typing import Annotated

import typer

from benchmarks.editing_prompts import EDITS
from benchmarks.shapes_in_turns import print_rates, take_turns
from executor import Engine, SamplingParams
from phases import Chain

CHAINS = (3, 5, 7, 10, 15)


def main(
    model: str = "ibm-granite/granite-3.1-1b-a400m-instruct",
    seconds: Annotated[float, typer.Option(help="Take no turn that would end later than this.")] = 160,
    passes: Annotated[int, typer.Option(min=1, help="Go through the prompts this many times.")] = 2,
    tokens: Annotated[int, typer.Option(min=2, help="The most tokens in an answer.")] = 128,
) -> None:
    deadline = time.monotonic() + seconds
    # With no row budget, the fixed chains measure no costs for the planner.
    with Engine.from_pretrained(model, draft="lookup", backend="cpu", max_slowdown=None) as engine:
        prompts = [engine.check([{"role": "user", "content": edit}]) for edit in EDITS] * passes
        shapes, params = list(map(Chain, CHAINS)), SamplingParams(max_tokens=tokens)
        print_rates(take_turns(engine, shapes, prompts, params, deadline))


if __name__ == "__main__":
    typer.run(main)
