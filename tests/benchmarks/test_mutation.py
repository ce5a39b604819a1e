import pytest

from benchmarks.mutation import trials
from benchmarks.mutation.mutants import sample
from phases.kv.ledger import Ledger

EVERY = sample(10**6, seed=0)


def mutant(words):
    (found,) = (each for each in EVERY if words in each.name)
    return found


def takes_a_page():
    ledger = Ledger(2, 4)
    ledger.resize(0, 1)
    return None if ledger.available == 1 else "miscounts"


def test_a_seed_fixes_the_sample_and_every_mutant_has_a_name_of_its_own():
    first, other = ([each.name for each in sample(20, seed)] for seed in (0, 1))
    assert [each.name for each in EVERY[:20]] == first != other
    assert len({each.name for each in EVERY}) == len(EVERY)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_mutant_lives_only_in_its_own_process():
    harmful = mutant("available: len(self.free) + len(self.cache.idle) ->")
    crashing, unreached = mutant("_take: self.free -> not"), mutant("clear: self.target")

    def with_an_idle_page():
        ledger = Ledger(2, 4)
        ledger.cache.idle[ledger.free.pop()] = None
        return None if ledger.available == 2 else "miscounts"

    checks = {"take": takes_a_page, "idle": with_an_idle_page}
    verdicts = [found for _, found in trials.judge(checks, [harmful, crashing, unreached])]
    assert verdicts == ["idle: miscounts", "take: RuntimeError", None]
    assert takes_a_page() is with_an_idle_page() is None


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.slow
def test_a_mutant_that_never_ends_is_caught():
    def waits():
        while Ledger(2, 4).missing_pages(0, 0):
            pass

    ((_, found),) = trials.judge({"waits": waits}, [mutant("missing_pages: 0 -> 1")])
    assert found == "waits: does not end"
