import copy
import io
import json
import logging

import attrs
import pytest

from phases import LIFECYCLE, TABLE, Chain, InvalidInputError, Phase, Row, Rule, Trigger, guards
from phases.check import Bounds, Property, check_table, space
from phases.check.choices import Chooser
from phases.check.snapshots import key
from phases.check.space import HostMove, Space
from phases.check.trace import check_trace
from phases.kv.ledger import Ledger
from phases.loop import Loop
from phases.machine.expressions import always
from phases.requests import State
from phases.scheduler import Scheduler
from phases.stages import STAGES, DraftExtend, Extend, Verify
from phases.toy.situations import Situation
from tests.phases.fuzz.planted import BUGS

CACHE_SITUATIONS = {Situation.SAVE, Situation.CACHE_HIT, Situation.DRAFTER_HIT}


def narrow(drafter="none", overlap=False, requests=1, ranks=1, **bounds):
    return Bounds(
        requests=requests, ranks=ranks, drafters=(drafter,), overlap=(overlap,), **{"mixed": False} | bounds
    )


def failure(table=TABLE, bounds=None, **options):
    """The counterexample, which must also be tellable."""
    report = check_table(table, bounds or narrow(), **options)
    assert report.counterexample, report
    assert str(report.counterexample.broken) in str(report)
    return report.counterexample


def retargeted(source, guard, target, trigger=Trigger.STEP):
    chosen = (source, trigger, guard)
    rows = (
        attrs.evolve(r, target=target) if (r.source, r.trigger, r.guard) == chosen else r for r in TABLE.rows
    )
    return attrs.evolve(TABLE, rows=rows)


def with_rows(*rows, table=TABLE, **changes):
    return attrs.evolve(table, rows=(*table.rows, *rows), **changes)


def names(report):
    return {broken.name for broken in report.broken}


@pytest.mark.slow
def test_the_shipped_machine_holds_and_takes_every_row(caplog):
    report = check_table(bounds=Bounds(hybrid=True))
    assert report.ok, report
    assert report.untaken == ()
    assert len(report.states) == 16
    assert set(report.met) == set(Situation) - CACHE_SITUATIONS
    assert f"Explored {sum(report.states.values()):,} states" in str(report)
    assert not caplog.records
    assert not logging.getLogger("specphase").filters


@pytest.mark.parametrize(
    "bounds",
    [
        narrow("model", True, shape=Chain(3), page_size=1, pages=8, chunk_tokens=1),
        narrow("head", True, prompt_tokens=1, ranks=3),
        narrow("none", True, requests=3, pages=3, max_tokens=3),
    ],
    ids=str,
)
@pytest.mark.slow
def test_the_shipped_machine_holds_within_other_bounds(bounds):
    report = check_table(bounds=bounds, every_row=False)
    assert report.ok, report


class TestTables:
    def test_a_phase_that_nothing_leads_to(self):
        report = check_table(with_rows(Row("LOST", "step", Phase.IDLE), stages={"LOST": STAGES[Phase.IDLE]}))
        assert list(map(str, report.broken)) == ["reachable is broken: no rows lead from IDLE to LOST"]

    def test_a_dead_end_without_a_stage(self):
        report = check_table(with_rows(Row(Phase.VERIFY, "step", "TRAP")))
        assert names(report) == {Property.NO_DEAD_END, Rule.PHASE_TYPE}

    def test_a_request_that_cannot_finish(self):
        report = check_table(lifecycle=with_rows(Row(State.RUNNING, "park", "parked"), table=LIFECYCLE))
        assert names(report) == {Property.NO_DEAD_END}

    def test_a_row_that_is_never_taken(self):
        row = Row(Phase.IDLE, Trigger.STEP, Phase.VERIFY, guards.proposed)
        report = check_table(with_rows(row), narrow())
        assert row in report.untaken
        assert f"reachable is broken: {row} is never taken" in str(report)
        assert check_table(with_rows(row), narrow(), every_row=False).ok

    def test_guards_that_overlap(self):
        found = failure(with_rows(Row(Phase.DECODE, Trigger.STEP, Phase.DECODE)))
        assert found.broken.name is Rule.LEGAL_TRANSITION
        assert "2 rows are enabled" in found.broken.detail

    def test_a_guard_that_raises(self):
        found = failure(with_rows(Row(Phase.EXTEND, Trigger.STEP, Phase.IDLE, lambda facts: facts.nothing)))
        assert found.broken.name is Property.NO_CRASH

    def test_another_order_passes_only_without_priority(self):
        table = retargeted(Phase.VERIFY, guards.draft_due, Phase.DECODE)
        assert failure(table, narrow("lookup")).broken.name is Property.PRIORITY
        assert check_table(table, narrow("lookup"), priority=False, every_row=False).ok

    def test_a_livelock_is_shown_as_a_path_into_its_cycle(self):
        table = retargeted(Phase.DRAFT_EXTEND, guards.draft_due, Phase.DRAFT_EXTEND)
        rows = (*table.rows, Row(Phase.DRAFT_EXTEND, "never", Phase.DRAFT))
        found = failure(attrs.evolve(table, rows=rows), narrow("model"), priority=False)
        assert str(found.broken) == "drains is broken: the last 1 step(s) can repeat for ever"
        assert str(found).splitlines()[-2].endswith("DRAFT_EXTEND --step [draft_due]--> DRAFT_EXTEND")

    def test_an_abort_that_moves_the_phase(self):
        found = failure(retargeted(Phase.EXTEND, always, Phase.IDLE, Trigger.ABORT))
        assert found.broken.name is Rule.LOCKSTEP
        assert found.moves[-1] == HostMove("abort", 0, 0)


class TestPlantedLoopBugs:
    """Each is a mistake in the loop's code that leaves the table as it is."""

    def test_pages_freed_under_a_step_in_flight(self, monkeypatch):
        reclaim = Scheduler.reclaim

        def hasty(self, owners):
            in_flight, self.in_flight = self.in_flight, None
            ended = reclaim(self, owners)
            self.in_flight = in_flight
            return ended

        monkeypatch.setattr(Scheduler, "reclaim", hasty)
        assert failure(bounds=narrow(overlap=True, page_size=8)).broken.name is Property.FREED_AFTER_FLIGHT

    def test_pages_never_freed(self, monkeypatch):
        monkeypatch.setattr(Scheduler, "reclaim", lambda self, owners: [])
        assert failure().broken.name is Rule.PAGE_LEDGER

    def test_a_page_given_out_twice(self, monkeypatch):
        resize = Ledger.resize

        def aliasing(self, request, slots):
            self.free[:] = [1] * len(self.free)
            return resize(self, request, slots)

        monkeypatch.setattr(Ledger, "resize", aliasing)
        assert failure().broken.name is Rule.PAGE_LEDGER

    def test_the_executor_is_not_told_of_a_release(self, monkeypatch):
        monkeypatch.setattr(Loop, "_release", lambda self, requests: None)
        assert "executor was not told" in failure().broken.detail

    @pytest.mark.parametrize(("copies", "name"), [(2, Property.ENDS_ONCE), (0, Property.LIFECYCLE)])
    def test_a_result_reported_twice_or_never(self, monkeypatch, copies, name):
        emit = Scheduler.emit

        def miscounting(self, event):
            emit(self, event)
            if event.result:
                self.events[-1:] = [event] * copies

        monkeypatch.setattr(Scheduler, "emit", miscounting)
        assert failure().broken.name is name

    def test_preemption_forgets_that_the_kv_is_gone(self, monkeypatch):
        take_pages = Scheduler._take_pages

        def forgetful(scheduler, request):
            admitted = take_pages(scheduler, request)
            if admitted and request.preemptions:
                request.prefilled = request.prompt_len - 1
            return admitted

        monkeypatch.setattr(Scheduler, "_take_pages", forgetful)
        found = failure(bounds=narrow(requests=2))
        assert found.broken.name is Property.SAME_OUTPUT
        assert "request 1 is preempted" in str(found)

    def test_the_drafter_skips_a_token(self):
        class Skipping(Verify):
            def commit(self, scheduler, plan, outcome, picks):
                super().commit(scheduler, plan, outcome, picks)
                for request, _ in scheduler.live(plan):
                    request.drafter_len = len(request.tokens)

        found = failure(attrs.evolve(TABLE, stages={Phase.VERIFY: Skipping()}), narrow("model"))
        assert found.broken.name is Rule.CAUGHT_UP

    def test_the_drafter_never_catches_up(self):
        class Stalled(DraftExtend):
            def begin(self, scheduler, plan):
                pass

            def commit(self, scheduler, plan, outcome, picks):
                pass

        found = failure(attrs.evolve(TABLE, stages={Phase.DRAFT_EXTEND: Stalled()}), narrow("model"))
        assert found.broken.name is Property.DRAINS

    def test_a_long_prompt_stalls_running_requests(self):
        class Greedy(Extend):
            def begin(self, scheduler, plan):
                pass

        found = failure(attrs.evolve(TABLE, stages={Phase.EXTEND: Greedy()}), narrow(requests=2))
        assert found.broken.name is Property.PRIORITY

    @pytest.mark.drafter_fails
    def test_an_error_that_the_loop_would_absorb(self):
        class Raising(DraftExtend):
            def run(self, executor, plan):
                raise KeyError("oops")

        found = failure(attrs.evolve(TABLE, stages={Phase.DRAFT_EXTEND: Raising()}), narrow("model"))
        assert str(found.broken) == "no-crash is broken: DRAFT_EXTEND raised KeyError: 'oops'"

    def test_a_rank_that_heeds_only_its_own_vote(self, monkeypatch):
        advance = Loop.advance
        monkeypatch.setattr(Loop, "advance", lambda self, votes: advance(self, [self.vote()]))
        assert check_table(bounds=narrow(), every_row=False).ok
        assert failure(bounds=narrow(ranks=2)).broken.name is Rule.LOCKSTEP


class TestLockstep:
    @pytest.mark.parametrize("ranks", [2, 3])
    @pytest.mark.parametrize("drafter", ["none", "lookup", "model", "head"])
    @pytest.mark.slow
    def test_it_holds_with_requests_on_some_ranks_and_none_on_others(self, ranks, drafter, monkeypatch):
        occupied, steps = set(), Space.steps

        def noting(space, world):
            occupied.add(sum(bool(node.rank.clients) for node in world.nodes))
            return steps(space, world)

        monkeypatch.setattr(Space, "steps", noting)
        report = check_table(bounds=narrow(drafter, True, 2, ranks, max_tokens=4), every_row=False)
        assert report.ok, report
        assert occupied == {0, 1, 2}

    @pytest.mark.parametrize("ranks", [2, 3])
    def test_a_vote_that_leaves_out_the_draft_rows(self, ranks):
        with BUGS["a_vote_leaves_out_the_draft_rows"].planted():
            broken = failure(bounds=narrow("lookup", ranks=ranks)).broken
        assert (broken.name, broken.detail[:30]) == (Rule.LOCKSTEP, "in VERIFY, the ranks agreed on")


class TestSearch:
    @pytest.mark.slow
    def test_the_counterexample_is_a_shortest_one_over_all_scenarios(self):
        found = failure(retargeted(Phase.EXTEND, guards.catch_up_due, Phase.DRAFT), Bounds())
        assert str(found).splitlines()[:3] == [
            "Shortest counterexample (drafter model, overlap off):",
            "  1. submit request 0 on rank 0",
            "  2. IDLE --step [chunk_due]--> EXTEND",
        ]
        assert len(found.moves) == 4  # The submit, two chunks, and the row itself.

    def test_the_trace_of_a_counterexample_breaks_the_same_rule(self, tmp_path):
        eager = retargeted(Phase.EXTEND, guards.catch_up_due, Phase.DRAFT)
        with BUGS["a_request_drafts_while_it_is_behind"].planted():
            failure(eager, narrow("model", ranks=2)).write_trace(text := io.StringIO())
        assert json.loads(text.getvalue().splitlines()[-1])["violation"]["rule"] == Rule.CAUGHT_UP
        (path := tmp_path / "trace.jsonl").write_text(text.getvalue())
        verdict = check_trace(path)
        assert not verdict.ok
        assert Rule.CAUGHT_UP in str(verdict)

    def test_choices_are_enumerated_once_each_though_later_ones_depend_on_earlier(self):
        chooser, seen = Chooser(), []
        for _ in chooser.every_way():
            first = chooser.choose((0, 1, 2))
            seen.append((first, *(chooser.choose("ab") for _ in range(first))))
        assert sorted(seen) == [(0,), (1, "a"), (1, "b"), *((2, x, y) for x in "ab" for y in "ab")]

    @pytest.mark.parametrize("drafter", ["model", "head"])
    @pytest.mark.slow
    def test_cheap_copies_explore_what_deep_copies_do(self, monkeypatch, drafter):
        def deep(rank):
            setup = rank.setup
            shared = (setup, setup.chooser, setup.phases, setup.lifecycle)
            return copy.deepcopy(rank, {id(part): part for part in shared})

        bounds = narrow(drafter, True, max_tokens=3)
        cheap = check_table(bounds=bounds, every_row=False)
        monkeypatch.setattr(space, "clone", deep)
        assert check_table(bounds=bounds, every_row=False) == cheap

    @pytest.mark.parametrize(
        "bounds",
        [narrow("model", True, hybrid=True), narrow("head", True), narrow("none", True, requests=2)],
        ids=str,
    )
    @pytest.mark.slow
    def test_what_the_key_leaves_out_leads_to_no_other_state(self, monkeypatch, bounds):
        def explore(rest):
            keys = set()

            def finer(rank):
                keys.add(plain := key(rank))
                return plain, rest(rank)

            monkeypatch.setattr(space, "key", finer)
            report = check_table(bounds=bounds, every_row=False)
            assert report.ok, report
            return keys, report.moves

        def left_out(rank):
            requests = [
                (r.drafter_len, r.prefilled, r.drafter_failed, tuple(r.runs)) for r in rank.requests.values()
            ]
            return rank.executor.fingerprint(), *rank.loop.scheduler.ledger.free, *requests

        keys, moves = explore(lambda rank: None)
        same_keys, more_moves = explore(left_out)
        assert more_moves > moves
        assert same_keys == keys

    def test_it_gives_no_verdict_past_the_state_limit(self):
        with pytest.raises(InvalidInputError, match="no verdict within 50 states"):
            check_table(bounds=Bounds(max_states=50))


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"requests": 0}, "requests"),
        ({"ranks": 10**9}, "ranks"),
        ({"pages": 1}, "leaves no room"),
        ({"drafters": ("eagle",)}, "a drafter is one of"),
        ({"overlap": ()}, "nothing to check"),
    ],
)
def test_bad_bounds_are_refused(bounds, message):
    with pytest.raises(InvalidInputError, match=message):
        Bounds(**bounds)


@pytest.mark.slow
def test_saved_states_hold(monkeypatch):
    bounds = narrow("model", True, requests=2, prefix_cache=True, hybrid=True)
    cached = bounds.scenarios[-1:]
    monkeypatch.setattr(Bounds, "scenarios", cached)
    report = check_table(bounds=bounds, every_row=False)
    assert report.ok, report
    assert set(report.met) >= CACHE_SITUATIONS


@pytest.mark.slow
def test_the_prefix_cache_holds_and_a_mistake_in_its_keys_does_not(monkeypatch):
    bounds = Bounds(ranks=1, max_tokens=3, drafters=("model", "head"), overlap=(True,), prefix_cache=True)
    report = check_table(bounds=bounds, every_row=False)
    assert report.ok, report
    assert "drafter head, overlap on, cache" in report.states

    publish = Ledger.publish
    monkeypatch.setattr(
        Ledger, "publish", lambda self, key, page, drafted: publish(self, key, page, drafted=True)
    )
    assert check_table(bounds=bounds).counterexample.broken.name is Rule.CAUGHT_UP
