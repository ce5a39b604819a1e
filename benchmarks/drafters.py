"""`python -m benchmarks.drafters KIND` times a kind of drafter on `cpu`, with random weights in real shapes.

Every forward is real. Acceptance is synthetic: after the drafter has ranked its candidates, they are replaced
by ones that are right with a set chance. It therefore shows costs and the planner, and no drafter's quality.
"""

import contextlib
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any
from unittest import mock

import torch
import typer
from torch import Tensor

from benchmarks.random_drafters import Kind, random_pair
from benchmarks.shapes_in_turns import Runs, print_rates, take_turns
from executor import Engine, SamplingParams
from executor.backends.cpu import CpuBackend
from executor.bench.timing import Run, timed_run
from executor.drafters.frontier import Frontier
from executor.sampling.rows import Uncommitted
from executor.sampling.sampler import Sampler
from phases import Chain, DynamicTree, Entry, Phase

PROMPT_TOKENS = 32
SHAPES = (Chain(1), Chain(2), Chain(3), Chain(5), DynamicTree(depth=3, top_k=2, nodes=4))
RUNNER_UP = 0.4  # Where the best candidate is wrong, the second is right this often.


class SyntheticAcceptance:
    """The turn and the position alone say which candidate is right, so all shapes get the same luck."""

    def __init__(self, text: Sequence[int], chance: float) -> None:
        self._text, self.turn = text, 0
        self._chances = [chance, RUNNER_UP * (1 - chance)]

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        real_choose, real_rank = Sampler.choose, Sampler.rank

        def choose(sampler: Sampler, logits: Tensor, *rows: Any) -> Tensor:
            real_choose(sampler, logits, *rows)
            return self._candidates(*rows) % sampler.vocab_size

        def rank(sampler: Sampler, logits: Tensor, *rows: Any) -> tuple[Tensor, Tensor]:
            real_rank(sampler, logits, *rows)
            tokens = self._candidates(*rows) % sampler.vocab_size
            chances = torch.tensor([*self._chances, *[1e-4] * tokens.shape[1]])[: tokens.shape[1]]
            return tokens, chances.log().repeat(len(tokens), 1)

        # A random confidence head would overrule the chances, so its answer is left unused.
        with (
            mock.patch.multiple(Sampler, choose=choose, rank=rank),
            mock.patch.object(Frontier, "weigh", lambda frontier, log_chances: log_chances),
        ):
            yield

    def _candidates(
        self, entries: Sequence[Entry], counts: Sequence[int], uncommitted: Uncommitted | None, width: int
    ) -> Tensor:
        (entry,), (rows,) = entries, counts
        depths = [0] * rows if uncommitted is None else uncommitted.visible.sum(1).tolist()
        candidates = []
        for position in (min(len(entry.tokens) + depth, len(self._text) - 1) for depth in depths):
            draw = random.Random(f"{self.turn} {position}").random()
            right = next((n for n, most in enumerate(itertools.accumulate(self._chances)) if draw < most), -1)
            candidates.append([self._text[position] + rank - right for rank in range(width)])
        return torch.tensor(candidates)


def print_rounds(plain: Run, runs: Runs) -> None:
    print(f"a plain decode: {1e3 * plain.round_seconds / plain.rounds:.1f} ms")
    for shape, own in runs.items():
        rounds = [1e3 * run.round_seconds / run.rounds for run in own]
        shares = [_drafting_seconds(run) / run.round_seconds for run in own]
        tokens = sum(len(run.results[0].token_ids) - 1 for run in own) / sum(run.rounds for run in own)
        print(
            f"  {shape or 'the planner'!s:42}a round of {statistics.median(rounds):.1f} ms "
            f"({min(rounds):.1f} to {max(rounds):.1f}) gives {tokens:.2f} tokens; drafting is "
            f"{statistics.median(shares):.1%} of it ({min(shares):.1%} to {max(shares):.1%})"
        )


def _drafting_seconds(run: Run) -> float:
    both = run.phase_seconds[Phase.DRAFT] + run.phase_seconds[Phase.DRAFT_EXTEND]
    return both - run.results[0].stats.drafter_prefill_seconds


def main(
    kind: Kind,
    chance: Annotated[float, typer.Option(min=0.01, max=0.99, help="The synthetic acceptance.")] = 0.8,
    seconds: Annotated[float, typer.Option(help="Take no turn that would end later than this.")] = 160,
    tokens: Annotated[int, typer.Option(min=8, help="The tokens that each shape decodes in a turn.")] = 64,
    threads: Annotated[int | None, typer.Option(min=1, help="The default is one for each core.")] = None,
    tiny: Annotated[bool, typer.Option(help="Use a few narrow layers, to try the benchmark out.")] = False,
) -> None:
    deadline, backend = time.monotonic() + seconds, CpuBackend(threads)
    print(f"{kind} on {backend.isa}, {backend.threads} threads; SYNTHETIC acceptance of {chance}")
    prompt, params = list(range(1, 1 + PROMPT_TOKENS)), SamplingParams(max_tokens=tokens, ignore_eos=True)
    sizes: dict[str, Any] = {
        "max_context": 2 * (PROMPT_TOKENS + tokens),
        "max_batch": 1,
        "max_slowdown": None,
    }
    with tempfile.TemporaryDirectory() as folder:
        target, draft, quantize = random_pair(kind, Path(folder), tiny=tiny)
        with Engine(target, draft=draft, backend=backend, quantize=quantize, **sizes) as engine:
            plain = timed_run(
                engine, [prompt], SamplingParams(max_tokens=tokens, ignore_eos=True, speculate=False)
            )
            acceptance = SyntheticAcceptance(prompt + plain.results[0].token_ids, chance)

            def prompts() -> Iterator[list[int]]:
                for acceptance.turn in itertools.count():
                    yield prompt

            with acceptance.applied():
                runs = take_turns(engine, SHAPES, prompts(), params, deadline)
    print_rounds(plain, runs)
    print_rates(runs)


if __name__ == "__main__":
    typer.run(main)
