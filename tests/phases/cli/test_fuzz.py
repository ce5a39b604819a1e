import shlex
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from phases import InvalidInputError
from phases.cli.fuzz import fuzz
from phases.fuzz import ToyTarget, load_case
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
    assert run("--replay", "my case.json").stdout == "my case.json passes on the toy\n"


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
    ],
)
def test_bad_input_is_refused(run, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        run(*arguments.split())
