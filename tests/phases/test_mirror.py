"""The checker and the fuzzer cover ranks that all run rank 0's requests."""

import attrs
import pytest

from phases import Loop, SamplingParams
from phases.check import Bounds, check_table
from phases.fuzz import DrafterSetup, FuzzFailureError, ToyTarget, replay, search, strategies
from phases.fuzz.cases import Abort, Advance, Case, DrafterKind, Setup, Submit
from phases.mirror import Mirror, Orders

BOUNDS = Bounds(
    ranks=1,
    max_tokens=3,
    prompt_tokens=2,
    drafters=("model",),
    overlap=(True,),
    mixed=False,
    tensor_parallel=True,
)
REQUEST = Submit((1, 2, 3), SamplingParams(max_tokens=20, ignore_eos=True))
CASE = Case(
    Setup(followers=2, timings=1, row_seconds=0.013, drafter=DrafterSetup(kind=DrafterKind.MODEL)),
    (REQUEST, REQUEST, Advance(6), Abort()),
)


def forget_aborts(monkeypatch):
    take = Mirror.take_orders

    def taken(mirror):
        orders = take(mirror)
        return Orders(tuple(change for change in orders.changes if change.params), orders.seconds)

    monkeypatch.setattr(Mirror, "take_orders", taken)


def learn_own_timings(monkeypatch):
    measure = Loop._measure

    def measured(loop, step):
        mirror, loop.mirror = loop.mirror, None
        measure(loop, step)
        loop.mirror = mirror

    monkeypatch.setattr(Loop, "_measure", measured)


@pytest.mark.slow
def test_the_checker_explores_a_rank_with_its_follower():
    report = check_table(bounds=BOUNDS, every_row=False)
    assert report.ok, report
    alone, mirrored = report.states.values()
    assert mirrored > alone


def test_the_checker_finds_an_abort_that_is_not_sent(monkeypatch):
    forget_aborts(monkeypatch)
    report = check_table(bounds=BOUNDS, every_row=False)
    assert "mirrored" in str(report)
    assert "rank 1 has other requests" in str(report.broken[0])


@pytest.mark.slow
def test_followers_keep_step_in_any_set_up():
    followed = strategies.setups().map(lambda setup: attrs.evolve(setup, ranks=1, followers=1))
    assert search(ToyTarget(), setups=followed, examples=12).failure is None


@pytest.mark.parametrize("plant", [forget_aborts, learn_own_timings])
def test_the_fuzzer_finds_ranks_that_part(monkeypatch, plant):
    replay(ToyTarget(), CASE)
    plant(monkeypatch)
    with pytest.raises(FuzzFailureError, match="lockstep"):
        replay(ToyTarget(), CASE)
