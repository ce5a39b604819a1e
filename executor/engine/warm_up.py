"""Warm-up is ordinary requests on the ordinary loop, so it takes the same rows as real ones."""

import attrs

from phases import Chain, Config, Executor, Loop, SamplingParams, Table
from phases.contract.lockstep import Poll
from phases.host.shapes import DraftShape


def narrower_chains(shape: DraftShape) -> list[DraftShape]:
    """The planner gets graphs for shallow drafts too. Each is about half as wide as the one before."""
    depth = shape.max_draft_len // 2
    return [Chain(depth), *narrower_chains(Chain(depth))] if depth else []


def warm_up(executor: Executor, config: Config, table: Table, batch_size: int, poll: Poll | None) -> None:
    """Take `batch_size` requests through two whole rounds, with speculation and without."""
    config = attrs.evolve(config, adapt=False, max_slowdown=None, draft_len_schedule=None, prefix_cache=False)
    length = min(2 + config.shape.max_total_draft_tokens, config.max_context - 1, config.kv_tokens - 1)
    chunks = -(-batch_size * (length + 1) // config.chunk_tokens)
    for speculate in (True, False) if executor.capabilities.drafter else (False,):
        # One token over and over is something that every drafter can propose.
        params = SamplingParams(max_tokens=None, ignore_eos=True, logit_bias={0: 100}, speculate=speculate)
        loop = Loop(executor, config, table, poll=poll)
        requests = loop.submit_all([([0] * length, params)] * batch_size)
        # Each chunk may be followed by a round, which has at most four steps.
        for _ in range(4 * (chunks + 1)):
            for event in loop.step():
                if event.result and event.result.error:
                    raise RuntimeError(f"warm-up failed: {event.result.error}")
        for request in requests:
            loop.abort(request)
        while loop.busy:
            loop.step()
