import itertools
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from phases import Chain, Config, DynamicTree, InvalidInputError, Loop, Phase, SamplingParams, planner
from phases.estimates.acceptance import calibrated
from phases.estimates.costs import Costs
from phases.planner import MARGIN, Candidate, choose, prices
from phases.toy import Aim, ModelDrafter, ToyExecutor, ToyModel


def target_seconds(rows):
    """Bound by memory up to 8 rows, and by arithmetic after that."""
    return max(1.0, rows / 8) + rows / 100


def measured(counts=(*range(1, 17), 32, 64, 128, 256)):
    costs = Costs()
    for rows in counts:
        costs = costs.after("target", rows, target_seconds(rows))
        costs = costs.after("drafter", rows, target_seconds(rows) / 20)
    return costs


COSTS = measured()


def rate(candidates, depths):
    tokens = sum(
        sum(candidate.chance**d for d in range(depth + 1))
        for candidate, depth in zip(candidates, depths, strict=True)
    )
    levels = [sum(depth > level for depth in depths) for level in range(max(depths))]
    return tokens / (COSTS.target(len(candidates) + sum(depths)) + sum(map(COSTS.drafter, levels)))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.builds(Candidate, st.floats(0, 0.99), st.integers(1, 5)), min_size=1, max_size=3))
def test_the_choice_is_close_to_the_best_of_all_depths(candidates):
    chosen = choose(dict(enumerate(candidates)), len(candidates), COSTS).depths
    depths = [chosen.get(request, 0) for request in range(len(candidates))]
    assert all(depth <= candidate.max_depth for candidate, depth in zip(candidates, depths, strict=True))
    best = max(
        rate(candidates, each)
        for each in itertools.product(*(range(candidate.max_depth + 1) for candidate in candidates))
    )
    assert rate(candidates, depths) >= max(rate(candidates, [0] * len(candidates)), 0.95 * best / MARGIN)


def test_depth_falls_with_acceptance_load_and_backlog():
    def depth(chance, batch=1, **more):
        return choose(dict.fromkeys(range(batch), Candidate(chance, 12, **more)), batch, COSTS).depths.get(
            0, 0
        )

    assert depth(0.95) > depth(0.6) > depth(0.2) > depth(0.02) == 0
    assert depth(0.8) > depth(0.8, batch=4) > depth(0.8, batch=32) == 0
    assert depth(0.8, backlog=4000, remaining=10) == 0 < depth(0.8, backlog=4000 // 100, remaining=10)


def test_nothing_is_drafted_before_anything_is_measured():
    assert choose({0: Candidate(0.9, 5)}, 1, Costs()).depths == {}


def test_prices_are_seconds_at_the_rounds_rate():
    choice = choose({0: Candidate(0.8, 12)}, 1, COSTS)
    priced = prices(choice, choice.depths[0], 15, 1, COSTS)
    extra = [target_seconds(1 + nodes) - target_seconds(1) for nodes in range(1, 16)]
    assert priced.nodes == pytest.approx([choice.tokens_per_second * seconds for seconds in extra])
    assert priced.level == pytest.approx(choice.tokens_per_second * target_seconds(1) / 20)


def test_a_stall_does_not_bend_the_curve_and_old_points_are_forgotten():
    stalled = measured([1, 2, 6]).after("target", 4, 50.0)
    assert target_seconds(2) <= stalled.target(4) <= target_seconds(6)
    for _ in range(300):
        stalled = stalled.after("target", 1, 1.0)
    assert ([point.rows for point in stalled.target_points], stalled.drafter_points) == ([1], [])


@pytest.mark.parametrize("model", ["target", "drafter"])
def test_a_high_cost_stops_drafts_only_while_repeated_and_recent_forwards_bear_it_out(model):
    def drafts(costs):
        return bool(choose({0: Candidate(0.7, 1)}, 1, costs.hopeful).depths)

    rows = 2 if model == "target" else 1
    costs = Costs().after("target", 1, 1.0).after(model, rows, 10.0)
    assert drafts(costs)
    for _ in range(10):
        costs = costs.after(model, rows, 10.0)
    rounds = 0
    while not drafts(costs) and rounds < 100:
        costs, rounds = costs.after("target", 1, 1.0), rounds + 1
    assert 20 < rounds < 100


@pytest.mark.parametrize("slowness", [0.5, 2])
def test_a_change_of_bandwidth_is_no_effect_of_the_row_count(slowness):
    costs = measured([1, 4] * 8)
    for rows in [4] * 30 + [6]:
        costs = costs.after("target", rows, slowness * target_seconds(rows))
    for rows in (1, 4, 6):
        assert costs.target(rows) == pytest.approx(slowness * target_seconds(rows), rel=0.2)
    assert costs.drafter(1) == pytest.approx(slowness * target_seconds(1) / 20, rel=0.2)


def test_calibration_follows_results():
    assert calibrated(1.0, expected=4.0, accepted=0) < calibrated(1.0, 2.0, 2) == 1 < calibrated(1.0, 1.0, 4)


class Simulation:
    """The production loop on a simulated machine: its stopwatch reads what each step would cost."""

    def __init__(self, aim, batch=1, **options):
        config = Config(max_context=4096, pages=4096, max_batch=batch, **{"shape": Chain(12)} | options)
        self.executor = ToyExecutor(config, ModelDrafter(aim, True, False, None), ToyModel(), ())
        self.steps, self.batch = [], batch
        self.loop = Loop(self.executor, config, stopwatch=self._stopwatch, observers=[self.steps.append])

    def _stopwatch(self):
        number = len(self.steps)
        return lambda: lambda: self._seconds(self.steps[number]) if number < len(self.steps) else None

    @staticmethod
    def _seconds(step):
        share = 1 / 20 if step.plan.phase in (Phase.DRAFT, Phase.DRAFT_EXTEND) else 1
        return share * sum(target_seconds(sum(forward.ran.rows)) for forward in step.outcome.report.forwards)

    def run(self, tokens=100, **options):
        first = len(self.steps)
        for request in range(self.batch):
            params = SamplingParams(
                max_tokens=tokens, ignore_eos=True, temperature=1.0, seed=request, **options
            )
            self.loop.submit([1, 2, 3], params)
        results = []
        while self.loop.busy:
            results += [event.result for event in self.loop.step() if event.result]
        return sum(map(self._seconds, self.steps[first:])), results


@pytest.mark.parametrize(
    ("aim", "batch"), [(Aim.SILENT, 1), (Aim.HOSTILE, 1), (Aim.NOISY, 32), (Aim.PERFECT, 32)]
)
@pytest.mark.slow
def test_a_useless_drafter_or_a_full_machine_costs_little(aim, batch):
    tokens = 150 if batch == 1 else 20
    plain, expected = Simulation(aim, batch).run(tokens, speculate=False)
    planned, results = Simulation(aim, batch, adapt=True).run(tokens)
    assert plain / planned >= 0.95
    assert sorted(r.token_ids for r in results) == sorted(r.token_ids for r in expected)


@pytest.mark.parametrize("aim", [Aim.NOISY, Aim.PERFECT])
@pytest.mark.slow
def test_it_keeps_up_with_the_best_fixed_chain(aim):
    best = min(Simulation(aim, shape=Chain(depth)).run(300)[0] for depth in (2, 4, 7))
    assert best / Simulation(aim, adapt=True).run(300)[0] >= 0.93


def test_it_comes_back_to_a_drafter_that_gets_better():
    simulation = Simulation(Aim.SILENT, adapt=True)
    simulation.run(150)
    simulation.executor.drafter = ModelDrafter(Aim.PERFECT, True, False, None)
    assert simulation.run(150)[1][0].stats.accepted > 100


@pytest.mark.parametrize(
    ("batch", "depth"), [(1, 4), (2, 4), (3, 1), pytest.param(5, 0, marks=pytest.mark.drafts_nothing)]
)
def test_the_schedule_sets_the_depth_by_batch_size(batch, depth):
    simulation = Simulation(Aim.PERFECT, batch, draft_len_schedule={4: 1, 2: 4})
    _, results = simulation.run(11)
    assert max(step.plan.runtime_draft_len for step in simulation.steps) == depth
    rounds = 10 // (depth + 1) if depth else 0
    assert (results[0].stats.drafts, results[0].stats.accepted_by_depth) == (rounds, (rounds,) * depth)


@pytest.mark.parametrize("schedule", [{0: 1}, {1: -1}, {1: 1.5}, [1]])
def test_a_bad_schedule_is_refused(schedule):
    with pytest.raises(InvalidInputError, match="draft_len_schedule"):
        Config(max_context=8, pages=1, draft_len_schedule=schedule)


@pytest.mark.parametrize("sizes", [(0, 1, 1), (2, 0, 2), (2, 17, 2), (5, 4, 4), (2, 2, 7), (9, 9, 65)])
def test_an_impossible_dynamic_tree_is_refused(sizes):
    with pytest.raises(InvalidInputError, match="dynamic tree"):
        DynamicTree(*sizes)


def test_a_dynamic_tree_has_its_three_sizes():
    shape = DynamicTree(depth=5, top_k=4, nodes=8)
    assert (shape.max_draft_len, shape.max_total_draft_tokens, shape.scratch_slots(8)) == (5, 8, 16)


@pytest.mark.parametrize("mixed", [False, True])
def test_a_long_prompt_and_its_catch_up_keep_to_the_row_budget(mixed):
    def longest_gap(max_slowdown):
        options = {"shape": Chain(1), "chunk_tokens": 1024, "mixed": mixed, "max_slowdown": max_slowdown}
        simulation = Simulation(Aim.PERFECT, 2, **options)
        simulation.loop.submit([1] * 64, SamplingParams(max_tokens=100, ignore_eos=True, speculate=False))
        for _ in range(5):
            simulation.loop.step()
        simulation.loop.submit([2] * 700, SamplingParams(max_tokens=12, ignore_eos=True))
        gaps, results = [0.0], {}
        while simulation.loop.busy:
            events = simulation.loop.step()
            results |= {event.request_id: event.result for event in events}
            gaps[-1] += simulation._seconds(simulation.steps[-1])
            gaps += (0.0 for event in events if event.request_id == 0)
        assert results[1].stats.accepted > 0
        return max(gaps) / target_seconds(1)

    assert longest_gap(None) > 50
    # Unmixed, one gap holds both the prompt's last chunk and the first of the catch-up.
    assert 3 < longest_gap(4) < (6 if mixed else 9)


def test_the_drafts_of_others_keep_to_the_row_budget():
    def widest_verify(max_slowdown):
        simulation = Simulation(Aim.PERFECT, 5, adapt=True, max_slowdown=max_slowdown)
        # Rows are so cheap here that the planner alone would verify all that it can.
        with mock.patch(f"{__name__}.target_seconds", lambda rows: 1 + rows / 8):
            simulation.run(150)
        return max(step.plan.rows for step in simulation.steps if step.plan.phase is Phase.VERIFY)

    assert widest_verify(None) > 50
    assert 16 < widest_verify(2) < 30


def test_with_no_request_running_a_chunk_is_full():
    simulation = Simulation(Aim.PERFECT, chunk_tokens=100, max_slowdown=2)
    simulation.run(5)
    simulation.loop.submit([2] * 150, SamplingParams())
    simulation.loop.step()
    assert simulation.steps[-1].plan.rows == 100


def test_the_planner_is_asked_once_in_each_round():
    simulation = Simulation(Aim.NOISY, 2, adapt=True)
    with mock.patch.object(planner, "choose", wraps=planner.choose) as asked:
        simulation.run(60)
    rounds = sum(step.plan.phase in (Phase.DECODE, Phase.VERIFY) for step in simulation.steps)
    assert rounds / 2 < asked.call_count <= rounds < len(simulation.steps) / 2
