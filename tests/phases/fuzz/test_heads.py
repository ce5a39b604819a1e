"""Block drafters, heads that read the target's KV, and free drafts, under the fuzzer and the checker."""

import attrs
import pytest

from phases import Chain, DrafterCapabilities, SamplingParams, budgets, planner, stages
from phases.check import Bounds, check_table
from phases.estimates.costs import Costs
from phases.fuzz import Case, DrafterKind, DrafterSetup, FuzzFailureError, Setup, Submit, ToyTarget, replay
from phases.toy import Aim

PARAMS = SamplingParams(max_tokens=14, ignore_eos=True)
REQUESTS = (Submit((1, 2, 3, 4, 5), PARAMS), Submit((1, 2, 3, 4, 6), PARAMS))
DEEP = tuple((0,) * depth for depth in range(1, 7))
BLOCK = Setup(drafter=DrafterSetup(kind=DrafterKind.BLOCK, windows=(3,)), tree=DEEP, page_size=1, pages=30)
ASSISTANT = Setup(
    drafter=DrafterSetup(kind=DrafterKind.ASSISTANT),
    windows=(3,),
    page_size=2,
    chunk_tokens=3,
    prefix_cache=True,
    overlap=True,
)
PADDED = Setup(drafter=DrafterSetup(), tree=DEEP, batch_sizes=(4,))
FREE = Setup(drafter=DrafterSetup(aim=Aim.HOSTILE, drafts_for_free=True), timings=1, row_seconds=0.9)


def planned(setup):
    return attrs.evolve(setup, timings=1, row_seconds=0.11)


MISTAKES = {
    "a draft is deeper than the block": (BLOCK, DrafterCapabilities.drafted_shape, "self.max_depth or ", ""),
    "a full pool cuts the block": (BLOCK, budgets.draft_budgets, "scratch > free_slots", "False"),
    "a block costs a forward a depth": (
        planned(BLOCK),
        Costs.drafting,
        "if self.kind.block_rows",
        "if False",
    ),
    "an assistant's first level is free": (planned(ASSISTANT), Costs.drafting, "1 if self", "2 if self"),
    "an assistant gets no window": (ASSISTANT, stages._draft_entry, "in groups}", "in ()}"),
    "a head rests in plain rounds": (
        planned(BLOCK),
        planner.choose,
        "len(candidates), costs",
        "0, costs",
    ),
    "filler is free": (planned(PADDED), Costs.forward, "if bucket else", "if False else"),
    "a block's filler is free": (
        planned(attrs.evolve(BLOCK, batch_sizes=(4,))),
        Costs.rows_of_blocks,
        "self.buckets.batch_size(len(depths)) or ",
        "",
    ),
    "misses stop free drafts": (FREE, budgets.draft_budgets, "if drafter.drafts_for_free", "if False"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_fuzzer_finds(plant, mistake):
    setup, function, right, wrong = MISTAKES[mistake]
    replay(ToyTarget(), case := Case(setup, REQUESTS))
    plant(function, right, wrong)
    with pytest.raises(FuzzFailureError):
        replay(ToyTarget(), case)


@pytest.mark.drafter_fails
def test_the_checker_holds_with_a_block_and_finds_one_with_no_pages(plant):
    bounds = Bounds(
        requests=1, ranks=1, page_size=1, pages=8, shape=Chain(1), drafters=("block",), overlap=(True,)
    )
    report = check_table(bounds=bounds, every_row=False)
    assert report.ok, report
    plant(stages.Draft.plan, "budget.slots)", "len(budget.request.tokens) + budget.rows + 1)")
    assert not check_table(bounds=bounds, every_row=False).ok
