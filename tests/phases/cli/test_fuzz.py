import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from phases import InvalidInputError
from phases.cli.fuzz import fuzz
from phases.fuzz import Case, Setup, ToyTarget, load_case, save_case
from phases.fuzz.cases import Subject
from phases.toy import ToyExecutor

SAMPLE = Path(__file__).parents[2] / "phases/fuzz/case_v1.json"
HERE = "tests.phases.cli.test_fuzz"


class NoPlanning(ToyExecutor):
    def plan_attention(self, plan, unpadded, padded):
        return None if plan.phase == "VERIFY" else padded


def faulty():
    return ToyTarget(executor_type=NoPlanning)


@pytest.fixture
def run(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    caplog.set_level("WARNING", "specphase")  # Puts back the level that the command sets.
    app = typer.Typer()
    app.command()(fuzz)
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_a_clean_search_reports_its_coverage_and_saves_nothing(run):
    result = run("--examples", 3, "--seconds", 600)
    assert result.exit_code == 0
    assert result.stdout.startswith("3 examples")
    assert "not taken: preempted --abort--> finished" in result.stdout
    assert not Path("fuzz-case.json").exists()


def test_a_failure_is_shrunk_and_saved_and_the_printed_command_replays_it(run):
    result = run("--target", f"{HERE}:faulty", "--save", "my case.json", "--seconds", 600)
    assert result.exit_code == 1
    assert "plan-before-run broken after 3 transitions" in result.stdout
    assert len(load_case("my case.json").actions) == 1
    again = run(*shlex.split(result.stdout.partition("specphase fuzz ")[2]))
    assert again.exit_code == 1
    assert again.stdout in result.stdout
    with pytest.raises(InvalidInputError, match=f"found with '--target {HERE}:faulty'"):
        run("--replay", "my case.json")
    assert run("--replay", "my case.json", "--elsewhere").stdout == "my case.json passes on the toy\n"


@pytest.mark.parametrize(
    ("found_with", "options"),
    [
        (Subject(target="named_by_the_case:X"), []),
        (Subject(table="named_by_the_case:X"), ["--table", "phases:TABLE"]),
        (Subject(table="phases:TABLE"), ["--target", f"{HERE}:faulty"]),
        (Subject(), ["--table", "phases:TABLE"]),
    ],
)
def test_a_case_is_refused_on_another_subject_and_what_it_names_is_never_imported(run, found_with, options):
    Path("named_by_the_case.py").write_text("open('imported', 'w').close()")
    save_case(Case(Setup(), (), found_with), "case.json")
    with pytest.raises(InvalidInputError, match="--elsewhere"):
        run("--replay", "case.json", *options)
    assert run("--replay", "case.json", "--elsewhere", *options).exit_code == 0
    assert not Path("imported").exists()


def test_a_replay_says_what_it_could_not_check(run):
    assert "does not say which target" in run("--replay", SAMPLE).stdout
    result = run(
        "--replay", SAMPLE.with_name("case_v2.json"), "--table", "phases:TABLE", "--skip", "full-batch"
    )
    assert result.stdout.endswith("passes on phases:TABLE\nNot checked: full-batch, no-stall\n")


def test_examples_all_run_unless_seconds_are_given_too(run, monkeypatch):
    monkeypatch.setattr("phases.cli.fuzz.DEFAULT_SECONDS", 1e-9)
    assert run().stdout.startswith("1 examples")
    assert run("--examples", 3).stdout.startswith("3 examples")
    assert "ended the search before 3 examples" in run("--examples", 3, "--seconds", 1e-9).stdout


def test_a_narrowed_search_says_so(run):
    result = run("--examples", 1, "--without", "temperature", "--without", "logprobs", "--skip", "no-stall")
    assert result.stdout.endswith("Options left out: logprobs, temperature\nNot checked: no-stall\n")


def test_an_earlier_case_is_kept(run, monkeypatch):
    monkeypatch.setattr("phases.fuzz.shrink", lambda target, found: found)
    for name in ("fuzz-case.json", "fuzz-case-2.json"):
        Path(name).write_text("earlier")
    result = run("--target", f"{HERE}:faulty", "--seconds", 600)
    assert "--replay fuzz-case-3.json" in result.stdout
    assert load_case("fuzz-case-3.json").actions
    assert Path("fuzz-case.json").read_text() == Path("fuzz-case-2.json").read_text() == "earlier"


def test_a_table_is_fuzzed_over_the_toy(run):
    assert run("--table", "phases:TABLE", "--replay", SAMPLE).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--seconds nan", "--seconds"),
        ("--seconds 0", "--seconds"),
        ("--examples 0", "--examples"),
        ("--target phases:TABLE", "gives a Table"),
        ("--target phases:Loop", "no arguments"),
        ("--target a:b --table a:b", "names its table itself"),
        ("--save missing/case.json", "no such directory"),
        ("--ranks 0", "--ranks must be"),
        ("--replay missing.json", "cannot read"),
        ("--replay case.json --examples 5", "--examples is for a search"),
        ("--elsewhere", "is for --replay"),
        ("--skip no-crash", "cannot be skipped"),
        ("--without heat", "cannot be left out"),
    ],
)
def test_bad_input_is_refused(run, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        run(*arguments.split())
