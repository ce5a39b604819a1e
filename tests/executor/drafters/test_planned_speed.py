"""The planner against fixed chains, with the real lookup and ensemble, on a simulated clock."""

from unittest import mock

import pytest

from executor import LookupDrafter
from phases import Phase, planner
from tests.executor.drafters.replay import (
    DENSE,
    EDITS,
    EXPERTS,
    QUESTIONS,
    Assistant,
    Block,
    Head,
    Network,
    ReplayMachine,
    Slow,
)


def against_chains(costs, members, names, depths):
    best = max(ReplayMachine(costs, members(), depth).speed_up(names) for depth in depths)
    return ReplayMachine(costs, members()).speed_up(names) / best


def test_with_experts_lookup_keeps_up_with_the_best_chain_on_edits():
    assert against_chains(EXPERTS, lambda: [LookupDrafter()], EDITS, (7, 10)) >= 0.95


def test_with_experts_misses_cost_little_and_do_not_stop_the_next_copy():
    machine = ReplayMachine(EXPERTS, [LookupDrafter()])
    assert machine.speed_up(QUESTIONS) >= 0.97
    assert machine.speed_up(["rename"]) >= 0.85 * ReplayMachine(EXPERTS, [LookupDrafter()], 15).speed_up(
        ["rename"]
    )


@pytest.mark.parametrize(("kind", "depth"), [(Head, 2), (Block, 5), (Assistant, 2)])
@pytest.mark.slow
def test_each_kind_keeps_up_with_its_best_chain(kind, depth):
    assert against_chains(DENSE, lambda: [kind(0.8)], QUESTIONS, [depth]) >= 0.92


@pytest.mark.parametrize("kind", [Head, Block, Assistant, Slow])
def test_each_kinds_cost_is_learnt(kind):
    machine = ReplayMachine(DENSE, [drafter := kind(0.95)])
    machine.speed_up(["explain"])
    costs = machine.loop.scheduler.costs
    usual = 150 if kind is Slow else sum(drafter.draft_costs(5))
    assert 1000 * costs.drafting([5]) / costs.pace == pytest.approx(usual, rel=0.3)


@pytest.mark.parametrize("kind", [Block, Assistant])
def test_a_useless_drafter_keeps_the_plain_rate(kind):
    assert ReplayMachine(DENSE, [kind(0.0)]).speed_up(QUESTIONS) >= 0.96


def test_a_head_that_runs_anyway_has_its_first_token_verified_more_readily():
    """Verifying it adds an eighth to a plain decode. Running the head adds a third, but is not saved."""
    machine = ReplayMachine(DENSE, [Head(0.25)])
    machine.loop.observers.append((steps := []).append)
    machine.speed_up(["explain"])
    phases = [step.plan.phase for step in steps]
    assert phases.count(Phase.VERIFY) > phases.count(Phase.DECODE)


def test_in_a_list_lookup_is_not_charged_for_the_networks_forwards():
    machine = ReplayMachine(DENSE, [LookupDrafter(), Network(0.7)])
    with mock.patch.object(planner, "choose", wraps=planner.choose) as asked:
        assert machine.speed_up(["json"]) > 1.3
    assert {call.args[0][0].is_free for call in asked.call_args_list} == {False, True}
    costs = machine.loop.scheduler.costs.hopeful
    paid, free = (
        planner.choose({0: planner.Candidate(0.9, 9, is_free=own)}, 1, costs) for own in (False, True)
    )
    assert free.tokens_per_second > 1.05 * paid.tokens_per_second


def test_a_dear_head_does_not_keep_lookup_from_being_asked():
    alone = ReplayMachine(EXPERTS, [Head(0.0)]).speed_up(["tense", "rename"])
    assert ReplayMachine(EXPERTS, [LookupDrafter(), Head(0.0)]).speed_up(["tense", "rename"]) > 1.3 * alone
