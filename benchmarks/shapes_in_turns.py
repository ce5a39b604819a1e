"""The planner and some fixed shapes take turns on one engine, and their decode rates are compared."""

import contextlib
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from executor import Engine, SamplingParams
from executor.bench.figures import figures_of, ratio_of
from executor.bench.timing import Run, timed_run
from phases.host.shapes import DraftShape

Runs = Mapping[DraftShape | None, Sequence[Run]]  # None stands for the planner.


def take_turns(
    engine: Engine,
    shapes: Sequence[DraftShape],
    prompts: Iterable[Sequence[int]],
    params: SamplingParams,
    deadline: float,
) -> Runs:
    """Each prompt is one turn. None begins that would end after the deadline, going by the longest so far."""
    runs: dict[DraftShape | None, list[Run]] = {shape: [] for shape in (None, *shapes)}
    order, longest = deque([*shapes, None]), 0.0
    for turn, prompt in enumerate(prompts):
        if turn and time.monotonic() + longest > deadline:
            break
        began = time.monotonic()
        for shape in order:
            with contextlib.nullcontext() if shape is None else engine.with_shape(shape):
                runs[shape].append(timed_run(engine, [prompt], params))
        order.rotate()  # Whoever goes first meets cold caches, so each has that place in turn.
        longest = max(longest, time.monotonic() - began)
    return runs


def print_rates(runs: Runs) -> None:
    rates = {shape: figures_of(own).decode_tok_s or 0.0 for shape, own in runs.items()}
    for shape, rate in rates.items():
        print(f"  {shape or 'the planner'!s:42}{rate:8.2f} tokens/s")
    best = max(filter(None, rates), key=rates.__getitem__)
    ratio = ratio_of("decode_tok_s", runs[None], runs[best])
    assert ratio is not None
    print(
        f"the planner against the best fixed shape, {best}: {ratio.overall:.3f}x "
        f"({ratio.least:.3f} to {ratio.most:.3f} in {len(runs[None])} turns)"
    )
