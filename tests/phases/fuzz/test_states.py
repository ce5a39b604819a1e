"""Recurrent states and windows: what the checker and the fuzzer reach, and the mistakes that they find."""

import attrs
import pytest
from hypothesis import strategies as st

from phases import Config, InvalidInputError, SamplingParams, budgets, decision
from phases.check import Bounds, check_table
from phases.fuzz import (
    Advance,
    Case,
    DrafterKind,
    DrafterSetup,
    FuzzFailureError,
    Setup,
    Submit,
    ToyTarget,
    replay,
    search,
    strategies,
)
from phases.fuzz.properties import SHIPPED_POLICIES
from phases.kv.ledger import Ledger
from phases.kv.states import StateSlots
from phases.kv.windows import WindowGroup
from phases.scheduler import Scheduler
from phases.scheduling.resume_points import ResumePoints
from phases.scheduling.reuse import Reuse
from phases.stages import Verify
from phases.toy import Aim, ToyExecutor
from phases.toy.situations import Situation

pytestmark = pytest.mark.drafts_nothing

HYBRID = Setup(
    recurrent=True,
    windows=(3,),
    prefix_cache=True,
    page_size=2,
    overlap=True,
    drafter=DrafterSetup(kind=DrafterKind.MODEL, recurrent=True),
)
WRONG_OUTPUT = "same-tokens same-logprobs never-rejected"

# Each has what catches it, the set-up that it needs, and its edits.
MISTAKES = {
    "a recurrent drafter takes tokens in flight": (
        "state-commit", {"drafter": attrs.evolve(HYBRID.drafter, aim=Aim.NOISY)},
        (decision.derive_facts, " and not drafter.recurrent", "")),
    "a hit does not load its state": (
        "state-commit", {}, (StateSlots.start, "if keys else", "if False else")),
    "a state is published before it is saved": (
        "state-commit", {}, (StateSlots.settle, "own.saving if pages < begun", "own.saving")),
    "requests share a slot": (
        "page-ledger", {}, (StateSlots.start, "unowned.pop()", "unowned[-1]")),
    "a slot is never given back": (
        "page-ledger", {}, (StateSlots.release, "self.unowned.append(own.slot)", "")),
    "an unfinished save leaks": (
        "page-ledger", {}, (StateSlots.release, "in own.saved", "in ()")),
    "a loaded state stays pinned": (
        "page-ledger", {}, (StateSlots.settle, "own.loading if pages < begun", "()")),
    "a window frees a page too early": (
        "page-ledger", {}, (WindowGroup.slide, "first - self.reach", "first - self.reach + 1")),
    "a hit lacks the far end of its window": (
        f"page-ledger {WRONG_OUTPUT}", {"windows": (4,)}, (Config.window_reach, "window - 1", "window - 2")),
}  # fmt: skip
WASTES = {
    "a window frees its pages late": (
        "sliding-window", {}, (WindowGroup.slide, "first - self.reach", "first - self.reach - 1")),
    "a draft runs past a save": (
        "full-draft true-facts", {"drafter": DrafterSetup()},
        (budgets.draft_budgets, "ledger.target) - 1", "ledger.target)")),
    "a state outlives its page": (
        "cache-reuse", {"pages": 12}, (Ledger._evict, "states.forget(self.cache.keys[page])", "pass")),
    "a long reply flushes the saved states": (
        "cache-reuse", {"saved_states": 3, "save_interval": 2, "max_batch": 1},
        (StateSlots.settle, "pages not in kept", "False")),
    "a long request flushes the cached windows": (
        "cache-reuse", {"window_requests": 1, "chunk_tokens": 2},
        (WindowGroup.slide, "self._evict_next(table[index])", "pass")),
    "a shared prefix never gets a state": (
        "cache-reuse", {"save_interval": 2}, (ResumePoints.junction, "return matched", "return resumed")),
    "samples do not wait for their prompt's state": (
        "cache-reuse", {}, (Reuse.is_being_computed, "if point in lacking", "if False")),
}  # fmt: skip


def found(skip=(), **changes):
    failure = search(
        ToyTarget(skip=skip), setups=st.just(attrs.evolve(HYBRID, **changes)), examples=100
    ).failure
    assert failure is not None
    return failure.name


def checked(drafter, **bounds):
    narrow = Bounds(ranks=1, drafters=(drafter,), overlap=(False,), mixed=False, hybrid=True, **bounds)
    return check_table(bounds=narrow, every_row=False).counterexample


@pytest.mark.slow
def test_the_fuzzer_meets_every_situation_and_finds_nothing():
    def has_met_all(tally):
        return tally.examples >= 30 and set(tally.met) == set(Situation)

    setups = strategies.hybrids(strategies.setups(max_ranks=2)) | st.just(HYBRID)
    findings = search(ToyTarget(), setups=setups, examples=500, stop=has_met_all)
    assert findings.failure is None, findings.failure
    assert has_met_all(findings.tally)


@pytest.mark.parametrize("mistake", MISTAKES | WASTES)
@pytest.mark.slow
def test_the_fuzzer_finds(plant, mistake):
    names, setup, edit = (MISTAKES | WASTES)[mistake]
    plant(*edit)
    # The policies' models would often object first.
    assert found(SHIPPED_POLICIES if mistake in MISTAKES else (), **setup) in names.split()


@pytest.mark.slow
def test_a_state_saved_at_an_unaligned_chunk_end_is_found(plant, monkeypatch):
    """A chunk runs past a page boundary, and the state at its end is saved as if it were the boundary's."""
    next_save = ResumePoints.next_save

    def rounded(points, request, position):
        offset = position % points.config.page_size
        return position if next_save(points, request, position - offset) == position - offset else None

    monkeypatch.setattr(ResumePoints, "next_save", rounded)
    monkeypatch.setattr(Scheduler, "rows_before_save", lambda self, request, start, memory: request.limit)
    plant(Scheduler.entry, "None if offset else page", "page")
    assert found(SHIPPED_POLICIES, chunk_tokens=3) == "state-commit"
    broken = checked("none", prefix_cache=True, prompt_tokens=4, chunk_tokens=3, max_tokens=1).broken
    assert (broken.name, broken.detail) == (
        "state-commit", "in EXTEND, the states cover [3] tokens, but the rows start at [2]"
    )  # fmt: skip


class CommitsInTheNextVerify(ToyExecutor):
    """The accepted path waits for the request's next verify, so a decode finds the state after the root."""

    def run_verify(self, job, entry, draft):
        before = self.kv.states[entry.state.slot] if entry.state else None
        super().run_verify(job, entry, draft)
        if before:
            self.kv.states[-entry.state.slot] = self.kv.states[entry.state.slot]
            self.kv.states[entry.state.slot] = before
            self.kv.advance_state(entry, [job.results.features[entry.request][entry.start]])

    def open_states(self, plan):
        for entry in plan.entries if plan.phase in ("DECODE", "VERIFY") else ():
            committed = self.kv.states.pop(-entry.state.slot, None)
            if committed and plan.phase == "VERIFY":
                self.kv.states[entry.state.slot] = committed
        return super().open_states(plan)


class AndReportsThePlan(CommitsInTheNextVerify):
    def open_states(self, plan):
        super().open_states(plan)
        return {entry.request: entry.start for entry in plan.entries if entry.state}


@pytest.mark.parametrize(
    ("executor", "name"),
    [(CommitsInTheNextVerify, "state-commit"), (AndReportsThePlan, "same-(tokens|logprobs)")],
)
def test_a_plain_round_that_reads_a_stale_state_is_found(executor, name):
    def run(max_tokens):
        request = Submit((1,), SamplingParams(max_tokens=max_tokens, ignore_eos=True, logprobs=0))
        replay(
            ToyTarget(executor_type=executor), Case(Setup(recurrent=True, drafter=DrafterSetup()), (request,))
        )

    run(7)  # Two verifies give six tokens after the first, and no decode follows.
    with pytest.raises(FuzzFailureError, match=name):
        run(8)


@pytest.mark.parametrize(
    ("mistake", "drafter", "bounds", "name"),
    [
        ("a hit does not load its state", "none", {"prefix_cache": True, "max_tokens": 1}, "state-commit"),
        ("a slot is never given back", "none", {"requests": 1}, "page-ledger"),
        ("a window frees a page too early", "none", {"requests": 1}, "page-ledger"),
    ],
)
def test_the_checker_finds(plant, mistake, drafter, bounds, name):
    plant(*MISTAKES[mistake][2])
    assert checked(drafter, **bounds).broken.name == name


def test_a_recurrent_drafter_that_counts_its_accepted_drafts_as_seen_is_found(monkeypatch):
    commit = Verify.commit

    def as_if_it_had_only_kv(stage, scheduler, plan, outcome, picks):
        for entry, pick in zip(plan.entries, picks, strict=True):
            scheduler.active[entry.request].drafter_len += len(pick.path[:1])
        commit(stage, scheduler, plan, outcome, picks)

    monkeypatch.setattr(Verify, "commit", as_if_it_had_only_kv)
    assert checked("model", requests=1).broken.name == "state-commit"
    assert found(SHIPPED_POLICIES) == "state-commit"


def test_a_second_turn_must_resume_near_the_end_of_the_first(plant):
    """The bound is checked by itself, without the models that say where each state is saved."""
    first = Submit((1, 2), SamplingParams(max_tokens=30, ignore_eos=True))
    case = Case(attrs.evolve(HYBRID, drafter=None), (first, Advance(40), Submit((11,))))
    target = ToyTarget(skip=SHIPPED_POLICIES - {"short-resume"})
    replay(target, case)
    plant(ResumePoints.next_save, "interval) * interval, ", "interval) * interval + 1000, ")
    with pytest.raises(
        FuzzFailureError, match=r"short-resume .* starts at 0, though request 0 got as far as 25"
    ):
        replay(target, case)


@pytest.mark.parametrize(
    "setup",
    [{"windows": (0,)}, {"windows": (2,) * 5}, {"save_interval": 1}, {"saved_states": 10**9}],
    ids=str,
)
def test_a_bad_set_up_is_refused(setup):
    with pytest.raises(InvalidInputError):
        Setup(**setup)
