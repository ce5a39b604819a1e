"""The kit as a user holds it: their own executor, drafter or table."""

import attrs
import hypothesis
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from phases import TABLE, DecodePlan, Phase, SamplingParams, VerifyPlan
from phases.fuzz import (
    Case,
    DrafterSetup,
    FuzzFailureError,
    Setup,
    Submit,
    Target,
    ToyTarget,
    machine_for,
    replay,
    search,
)
from phases.fuzz.files import to_text
from phases.fuzz.targets import toy_drafter
from phases.toy import EOS, VOCAB_SIZE, Aim, ToyDrafter, ToyExecutor


class Foreign(Target):
    """Has no oracle of its own."""

    vocab_size, eos_token_ids = VOCAB_SIZE, frozenset({EOS})

    def __init__(self, kind=ToyExecutor, tolerance=0.0):
        self.kind, self.tolerance = kind, tolerance

    def executor(self, setup, config):
        return self.kind(config, setup.drafter and toy_drafter(setup.drafter), batch_sizes=setup.batch_sizes)


TestForeign = machine_for(Foreign()).TestCase
TestForeign.settings = hypothesis.settings(TestForeign.settings, max_examples=10, derandomize=True)

SPECULATING = Case(
    Setup(drafter=DrafterSetup()),
    tuple(Submit((token,), SamplingParams(ignore_eos=True, logprobs=2)) for token in range(4)),
)


def rounding(error):
    class Rounding(ToyExecutor):
        def scores(self, plan, entry, logits, history):
            if isinstance(plan, VerifyPlan):
                logits = [logit + error * (token % 2) for token, logit in enumerate(logits)]
            return super().scores(plan, entry, logits, history)

    return Rounding


def test_an_inexact_target_may_differ_only_at_near_ties():
    replay(Foreign(rounding(0.1), tolerance=0.11), SPECULATING)
    for target in (Foreign(rounding(0.1)), Foreign(rounding(1.0), tolerance=0.11)):
        with pytest.raises(FuzzFailureError, match="same-tokens"):
            replay(target, SPECULATING)


def test_logprobs_may_differ_only_within_the_tolerance():
    class Drifting(ToyExecutor):
        def pick(self, entry, tokens, path, features):
            pick = super().pick(entry, tokens, path, features)
            drifted = (attrs.evolve(each, logprob=each.logprob + 0.01 * len(path)) for each in pick.logprobs)
            return attrs.evolve(pick, logprobs=tuple(drifted))

    replay(Foreign(Drifting, tolerance=0.02), SPECULATING)
    with pytest.raises(FuzzFailureError, match="same-logprobs"):
        replay(Foreign(Drifting, tolerance=0.001), SPECULATING)


def test_a_users_drafter_is_fuzzed_and_its_crash_keeps_the_traceback():
    class Bigram(ToyDrafter):
        def guess(self, ranking, rank, history):
            return history[history.index(history[-1]) + 1]

    failure = search(ToyTarget(drafter=lambda wish: Bigram(Aim.NOISY))).failure
    assert failure.name == "no-crash"
    assert isinstance(failure.__cause__, IndexError)


def test_a_table_with_a_row_missing_fails_under_hypothesis_with_the_case_in_a_note():
    rows = [row for row in TABLE.rows if (row.source, row.target) != (Phase.EXTEND, Phase.DECODE)]
    machine = machine_for(ToyTarget(table=attrs.evolve(TABLE, rows=rows)), st.just(Setup()))
    settings = hypothesis.settings(
        machine.TestCase.settings, derandomize=True, phases=[hypothesis.Phase.generate]
    )
    with pytest.raises(FuzzFailureError, match="legal-transition") as caught:
        run_state_machine_as_test(machine, settings=settings)
    assert to_text(caught.value.case) in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("plan_type", "name", "value", "rule"),
    [
        (DecodePlan, "runtime_draft_len", 2, "draft-len"),
        (VerifyPlan, "buffers", VerifyPlan.buffers | {"logits": ("batch", "vocab_size")}, "buffer-shape"),
    ],
)
def test_the_audit_does_not_trust_a_plan_that_the_executor_agrees_with(
    monkeypatch, plan_type, name, value, rule
):
    monkeypatch.setattr(ToyExecutor, "buffers", lambda self, plan: plan.buffer_shapes)
    replay(ToyTarget(), SPECULATING)
    monkeypatch.setattr(plan_type, name, value)
    with pytest.raises(FuzzFailureError) as caught:
        replay(ToyTarget(), SPECULATING)
    assert caught.value.name == rule


def test_a_seed_fixes_the_search():
    first, again, other = (search(ToyTarget(), seed=seed, examples=3).tally for seed in (1, 1, 2))
    assert first.examples == 3
    assert first.taken == again.taken != other.taken
