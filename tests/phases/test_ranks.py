import functools

import attrs
import pytest

from phases import Chain, Facts, Load, Phase, SamplingParams
from phases.contract.lockstep import SyncInfo, agree
from phases.fuzz import DrafterSetup, ToyTarget, search, strategies
from phases.stages import Draft
from phases.toy import ModelDrafter
from tests.phases.check.trace.runs import drain, make_loop
from tests.phases.fuzz.planted import BUGS


def test_the_agreement_covers_every_rank():
    def vote(*said):
        return SyncInfo(3, Phase.DECODE, *said)

    first = vote(Facts(running=True), 4, {"EXTEND": Load.of([5]), "VERIFY": Load.of([1, 1, 1])})
    second = vote(Facts(extra=frozenset("x")), 2, {"EXTEND": Load.of([3, 4]), "VERIFY": Load.of([6])})
    facts = Facts(running=True, extra=frozenset("x"))
    expected = vote(facts, 2, {"EXTEND": Load(2, 7, 5), "VERIFY": Load(3, 6, 6)})
    assert agree([first, vote(Facts()), second]) == agree([second, first]) == expected


def steps_of(batches, **settings):
    loops = [
        make_loop(ModelDrafter(), rank=rank, shape=Chain(4), pages=60, **settings)
        for rank in range(len(batches))
    ]
    steps = [[] for _ in loops]
    for loop, own, batch in zip(loops, steps, batches, strict=True):
        loop.observers.append(own.append)
        loop.submit_all([([1, 2, 3], SamplingParams(max_tokens=12))] * batch)
    drain(*loops)
    return steps


@pytest.mark.parametrize(
    ("other_batch", "depths"), [(0, {4}), (2, {2}), pytest.param(3, set(), marks=pytest.mark.drafts_nothing)]
)
def test_the_fullest_rank_sets_the_depth_for_all(other_batch, depths):
    steps, _ = steps_of([1, other_batch], draft_len_schedule={1: 4, 2: 2})
    assert {
        order.depth for step in steps if step.row.target == Phase.DRAFT for order in step.plan.orders
    } == depths


def test_an_empty_rank_has_the_others_phases_and_padding():
    busy, empty = steps_of([2, 0])
    assert [(s.row, s.plan.padding) for s in empty] == [(s.row, s.plan.padding) for s in busy]
    assert not any(step.plan.entries for step in empty)
    assert next(step.plan.padding for step in empty if step.row.target == Phase.VERIFY) == Load(2, 10, 5)


def test_one_rank_alone_has_no_padding_to_keep_to():
    (steps,) = steps_of([2])
    assert {step.plan.padding for step in steps} == {None}


@pytest.mark.slow
def test_the_fuzzer_holds_lockstep_for_64_ranks():
    used = set()

    class Noting(ToyTarget):
        def loop(self, executor, config, rank):
            loop = super().loop(executor, config, rank)
            loop.observers.append(lambda step: used.update([rank] * step.plan.batch))
            return loop

    def is_enough(tally):
        return tally.transitions > 300 and max(used) > 32

    findings = search(Noting(), seed=0, examples=25, ranks=64, stop=is_enough)
    assert findings.failure is None
    assert findings.tally.transitions > 300
    assert max(used) > 32


@pytest.mark.parametrize("name", ["a_rank_decides_from_its_own_facts", "a_rank_pads_to_its_own_size"])
def test_it_would_notice_one_of_the_64_straying(name):
    bug = BUGS[name]

    def only_the_last(original, self, *arguments):
        return (functools.partial(bug.replacement, original) if strays() else original)(self, *arguments)

    calls = iter(range(1, 10**9))

    def strays():
        return next(calls) % 64 == 0

    with attrs.evolve(bug, replacement=only_the_last).planted():
        assert search(ToyTarget(), seed=0, examples=25, ranks=64).failure.name == "lockstep"


@pytest.mark.slow
def test_the_fuzzer_holds_ranks_to_the_agreed_depth(monkeypatch):
    scheduled = {
        "schedule": ((1, 3), (2, 1)),
        "tree": Chain(3).paths,
        "drafter": DrafterSetup(),
        "max_batch": 4,
    }
    setups = strategies.setups().map(lambda setup: attrs.evolve(setup, **scheduled))
    assert search(ToyTarget(), seed=0, examples=60, setups=setups, ranks=2).failure is None
    plan = Draft.plan

    def with_its_own_depth(self, scheduler):
        scheduler.agreed_depth = scheduler.scheduled_depth
        return plan(self, scheduler)

    monkeypatch.setattr(Draft, "plan", with_its_own_depth)
    assert search(ToyTarget(), seed=0, examples=300, setups=setups, ranks=2).failure.name == "full-draft"
