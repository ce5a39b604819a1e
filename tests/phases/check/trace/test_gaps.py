"""A trace passes only if it was checked, and has no holes."""

import pytest

from phases import SamplingParams
from phases.check.trace import TraceWriter, check_trace, history
from tests.phases.check.trace.runs import drain, make_loop, read_lines, write_trace

DECODE = {"phase": "DECODE"}


@pytest.fixture
def check(tmp_path):
    def run(steps, tail="", **header):
        with write_trace(tmp_path / "run.jsonl", steps, **header).open("a") as file:
            file.write(tail)
        return check_trace(tmp_path / "run.jsonl")

    return run


@pytest.mark.parametrize("tail", ["", '{"phase": "EXT'])
def test_a_header_alone_cannot_pass(check, tail):
    report = check([], tail)
    assert not report.ok
    assert "cannot pass\n  the trace has no steps" in str(report)


@pytest.mark.parametrize(
    ("fields", "header", "meant"),
    [
        ({"rowz": [4]}, {}, "rows"),
        ({"Rows": [4]}, {}, "rows"),
        ({"draftLens": [4]}, {}, "draft_lens"),
        ({"runtime_draft_length": 1}, {}, "runtime_draft_len"),
        ({"gaurd": "bananas"}, {}, "guard"),
        ({"forwards": [{"planed": None}]}, {}, "planned"),
        ({"forwards": [{"ran": {"settings": [{"softcap": 3}]}}]}, {}, "soft_cap"),
        ({}, {"transition": {}}, "transitions"),
        ({}, {"kernels": {"k": {"phases": [], "layuot": "x"}}}, "layout"),
    ],
)
def test_a_misspelt_field_cannot_pass_though_transitions_were_checked(check, fields, header, meant):
    report = check([DECODE, DECODE | fields], **header)
    assert not report.ok
    assert f'was not read: write "{meant}"' in str(report)


def test_an_engines_own_fields_pass_beside_a_check_but_not_alone(check):
    own = DECODE | {"num_tokens": 3, "x_starts": 1, "bs": 2, "rank": 0, "ranks": 1}
    assert check([own, own]).ok
    assert not check([own]).ok


@pytest.mark.parametrize(
    ("counts", "ok"), [((3, 2), True), ((3, 1), False), ((3, 0), False), ((1, 0), False)]
)
def test_a_cut_line_excuses_one_step_and_no_silent_rank(check, counts, ok):
    steps = [DECODE | {"rank": rank} for rank, count in enumerate(counts) for _ in range(count)]
    report = check(steps, '{"rank": 1, "pha', ranks=2)
    assert report.broken == ({} if ok else {"lockstep": 1})


def test_a_long_finding_says_that_it_was_cut(check):
    assert "(100 more characters)" in str(check([DECODE | {"violation": {"rule": "r", "detail": "x" * 600}}]))


def chunk(start, request="a", **fields):
    return {"phase": "EXTEND", "requests": [request], "starts": [start], "rows": [4], **fields}


@pytest.mark.parametrize(
    ("steps", "ok"),
    [
        ([chunk(0), chunk(4)], True),
        ([chunk(0), chunk(5)], False),
        ([chunk(0, picked=[0]), chunk(8, "b"), DECODE, chunk(5, picked=[1])], False),
        ([chunk(0), {"phase": "DECODE", "requests": ["b"]}, chunk(5, phase="MIXED")], False),
        ([chunk(0), chunk(0, phase="DRAFT_EXTEND", rows=[9]), chunk(5)], False),
        ([chunk(8), chunk(0)], True),
        ([chunk(0), chunk(8, restarted=["a"])], True),
        ([chunk(0, picked=[1]), chunk(8)], True),
        ([chunk(0, error="OutOfMemory"), chunk(8)], True),
    ],
)
def test_a_hole_between_two_chunks(check, steps, ok):
    details = [finding.detail for finding in check(steps, engine="specphase").findings]
    assert details == ([] if ok else ["request a has a chunk at 5, but its last chunk ended at 4"])


def test_only_the_newest_unfinished_prompts_are_remembered(check, monkeypatch):
    monkeypatch.setattr(history, "OPEN_PROMPTS", 2)
    steps = [chunk(start, request) for start, requests in ((0, "abc"), (9, "cba")) for request in requests]
    assert check(steps).broken == {"one-commit": 2}


def test_a_preempted_prompt_may_skip_what_another_has_cached_since(tmp_path, check):
    def run(path, prompt, cached):
        loop = make_loop(chunk_tokens=2, prefix_cache=True)
        with path.open("w") as file:
            TraceWriter(file).attach(loop)
            loop.submit(prompt[:cached], SamplingParams(max_tokens=1))
            drain(loop)
            # The first chunk runs as if the cache were empty, and then its request loses its pages.
            scheduler, reuse = loop.scheduler, loop.scheduler.reuse
            scheduler.reuse = type(reuse)(False, False, 0, reuse.points)
            loop.submit(prompt, SamplingParams(max_tokens=1))
            loop.step()
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(type(scheduler), "_covers", lambda *_: False)
                assert scheduler.make_room() == [1]
            scheduler.reuse = reuse
            drain(loop)
        return path

    path = run(tmp_path / "real.jsonl", [1, 2, 3, 4, 5, 6, 7, 8], cached=7)
    header, *steps = read_lines(path)
    assert [step["starts"] for step in steps if step["requests"] == [1]] == [[0], [6]]
    assert check_trace(path).ok
    unmarked = [{name: value for name, value in step.items() if name != "restarted"} for step in steps]
    assert check(unmarked, **header).broken == {"one-commit": 1}
