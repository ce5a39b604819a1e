import json
from pathlib import Path

import attrs
import pytest
from hypothesis import given, settings

from phases import InvalidInputError, SamplingParams
from phases.fuzz import (
    Abort,
    Advance,
    Case,
    DrafterSetup,
    Fail,
    Setup,
    Submit,
    load_case,
    save_case,
    strategies,
)
from phases.fuzz.cases import Subject
from phases.fuzz.files import MAX_BYTES, from_data, to_data

SAMPLE = Path(__file__).with_name("case_v1.json")


def test_a_case_of_version_1_keeps_its_meaning():
    case = load_case(SAMPLE)
    assert attrs.astuple(case.setup) == (
        *(2, 48, 9, 2, 4, 3, ((0,), (1,), (0, 0)), None, 0, (), True, False, (2, 4)),
        ("head", "noisy", True, False, 11, False, False, (), False),
        *(1, False, None, None, (), False, (), 8, 4, 1, None, 0),
    )
    options = {"temperature": 0.8, "seed": 2**64 - 1, "stop": "éa", "logit_bias": {0: -100}, "logprobs": 1}
    assert case.actions == (
        Submit((1, 2, 3, 4), SamplingParams(max_tokens=None, **options), 0),
        Submit((5,), SamplingParams(max_tokens=256), 1),
        Advance(4),
        Fail("wait", 1),
        Abort(2),
    )


def test_a_case_of_version_2_keeps_its_meaning():
    drafter = DrafterSetup(cuts_by_confidence=True)
    assert load_case(SAMPLE.with_name("case_v2.json")) == Case(
        Setup(drafter=drafter, timings=1, max_slowdown=1.3, row_seconds=0.11, skip=["no-stall"]),
        (Submit((1, 2), SamplingParams(cache_salt="a")), Fail("pick"), Advance(3), Fail("interrupt")),
        Subject(table="phases:TABLE"),
    )


@pytest.mark.parametrize("sample", [SAMPLE, SAMPLE.with_name("case_v2.json")], ids=["1", "2"])
def test_saving_writes_the_same_json(tmp_path, sample):
    save_case(load_case(sample), tmp_path / "case.json")
    assert json.loads((tmp_path / "case.json").read_text()) == json.loads(sample.read_text()) | {"version": 2}


@settings(max_examples=30, derandomize=True, deadline=None)
@given(strategies.setups(), strategies.requests())
def test_whatever_the_fuzzer_draws_can_be_saved(setup, request_):
    case = Case(setup, (request_,))
    assert from_data(to_data(case)) == case


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "case.json").write_text(SAMPLE.read_text() + "\n\n", encoding, newline="\r\n")
    assert load_case(tmp_path / "case.json") == load_case(SAMPLE)


def case_text(setup="{}", action='{"do": "abort"}'):
    return f'{{"version": 1, "setup": {setup}, "actions": [{action}]}}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1"),
        (case_text()[:-3], "line 1"),
        ("[]", 'no "version"'),
        ('{"version": 3}', "version 3"),
        (case_text('{"skip": ["same-tokens"]}'), "cannot be skipped"),
        ('{"version": 1, "actions": []}', "missing.*setup"),
        ("[" * 100_000, "recursion"),
        (" " * (MAX_BYTES + 1), "larger than"),
        (case_text("[]"), "setup"),
        (case_text('{"Ranks": 2}'), "extra fields.*Ranks"),
        (case_text('{"overlap": "false"}'), "expected bool.*setup.overlap"),
        (case_text('{"pages": 1.5}'), "expected int.*setup.pages"),
        (case_text('{"pages": 1000000000}'), "pages must be"),
        (case_text('{"tree": [[0, 0]]}'), "not its parent"),
        (case_text('{"drafter": {"kind": "eagle"}}'), "drafter.kind"),
        (case_text(action='{"do": "jump"}'), "submit, advance, abort or fail"),
        (case_text(action="3"), r"actions\[0\]"),
        (case_text(action='{"do": "submit", "prompt": "12"}'), "expected int"),
        (case_text(action='{"do": "submit", "prompt": [1], "params": {"temperature": 1}}'), "needs a seed"),
        (case_text(action=",".join(['{"do": "abort"}'] * 257)), "257 actions"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_bad_file_gets_one_line_that_names_the_cause(tmp_path, text, message):
    (tmp_path / "case.json").write_text(text)
    with pytest.raises(InvalidInputError, match=message) as caught:
        load_case(tmp_path / "case.json")
    assert "\n" not in str(caught.value)


def test_a_stored_filter_stays_greedy_and_a_stored_seed_of_minus_1_stays_a_seed():
    options = [{"top_p": 0.4}, {"temperature": 0.8, "seed": -1}]
    case = from_data(
        {"setup": {}, "actions": [{"do": "submit", "prompt": [1], "params": p} for p in options]}
    )
    assert [(action.params.greedy, action.params.seed) for action in case.actions] == [
        (True, None),
        (False, 2**64 - 1),
    ]
