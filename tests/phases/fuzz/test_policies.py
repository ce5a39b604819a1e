"""Mistakes that leave the output right, planted in the scheduler's own source."""

import attrs
import pytest
from hypothesis import strategies as st

from phases import TABLE, InvalidInputError, SamplingParams, budgets, decision, planner
from phases.fuzz import Case, FuzzFailureError, Setup, Submit, ToyTarget, replay, search, strategies
from phases.fuzz.properties import SHIPPED_POLICIES
from phases.kv.ledger import Ledger
from phases.scheduler import Scheduler
from phases.scheduling import intake
from phases.scheduling.reuse import Reuse

MISTAKES = {
    "the planner never speculates": ("best-draft", planner.choose, "added[:best_count]", "added[:0]"),
    "the planner is never asked": ("best-draft", decision.decide_round, "if candidates:", "if False:"),
    "the cache never stores": ("cache-reuse", Reuse.offer_pages, "if not self.enabled:", "if True:"),
    "the cache never hits": (
        "cache-reuse",
        Reuse.take_pages,
        "needs_drafter_kv)\n",
        "needs_drafter_kv)[:0]\n",
    ),
    "the newest page is evicted": ("cache-reuse", Ledger._take, "iter(", "reversed("),
    "drafts are one node": (
        "full-draft",
        budgets.draft_budgets,
        "free_slots - 1, share",
        "free_slots - 1, 1",
    ),
    "chunks are one row": ("full-chunk", budgets.prompt_chunk, "min(room, ", "min(room, 1, "),
    "requests run singly": ("full-batch", Scheduler.admit, "self.config.max_batch", "1"),
    "decodes never overlap": ("true-facts", decision._out_of_room, "return False", "return True"),
    "a prompt may fill the pool": ("refusal", intake.check_request, ">= room", "> room"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.drafts_nothing
@pytest.mark.slow
def test_the_fuzzer_finds(plant, mistake):
    name, function, right, wrong = MISTAKES[mistake]
    plant(function, right, wrong)
    assert search(ToyTarget(), examples=300, setups=strategies.setups()).failure.name == name


def test_a_skipped_policy_is_not_demanded_but_the_others_are(plant):
    plant(decision.derive_facts, "chunk_ran=scheduler.chunk_ran", "chunk_ran=False")
    case = Case(Setup(chunk_tokens=1), (Submit((1,), SamplingParams(ignore_eos=True)), Submit((2, 3, 4))))
    with pytest.raises(FuzzFailureError, match="true-facts"):
        replay(ToyTarget(skip=["no-stall"]), case)
    with pytest.raises(FuzzFailureError, match="no-stall"):
        replay(ToyTarget(skip=["true-facts"]), case)
    replay(ToyTarget(skip=["no-stall", "true-facts"]), case)
    assert not search(
        ToyTarget(), setups=st.just(case.setup), examples=3, skip=["no-stall", "true-facts"]
    ).failure


def test_the_output_cannot_be_left_unchecked():
    with pytest.raises(InvalidInputError, match="'same-tokens' cannot be skipped"):
        search(ToyTarget(skip=["same-tokens"]))


def test_only_another_table_is_spared_the_shipped_policies():
    assert not ToyTarget().skipped()
    assert ToyTarget(table=attrs.evolve(TABLE, rows=TABLE.rows[:-1])).skipped() == SHIPPED_POLICIES


@pytest.mark.slow
def test_requests_are_narrowed_by_the_target_and_by_the_search():
    def options(target, **narrowing):
        cases = []
        search(target, setups=st.just(Setup()), examples=12, passed=cases.append, **narrowing)
        params = [a.params for case in cases for a in case.actions if isinstance(a, Submit)]
        return any(not p.greedy for p in params), any(p.logprobs is not None for p in params)

    assert options(ToyTarget()) == (True, True)
    assert options(ToyTarget(without=["temperature"]), without=["logprobs"]) == (False, False)
