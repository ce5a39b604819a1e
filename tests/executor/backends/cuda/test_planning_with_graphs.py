"""The planner runs on a simulated H100, whose clock charges each forward for the graph that it fits."""

import functools
import random

import attrs
import numpy
import pytest

from executor.backends.cuda.graphs import Graphs
from executor.engine.warm_up import narrower_chains
from phases import Chain, Config, Loop, Phase, SamplingParams
from phases.contract.buckets import Buckets
from phases.estimates.costs import Costs
from phases.planner import Candidate, choose
from phases.toy import ToyExecutor, ToyModel
from tests.executor.tiny import TARGET, tiny_engine, tokens
from tests.phases.noisy_machine import SometimesRight

CHANCE, DEEPEST = 0.8, Chain(5)
# docs/performance.md has these tokens a second, plain and with `Chain(5)` at 3.8 tokens a round.
MEASURED = {1: (158, 273), 8: (1236, 2064), 64: (8695, 10053)}
# The plain rates give the first three points. The rates of `Chain(5)` give the drafter's share and 384 rows.
ROWS, MILLISECONDS, DRAFTER_SHARE = (1, 8, 64, 384, 3840), (6.33, 6.47, 7.36, 14.1, 87), 0.233


def seconds(phase, rows):
    share = DRAFTER_SHARE if phase in (Phase.DRAFT, Phase.DRAFT_EXTEND) else 1
    return share * float(numpy.interp(rows, ROWS, MILLISECONDS)) / 1000


def round_seconds(batch, depth):
    """An engine with a fixed chain has graphs of just that width."""
    wide = sum(seconds(phase, batch * (1 + depth)) for phase in (Phase.VERIFY, Phase.DRAFT_EXTEND))
    return wide + (depth - 1) * seconds(Phase.DRAFT, batch)


def expected_tokens(depth):
    return sum(CHANCE**level for level in range(1 + depth))


def best_fixed_chain(batch):
    return max(batch * expected_tokens(depth) / round_seconds(batch, depth) for depth in range(1, 9))


def captured(max_batch, narrower=True):
    graphs = Graphs()
    with graphs.capturing(DEEPEST, max_batch, narrower_chains(DEEPEST) if narrower else ()):
        return graphs.buckets


class SimulatedGpu(ToyExecutor):
    now, graphs, told = 0.0, Buckets(), Buckets()

    def buckets(self):
        return self.graphs

    @functools.cached_property
    def capabilities(self):
        return attrs.evolve(super().capabilities, buckets=self.told)

    def launch(self, plan):
        job = super().launch(plan)
        self.now += sum(seconds(plan.phase, sum(forward.ran.rows)) for forward in job.report.forwards)
        return job


def planned_rate(batch, graphs, told, rounds):
    """A round counts with the tokens that its drafts give on average, so luck shows only in the choices."""
    config = Config(
        max_context=2048, pages=128 * batch, max_batch=batch, chunk_tokens=2048, shape=DEEPEST, adapt=True,
        overlap=True, mixed=False, prefix_cache=False,
    )  # fmt: skip
    gpu, steps = SimulatedGpu(config, SometimesRight(chance=CHANCE), ToyModel()), []
    gpu.graphs, gpu.told = graphs, told
    loop = Loop(gpu, config, clock=lambda: gpu.now, observers=[steps.append])
    for seed in range(batch):
        prompt = random.Random(seed).choices(range(1, 12), k=8)
        loop.submit(prompt, SamplingParams(max_tokens=None, ignore_eos=True))

    def run(count):
        steps.clear()
        while sum(step.plan.phase in (Phase.DECODE, Phase.VERIFY) for step in steps) < count:
            loop.step()

    run(5)
    run(rounds)
    forwards = [(step.plan.phase, forward) for step in steps for forward in step.outcome.report.forwards]
    plans = [step.plan for step in steps if step.plan.phase in (Phase.DECODE, Phase.VERIFY)]
    made = sum(expected_tokens(entry.rows - 1) for plan in plans for entry in plan.entries)
    return made / sum(seconds(phase, sum(forward.ran.rows)) for phase, forward in forwards)


@pytest.mark.parametrize("batch", MEASURED)
def test_the_clock_gives_the_measured_speeds(batch):
    simulated = batch / seconds(Phase.DECODE, batch), 3.8 * batch / round_seconds(batch, 5)
    assert simulated == pytest.approx(MEASURED[batch], rel=0.015)


@pytest.mark.parametrize(("batch", "rounds"), [(1, 150), (8, 40), (64, 8)])
@pytest.mark.slow
def test_only_a_planner_that_knows_the_graphs_keeps_up_with_the_best_fixed_chain(batch, rounds):
    best = best_fixed_chain(batch)
    knowing = planned_rate(batch, captured(64), captured(64), rounds) / best
    by_rows = planned_rate(batch, captured(64, narrower=False), Buckets(), rounds) / best
    assert knowing >= 0.97
    # One request's filler costs next to nothing, so there is little to lose.
    assert by_rows < (0.99 if batch == 1 else 0.95)


def test_a_graph_wider_than_any_measured_is_tried():
    """After a long run of plain decoding, nothing else is remembered."""
    costs = Costs(buckets=captured(64))
    for _ in range(10):
        costs = costs.after("target", 64, seconds(Phase.DECODE, 64))
    candidates = dict.fromkeys(range(64), Candidate(0.6, 2))
    assert choose(candidates, 64, costs.hopeful).depths == dict.fromkeys(range(64), 2)


@pytest.mark.slow
def test_the_planner_is_told_of_the_graphs_that_warm_up_captured():
    engine = tiny_engine("cuda", draft=TARGET, shape=None, max_batch=1)
    assert engine.loop.scheduler.costs.buckets == captured(1)
    engine.loop.observers.append((steps := []).append)
    for depth in (1, 2, 3):
        with engine.with_shape(Chain(depth)):
            tokens(engine.generate([[depth] * 8], SamplingParams(max_tokens=2 + depth)))
    verifies = (step.outcome.report.forwards[0] for step in steps if step.plan.phase == Phase.VERIFY)
    assert [forward.ran.rows for forward in verifies] == [(2,), (3,), (6,)]
    assert engine.backend.eager == {Phase.EXTEND: 3, Phase.DRAFT_EXTEND: 3}  # The prompts, for each model.
