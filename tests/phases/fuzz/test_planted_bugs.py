"""The fuzzer's strength. With SPECPHASE_FULL_FUZZ=1, every bug is found from three seeds and shrunk."""

import os

import pytest

from phases.fuzz import FuzzFailureError, ToyTarget, replay, search, shrink, strategies
from phases.fuzz.properties import SHIPPED_POLICIES
from tests.phases.fuzz.planted import BUGS, KINDS

FULL = os.environ.get("SPECPHASE_FULL_FUZZ") == "1"
ALWAYS_SHRUNK = {"verify_skips_the_filters", "pages_are_freed_under_a_step_in_flight"}


def test_the_bugs_cover_every_kind():
    assert len(BUGS) >= 25
    assert {bug.kind for bug in BUGS.values()} == KINDS.keys()


@pytest.mark.parametrize("seed", [0, 1, 2] if FULL else [0])
@pytest.mark.parametrize("name", BUGS)
@pytest.mark.drafter_fails
@pytest.mark.slow
def test_the_fuzzer_finds(name, seed):
    bug, target = BUGS[name], ToyTarget(skip=SHIPPED_POLICIES)  # Their models would often object first.
    with bug.planted():
        failure = search(target, seed=seed, examples=1000, setups=strategies.setups()).failure
        assert failure is not None
        assert failure.name in bug.caught_by, failure
        if FULL or name in ALWAYS_SHRUNK:
            failure = shrink(target, failure)
            assert failure.steps <= 15
        with pytest.raises(FuzzFailureError, match=failure.name):
            replay(target, failure.case)
    replay(target, failure.case)
