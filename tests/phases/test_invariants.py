"""Each check gets a sound plan or outcome with one thing changed."""

import attrs
import pytest

from phases import (
    TABLE,
    Attention,
    Capabilities,
    Chain,
    Config,
    DrafterCapabilities,
    Loop,
    Phase,
    Pick,
    Proposal,
    Rule,
    RuleViolationError,
    SamplingParams,
    SeedKey,
    TokenLogprob,
    invariants,
)
from phases.contract.kernels import Kernel
from phases.toy import ModelDrafter, ToyExecutor, ToyModel


class Tampering(ToyExecutor):
    """Changes the outcome of one phase."""

    def __init__(self, config, phase, change):
        super().__init__(config, ModelDrafter(), ToyModel(ends=False), (2,))
        method = getattr(self, phase.lower())
        setattr(self, phase.lower(), lambda plan: change(method(plan)))


def run_until(phase, change=lambda outcome: outcome):
    config = Config(max_context=32, pages=8, page_size=4, shape=Chain(2))
    loop, steps = Loop(Tampering(config, phase, change), config), []
    loop.observers.append(steps.append)
    loop.submit([1, 2], SamplingParams(max_tokens=9))
    while loop.phase != phase:
        loop.step()
    return loop, steps[-1].plan


def broken_rule(check, *arguments):
    with pytest.raises(RuleViolationError) as caught:
        check(*arguments)
    return caught.value.rule


def report(**changes):
    return lambda outcome: attrs.evolve(outcome, report=attrs.evolve(outcome.report, **changes))


def forward(**changes):
    return lambda outcome: report(forwards=(attrs.evolve(outcome.report.forwards[0], **changes),))(outcome)


def picks(*replacement):
    return lambda outcome: attrs.evolve(outcome, wait=lambda: replacement)


STALE = Attention((3, 3), (4, 3), ())
OUTCOMES = {
    "no outcome": (lambda outcome: None, Rule.PHASE_TYPE),
    "no buffers": (report(buffers={}), Rule.BUFFER_SHAPE),
    "no forward": (report(forwards=()), Rule.PLAN_BEFORE_RUN),
    "nothing planned": (forward(planned=None), Rule.PLAN_BEFORE_RUN),
    "planned and run on old lengths": (forward(planned=STALE, ran=STALE), Rule.PLAN_BEFORE_RUN),
    "uncounted filler": (forward(filler_rows=0), Rule.PADDING),
    "filler on a real page": (forward(filler_pages=frozenset({1})), Rule.PADDING),
    "another phase's kernel": (forward(kernel="toy-decode"), Rule.KERNEL_PHASE),
    "an undeclared kernel": (forward(kernel="other"), Rule.KERNEL_PHASE),
    "another position's noise": (report(seed_keys=(SeedKey(0, 0, 2),)), Rule.SEED_STREAM),
    "no pick": (picks(), Rule.PADDING),
    "too long a path": (picks(Pick((1, 1, 1, 1), (0, 1, 1))), Rule.DRAFT_LEN),
    "a filler node": (picks(Pick((1, 1), (2,))), Rule.PADDING),
    "a token out of range": (picks(Pick((12,))), Rule.PADDING),
    "no token after the path": (picks(Pick((1,), (0,))), Rule.ONE_COMMIT),
    "unwanted logprobs": (picks(Pick((1,), (), (TokenLogprob(1, 0.0),))), Rule.ONE_COMMIT),
}


@pytest.mark.parametrize(("change", "rule"), OUTCOMES.values(), ids=OUTCOMES)
def test_a_wrong_verify_outcome_breaks_its_rule(change, rule):
    assert broken_rule(run_until, Phase.VERIFY, change) == rule


@pytest.mark.parametrize("counts", [{0: 3}, {0: -1}, {7: 1}])
def test_a_proposal_outside_its_budget_breaks_draft_len(counts):
    def change(outcome):
        return attrs.evolve(outcome, proposal=Proposal(counts))

    assert broken_rule(run_until, Phase.DRAFT, change) == Rule.DRAFT_LEN


@pytest.mark.parametrize(
    ("changes", "rule"),
    [({"pages": (7, 8)}, Rule.PAGE_LEDGER), ({"rows": 9}, Rule.PAGE_LEDGER), ({"rows": 3}, Rule.DRAFT_LEN)],
)
def test_a_wrong_entry_breaks_its_rule(changes, rule):
    loop, plan = run_until(Phase.DRAFT)
    invariants.check_plan(plan, loop.scheduler)
    plan = attrs.evolve(plan, entries=(attrs.evolve(plan.entries[0], **changes),))
    assert broken_rule(invariants.check_plan, plan, loop.scheduler) == rule


def test_a_lost_page_breaks_the_ledger():
    loop, plan = run_until(Phase.DRAFT)
    loop.scheduler.ledger.free.pop()
    assert broken_rule(invariants.check_plan, plan, loop.scheduler) == Rule.PAGE_LEDGER


def test_drafting_from_behind_breaks_caught_up():
    loop, plan = run_until(Phase.DRAFT)
    loop.scheduler.active[0].drafter_len -= 1
    assert broken_rule(invariants.check_plan, plan, loop.scheduler) == Rule.CAUGHT_UP


def test_start_up_needs_a_kernel_for_each_target_phase_in_the_weights_layout():
    plain = Capabilities(vocab_size=4, kernels=(Kernel("plain", frozenset({Phase.EXTEND, Phase.DECODE})),))
    invariants.check_start_up(plain, TABLE)
    for changes in ({"drafter": DrafterCapabilities()}, {"weight_layout": "up-gate"}):
        assert (
            broken_rule(invariants.check_start_up, attrs.evolve(plain, **changes), TABLE) == Rule.KERNEL_PHASE
        )


def test_a_violation_shows_the_rule_the_phase_and_the_numbers():
    with pytest.raises(RuleViolationError) as caught:
        invariants.check_buffers(Phase.VERIFY, {"tokens": (4,)}, {"tokens": (2,)})
    assert str(caught.value) == "buffer-shape broken in VERIFY: tokens is (2,), but the plan declares (4,)"
