"""One file for each rank."""

import pytest

from phases import InvalidInputError
from phases.check.trace import check_trace
from phases.check.trace.history import LOCKSTEP_WINDOW
from tests.phases.check.trace.runs import write_trace

STEPS = [{"phase": "EXTEND", "padding": {"rows": 3}}, {"phase": "DECODE"}, {"phase": "IDLE"}]


def files(directory, *runs, **header):
    return [
        write_trace(directory / f"run.rank{rank}.jsonl", [step | {"rank": rank} for step in steps], **header)
        for rank, steps in enumerate(runs)
    ]


def test_long_files_are_compared_to_their_last_step(tmp_path):
    steps = [{"phase": "DECODE"}] * (LOCKSTEP_WINDOW + 10)
    paths = files(tmp_path, [*steps, {"phase": "IDLE"}], [*steps, {"phase": "EXTEND"}])
    report = check_trace(*paths)
    (finding,) = report.findings
    assert str(finding).startswith(f"{paths[1]}, line {len(steps) + 2}: lockstep broken in EXTEND on rank 1")
    assert (report.steps, report.notes) == (2 * len(steps) + 2, ())


@pytest.mark.parametrize(
    ("second", "detail"),
    [
        (STEPS, None),
        ([{"phase": "EXTEND"}, *STEPS[1:]], None),
        (
            [{"phase": "EXTEND", "padding": {"rows": 2}}, *STEPS[1:]],
            "padded step 0 to {'rows': 2}, but rank 0",
        ),
        (STEPS[:1], "rank 1 stopped after 1 of 3 steps"),
    ],
)
def test_ranks_must_agree(tmp_path, second, detail):
    findings = check_trace(*files(tmp_path, STEPS, second)).findings
    assert [finding.detail[: len(detail)] for finding in findings] == ([detail] if detail else [])


def test_a_missing_file_is_noticed(tmp_path):
    assert (
        check_trace(*files(tmp_path, STEPS, STEPS, ranks=3)).findings[0].detail.startswith("rank 2 stopped")
    )


def test_a_killed_ranks_file_is_named(tmp_path):
    first, second = files(tmp_path, STEPS, STEPS)
    second.write_text(second.read_text()[:-6])
    report = check_trace(first, second)
    assert report.ok
    assert report.notes[0].startswith(f"{second}, line 4, the last, is truncated")


def test_files_of_different_runs_or_one_rank_twice_are_refused(tmp_path):
    (first,) = files(tmp_path, STEPS, pages=4)
    with pytest.raises(InvalidInputError, match="are not of one run: their headers differ in pages"):
        check_trace(first, write_trace(tmp_path / "other.jsonl", STEPS, pages=5))
    with pytest.raises(InvalidInputError, match=r"rank 0 is in .*run\.rank0\.jsonl too"):
        check_trace(first, first)
