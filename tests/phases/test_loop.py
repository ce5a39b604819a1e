"""The production loop over the toy: the state machine, then one directed check for each kind of failure."""

import itertools
import math
import traceback
from collections import Counter

import attrs
import pytest

from phases import TABLE, Chain, Config, Loop, Phase, SamplingParams, StaticTree, VerifyPlan
from phases.fuzz import (
    Abort,
    Advance,
    Case,
    DrafterKind,
    DrafterSetup,
    Fail,
    Setup,
    Submit,
    Tally,
    ToyTarget,
    replay,
    search,
    strategies,
)
from phases.stages import STAGES
from phases.toy import (
    EOS,
    VOCAB_SIZE,
    Aim,
    HeadDrafter,
    ModelDrafter,
    Script,
    ToyDrafter,
    ToyExecutor,
    ToyModel,
    decode,
    plain_output,
)

MODEL = ToyModel(ends=False)
TREE = StaticTree([[0], [1], [2], [0, 0], [1, 0], [0, 0, 0]])
LONG = SamplingParams(max_tokens=14, ignore_eos=True, logprobs=1)


class Run:
    def __init__(self, drafter=None, batch_sizes=(), **settings):
        defaults = {"max_context": 64, "pages": 64, "page_size": 2, "eos_token_ids": {EOS}, "shape": TREE}
        self.config = Config(**defaults | settings)
        self.executor = ToyExecutor(self.config, drafter, MODEL, batch_sizes)
        self.steps, self.events = [], []
        self.loop = Loop(self.executor, self.config, decode=decode, observers=[self.steps.append])

    def until(self, done):
        while not done():
            self.events += self.loop.step()

    def finish(self):
        self.until(lambda: not self.loop.busy)
        return {event.request_id: event.result for event in self.events if event.result}

    def generate(self, *requests):
        """Results that have been compared with plain."""
        numbers = self.loop.submit_all(requests)
        results = list(map(self.finish().get, numbers))
        for request, result in zip(requests, results, strict=True):
            plain = attrs.asdict(plain_output(MODEL, self.config, *request), recurse=False)
            assert {name: getattr(result, name) for name in plain} == plain
        return results


@pytest.mark.slow
def test_the_state_machine_takes_every_row_of_both_tables_and_breaks_nothing():
    """After each transition it audits `runtime_draft_len`, every buffer shape and the ledger."""
    findings = search(
        ToyTarget(),
        examples=2000,
        setups=strategies.setups(),
        stop=lambda tally: tally.examples > 60 and not tally.missed,
    )
    assert findings.failure is None
    assert findings.tally.missed == []


@pytest.mark.parametrize("offset", range(1, 10))
def test_kind_1_any_ending_at_any_offset_of_a_run_equals_plain(offset):
    tokens = plain_output(MODEL, Run().config, [1], LONG).token_ids
    endings = [{"max_tokens": offset}, {"stop_token_ids": [tokens[offset]]}]
    if text := decode(tokens[: offset + 1]).rstrip("\ufffd").split("\ufffd")[-1]:
        endings += [{"stop": text}, {"stop": text[-1], "min_tokens": offset}]
    requests = [([1], attrs.evolve(LONG, **ending)) for ending in endings]
    results = Run(ToyDrafter(), shape=Chain(4)).generate(*requests)
    assert all(len(result.token_ids) <= offset + 1 for result in results[:3])


@pytest.mark.parametrize("batch_sizes", [(), (1, 2), (8,)])
def test_kind_2_poisoned_padding_and_changing_draft_lengths_leave_the_output_alone(batch_sizes):
    run = Run(ModelDrafter(Aim.HOSTILE), batch_sizes)
    results = run.generate(([1], LONG), ([2, 3], LONG))
    assert all(result.stats.accepted <= result.stats.drafted for result in results)
    assert len({step.plan.runtime_draft_len for step in run.steps}) > 3
    forwards = [forward for step in run.steps for forward in step.outcome.report.forwards]
    assert any(forward.filler_rows for forward in forwards) == bool(batch_sizes)


@pytest.mark.parametrize("event", [Abort(0), Abort(1), Fail("launch"), Fail("wait")], ids=repr)
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.slow
def test_kind_3_an_event_between_any_two_transitions_harms_no_other_request(overlap, event):
    setup = Setup(pages=4, chunk_tokens=2, overlap=overlap, drafter=DrafterSetup(kind=DrafterKind.HEAD))
    requests = [Submit((1, 2, token), attrs.evolve(LONG, max_tokens=8)) for token in (3, 4)]
    tally = Tally(ToyTarget().table)
    replay(ToyTarget(), Case(setup, tuple(requests)), tally)
    assert any(row.trigger == "preempt" for row in tally.taken)
    for transitions in range(1, tally.transitions):
        replay(ToyTarget(), Case(setup, (*requests, Advance(transitions), event)), tally)
    assert any(row.trigger in ("abort", "fail") for row in tally.taken)


@pytest.mark.parametrize(
    "option",
    [
        {"top_k": 2},
        {"top_p": 0.3},
        {"min_p": 0.7},
        {"repetition_penalty": 3},
        {"frequency_penalty": 1},
        {"presence_penalty": 2},
        {"logit_bias": {1: 3}},
        {"min_tokens": 9, "stop_token_ids": [1, 2, 3, 4, 5, 6]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_kind_4_every_option_holds_at_every_verified_position(option):
    params = attrs.evolve(LONG, max_tokens=30, temperature=1, seed=3)
    changed, unchanged = Run(ModelDrafter()).generate(([1], attrs.evolve(params, **option)), ([1], params))
    assert changed.token_ids != unchanged.token_ids[: len(changed.token_ids)]
    assert changed.stats.accepted > 3


def test_kind_5_verified_samples_fit_the_targets_distribution():
    """The second token always comes from `VERIFY`, under a drafter that is often wrong."""
    draws, run = 600, Run(ToyDrafter(Aim.NOISY), max_batch=32, pages=128)
    allowed = (1, 2, 3)
    params = SamplingParams(max_tokens=3, temperature=2, logit_bias=dict.fromkeys(allowed, 100))
    run.loop.submit_all([([1], attrs.evolve(params, seed=seed)) for seed in range(draws)])
    counts = Counter(tuple(result.token_ids[:2]) for result in run.finish().values())

    def chance(prefix, token):
        logits = MODEL.logits(MODEL.attend(MODEL.prefill(prefix)))
        return math.exp(logits[token] / 2) / sum(math.exp(logits[other] / 2) for other in allowed)

    expected = {(a, b): draws * chance([1], a) * chance([1, a], b) for a in allowed for b in allowed}
    assert counts.keys() <= expected.keys()
    # The 99.9th percentile of chi-squared with 8 degrees of freedom.
    assert sum((counts[pair] - mean) ** 2 / mean for pair, mean in expected.items()) < 26.1


def test_kind_5_unseeded_requests_differ_and_a_seeded_one_ignores_them():
    run, params = Run(ModelDrafter()), SamplingParams(max_tokens=30, temperature=5)
    unseeded = run.loop.submit_all([([1], params)] * 3)
    run.generate(([1], attrs.evolve(params, seed=1)))
    results = run.finish()
    assert len({tuple(results[number].token_ids) for number in unseeded}) == 3


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("drafter", [ModelDrafter(), HeadDrafter()], ids=["model", "head"])
def test_kind_6_a_copy_of_the_target_is_never_rejected_through_chunks_and_preemption(drafter, overlap):
    run = Run(drafter, shape=Chain(3), overlap=overlap, chunk_tokens=2, pages=12)
    results = run.generate(([1, 2, 3, 4, 5], LONG), ([5, 4, 3], LONG))
    starts = [e.start for step in run.steps if step.plan.phase == Phase.EXTEND for e in step.plan.entries]
    assert starts.count(0) > 2
    assert all(result.stats.accepted == result.stats.drafted > 0 for result in results)


@pytest.mark.parametrize("page_size", [1, 2, 3, 16])
def test_kind_7_page_size_and_page_order_change_nothing_and_nothing_leaks(page_size):
    run = Run(ModelDrafter(Aim.NOISY), page_size=page_size, pages=32 // page_size)
    ledger = run.loop.scheduler.ledger
    ledger.free[:] = ledger.free[::2] + ledger.free[1::2]
    run.generate(([1, 2, 3], LONG), ([4], LONG), ([5, 6], LONG))
    assert (ledger.held, sorted(ledger.free)) == ({}, list(range(1, ledger.total + 1)))


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("target", "drafter", "pages"), [(9, None, 64), (20, 7, 64), (20, None, 5)])
def test_kind_8_speculation_finishes_whatever_plain_can(target, drafter, pages, overlap):
    run = Run(ModelDrafter(max_context=drafter), max_context=target, pages=pages, overlap=overlap)
    (result,) = run.generate(([1, 2], SamplingParams(max_tokens=None)))
    assert (len(result.token_ids), result.finish_reason) == (min(target, 2 * pages) - 2, "length")
    assert result.stats.accepted > 0
    assert all(step.error is None for step in run.steps)


@pytest.mark.parametrize("length", range(1, 6))
def test_kind_9_any_grouping_streams_the_final_text_and_plain_logprobs(length):
    run = Run(ToyDrafter(), shape=Chain(length))
    params = SamplingParams(max_tokens=50, logprobs=VOCAB_SIZE, logit_bias={6: 1, 7: 1}, stop="é!")
    (result,) = run.generate(([1], params))
    assert "é" in result.text
    assert "".join(event.text for event in run.events) == result.text
    assert [logprob for event in run.events for logprob in event.logprobs] == result.logprobs


@pytest.mark.parametrize("drafter", [None, ModelDrafter(), HeadDrafter()], ids=["plain", "model", "head"])
def test_a_long_prompt_never_stalls_running_requests_for_more_than_one_chunk(drafter):
    run = Run(drafter, chunk_tokens=3, shape=Chain(1))
    run.generate(([1], attrs.evolve(LONG, max_tokens=40)), ([2] * 30, LONG))
    targets = [s.plan for s in run.steps if s.plan.phase in (Phase.EXTEND, Phase.DECODE, Phase.VERIFY)]
    chunks = [index for index, plan in enumerate(targets) if plan.phase == Phase.EXTEND]
    assert chunks == list(range(0, 22, 2))
    assert max(targets[index].rows for index in chunks) == 3


def test_a_prompt_that_needs_the_whole_pool_is_not_starved_by_short_ones():
    run = Run(ModelDrafter(Aim.NOISY), pages=10)
    short = [1], SamplingParams(max_tokens=6)
    run.loop.submit_all([short] * 3)
    large = run.loop.submit([2] * 17, SamplingParams(max_tokens=3))
    for _ in range(60):
        run.loop.submit(*short)
        run.events += run.loop.step()
    assert [event.request_id for event in run.events if event.result].index(large) == 3


@pytest.mark.parametrize("drafter", [None, HeadDrafter()], ids=["decode", "verify"])
def test_a_request_aborted_with_a_round_in_flight_emits_no_more_and_keeps_its_pages_until_then(drafter):
    run = Run(drafter, overlap=True)
    scheduler = run.loop.scheduler
    run.loop.submit([1, 2], LONG)
    run.until(lambda: scheduler.in_flight)
    assert isinstance(scheduler.in_flight, VerifyPlan) == bool(drafter)
    pages, emitted = scheduler.ledger.pages(0), [token for e in run.events for token in e.token_ids]
    run.loop.abort(0)
    assert scheduler.ledger.held == {0: pages}
    assert 0 not in run.executor.queue
    (event,) = run.loop.step()
    assert (event.token_ids, event.result.finish_reason, event.result.token_ids) == ((), "abort", emitted)
    assert scheduler.ledger.held == {}
    assert run.loop.step() == []


def test_a_request_that_ends_under_the_next_decode_emits_no_more_and_keeps_its_pages_until_then():
    run = Run(overlap=True)
    scheduler = run.loop.scheduler
    run.loop.submit_all([([1, 2], SamplingParams()), ([3], LONG)])
    run.until(lambda: run.events)
    run.executor.script = Script(end={0: 0})
    run.until(lambda: 0 not in scheduler.active)
    assert scheduler.in_flight.entries[0].pages == scheduler.ledger.pages(0) != ()
    ended = len(run.events)
    run.until(lambda: len(run.events) > ended)
    assert 0 not in scheduler.ledger.held
    assert run.finish()[0].token_ids[1:] == [EOS]
    assert {event.request_id for event in run.events[ended:]} == {1}


def test_with_overlap_draft_extend_is_launched_before_verify_is_read():
    run = Run(HeadDrafter(), overlap=True)
    run.generate(([1], LONG))
    pairs = [(a.plan, b.plan) for a, b in itertools.pairwise(run.steps) if a.plan.phase == Phase.VERIFY]
    assert pairs
    assert all(after.phase == Phase.DRAFT_EXTEND and after.entries[0].tokens_in_flight for _, after in pairs)


def test_a_failed_drafter_costs_only_the_speculation(caplog):
    run = Run(ModelDrafter())
    run.loop.submit([1], LONG)
    run.until(lambda: run.events)
    run.executor.script = Script(fault="launch")
    result = run.finish()[0]
    assert (result.token_ids, result.stats.drafted) == (
        plain_output(MODEL, run.config, [1], LONG).token_ids,
        0,
    )
    assert "the drafter failed" in caplog.text


@pytest.mark.parametrize(("fault", "place"), [("launch", "launch"), ("wait", "__call__")])
def test_a_failed_forward_keeps_its_traceback_and_is_logged(caplog, fault, place):
    run = Run()
    run.loop.submit([1], LONG)
    run.executor.script = Script(fault=fault)
    assert run.finish()[0].error == run.steps[0].error == f"InjectedFaultError: at {fault}"
    assert traceback.extract_tb(run.steps[0].exception.__traceback__)[-1].name == place
    (record,) = caplog.records
    assert (record.levelname, record.exc_info[1]) == ("ERROR", run.steps[0].exception)


@pytest.mark.parametrize("drafter", [None, ModelDrafter()], ids=["decode", "verify"])
def test_an_executor_that_cannot_overlap_is_never_given_tokens_in_flight(monkeypatch, drafter):
    def ahead():
        run = Run(drafter, overlap=True)
        run.generate(([1], LONG))
        plans = (step.plan for step in run.steps if step.plan.phase != Phase.DRAFT)
        return any(entry.tokens_in_flight for plan in plans for entry in plan.entries)

    assert ahead()
    able = ToyExecutor.capabilities.fget
    unable = property(lambda self: attrs.evolve(able(self), supports_overlap=False))
    monkeypatch.setattr(ToyExecutor, "capabilities", unable)
    assert not ahead()


def test_planning_a_step_changes_nothing_that_the_facts_show():
    run = Run(ModelDrafter(), chunk_tokens=2, mixed=True)
    run.loop.submit_all([([1, 2, 3], LONG), ([4, 5, 6, 7, 8], LONG)])
    while run.loop.busy:
        facts = run.loop.vote().facts
        for phase in TABLE.successors(run.loop.phase):
            if phase != Phase.DRAFT:  # That one reserves its pages.
                STAGES[phase].plan(run.loop.scheduler)
        assert run.loop.vote().facts == facts
        run.loop.step()
