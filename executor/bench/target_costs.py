"""This module times the target's steps for a recording, on the production loop with drafts of every size."""

import collections
import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import attrs

from executor.bench.recording import TargetCosts, Text
from executor.bench.timing import RequestFailedError
from executor.drafters.base import Drafter, Drafts
from executor.engine.engine import Engine
from executor.runner.runner import Runner
from phases import Chain, DrafterCapabilities, DraftPlan, Loop, Phase, SamplingParams, Step
from phases.host.shapes import MAX_DRAFT_TOKENS

# Every speed-up is over the time of one row, so that comes up most often.
ROWS = (1, 2, 3, 4, 1, 5, 6, 7, 1, 8, 9, 12, 1, 16, 17, 32, 65)
PASSES = 3
_ROUNDS = (Phase.DECODE, Phase.VERIFY)
ALIKE_CONTEXTS = 256  # Texts whose lengths differ by no more than this are served by one measurement.


class _Filler(Drafter):
    """Its drafts are real text, since a mixture's cost depends on the tokens."""

    def __init__(self, tokens: Sequence[int], feature_size: int) -> None:
        self.capabilities = DrafterCapabilities(feature_size=feature_size)
        self._tokens, self._rows = itertools.cycle(tokens), itertools.cycle(ROWS)

    def propose(self, plan: DraftPlan) -> Drafts:
        return Drafts([list(itertools.islice(self._tokens, next(self._rows) - 1))])


def measure_costs(
    engine: Engine,
    texts: Sequence[Text],
    params: SamplingParams,
    clock: Callable[[], float] = time.perf_counter,
) -> TargetCosts:
    """The rounds overwrite KV, so the engine must be idle, have no prefix cache, and take any shape."""
    runner, config = engine.loop.executor, engine.loop.scheduler.config
    assert isinstance(runner, Runner)
    assert not engine.busy
    assert not config.prefix_cache
    shape = Chain(MAX_DRAFT_TOKENS)
    config = attrs.evolve(config, shape=shape, adapt=False, overlap=False, draft_len_schedule=None)
    params = attrs.evolve(params, max_tokens=None, ignore_eos=True)
    longest = max(([*text.prompt, *text.output] for text in texts), key=len)
    ends = min(len(text.prompt) for text in texts), len(longest)
    room = max(1, min(config.max_context, config.kv_tokens) - PASSES * len(ROWS) - ROWS[-1])
    contexts = ends if ends[1] - ends[0] > ALIKE_CONTEXTS else [sum(ends) // 2]

    chunks, round_s = list[Step](), {}
    for context in {min(context, room) for context in contexts}:
        steps, seconds = list[Step](), collections.defaultdict(list)
        filler = _Filler(longest, runner.target.description.feature_size)
        loop = Loop(runner.with_drafter(filler), config, clock=clock, observers=[steps.append])
        request = loop.submit(longest[:context], params)
        with engine.backend.in_use():
            while loop.busy:
                loop.step()
                if sum(step.plan.phase in _ROUNDS for step in steps) == PASSES * len(ROWS):
                    loop.abort(request)
        for step in steps:
            if step.error:
                raise RequestFailedError(step.error)
            if step.plan.phase in _ROUNDS:
                seconds[step.plan.rows].append(step.seconds)
        chunks += [step for step in steps if step.plan.phase == Phase.EXTEND]
        round_s[context] = {rows: statistics.median(seconds[rows]) for rows in sorted(seconds)}
    prefill = sum(step.seconds for step in chunks) / sum(step.plan.rows for step in chunks)
    return TargetCosts(prefill_s_per_token=prefill, round_s=round_s)
