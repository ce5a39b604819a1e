import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from phases import TABLE, InvalidInputError
from phases.check import export_table
from phases.cli.check import check
from phases.cli.table_option import load_object, load_table
from tests.phases.fuzz.planted import BUGS

ROOT = Path(__file__).parents[3]
MACHINE = ROOT / "tests/phases/machine/version-1.toml"
NARROW = ["--requests", "1", "--ranks", "1", "--drafter", "Model", "--no-overlap"]
EAGER_TABLE = """
import attrs
from phases import TABLE, Phase, guards

rows = [attrs.evolve(r, target=Phase.DRAFT) if r.guard is guards.catch_up_due else r for r in TABLE.rows]
EAGER = attrs.evolve(TABLE, rows=rows)
"""


def run(*arguments):
    app = typer.Typer()
    app.command()(check)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def eager(tmp_path, monkeypatch):
    """A faulty table in the current directory."""
    (tmp_path / "eager_table.py").write_text(EAGER_TABLE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "eager_table:EAGER"
    sys.modules.pop("eager_table", None)


def test_it_prints_the_bounds_and_the_states_explored():
    result = run(*NARROW, "--no-every-row", "--shape", "chain:2", "--pages", 4)
    assert result.exit_code == 0
    assert "Chain(2), 4 pages" in result.output
    assert "drafter model, overlap off" in result.output
    assert "overlap on" not in result.output
    assert result.output.endswith("OK\n")


def test_untaken_rows_fail():
    result = run(*NARROW)
    assert result.exit_code == 1
    assert "running --preempt--> preempted is never taken" in result.output


@pytest.mark.slow
def test_a_counterexample_is_printed_and_its_trace_fails_too(eager):
    assert "priority is broken: DRAFT_EXTEND must come next" in run("--table", eager).output
    with BUGS["a_request_drafts_while_it_is_behind"].planted():
        result = run("--table", eager, "--trace", "bad.jsonl")
    assert result.exit_code == 1
    assert "Shortest counterexample" in result.output
    again = run("bad.jsonl")
    assert again.exit_code == 1
    assert "caught-up" in result.output
    assert "caught-up" in again.output


def test_a_sound_trace_passes(tmp_path):
    (path := tmp_path / "run.jsonl").write_text('{"specphase_trace": 1}\n{"phase": "EXTEND"}\n')
    assert run(path).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--table", "eager_table"], "expected module:name"),
        (["--table", "eager_table.py:../x"], "expected module:name"),
        (["--table", "no_such_module:T"], "cannot import no_such_module"),
        (["--table", "eager_table:LAZY"], "has nothing named LAZY"),
        (["--table", "eager_table:rows"], "is a list, not a phases.Table"),
        (["--table", "eager_table:EAGER", "--trace", "missing/bad.jsonl"], "cannot write"),
        (["--table", "eager_table:EAGER", "--trace", "eager_table.py"], "which is not a trace"),
        (["--max-states", "5"], "raise --max-states"),
        (["--pages", "0"], "--pages must be"),
        (["--shape", "auto"], "needs a fixed --shape"),
        (["run.jsonl", "--ranks", "2"], "--ranks applies to the model checker"),
        (["missing.jsonl"], "missing.jsonl"),
        (["missing.TOML"], "cannot read missing.TOML"),
        ([MACHINE, "--ranks", "2"], "not to a machine file"),
        ([MACHINE, "run.jsonl"], "name the machine with --table"),
        (
            ["--table", MACHINE],
            "no stage for the phase START, and no fact prompt_waiting, and no event preempt",
        ),
    ],
)
def test_bad_input_names_its_cause(eager, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        run(*arguments)


def test_it_loads_neither_torch_nor_hypothesis():
    script = (
        "import sys, phases.cli.check, phases.check.trace\n"
        "assert not {'torch', 'hypothesis', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_models_options_need_a_model():
    with pytest.raises(InvalidInputError, match="--gpu applies to --model, not to the model checker"):
        run("--gpu", "9.0")


def test_every_machine_file_that_is_named_is_checked(tmp_path):
    (wrong := tmp_path / "wrong.toml").write_text(MACHINE.read_text().replace("wins = true", "wins = false"))
    assert run(MACHINE).exit_code == 0
    result = run(MACHINE, wrong)
    assert result.exit_code == 1
    assert f"{wrong}:27: overlap: in EXTEND, DECODE, " in result.output


@pytest.mark.parametrize(("phase", "exit_code"), [("IDLE", 0), ("DECODE", 1)])
def test_a_trace_is_held_to_a_machine_file(tmp_path, phase, exit_code):
    steps = "".join(f'{{"phase": "{name}"}}\n' for name in ("IDLE", phase))
    (path := tmp_path / "run.jsonl").write_text('{"specphase_trace": 1}\n' + steps)
    assert run(path, "--table", MACHINE).exit_code == exit_code


@pytest.mark.slow
def test_the_loop_runs_an_exported_table_and_its_assumptions_are_held_to_the_run(tmp_path):
    (path := tmp_path / "ours.toml").write_text(export_table())
    assert load_table(str(path)).rows == TABLE.rows
    assert run(*NARROW, "--no-every-row", "--table", path).exit_code == 0
    path.write_text(export_table().replace("[assume_in]", '[assume_in]\nDRAFT = "not proposed"'))
    result = run(*NARROW, "--no-every-row", "--table", path)
    assert result.exit_code == 1
    assert "assumption is broken: 'not proposed' does not hold in DRAFT" in result.output


def test_the_trace_option_neither_passes_nor_overwrites_a_trace(tmp_path):
    text = '{"specphase_trace": 1}\n{"phase": "VERIFY"}\n'
    (path := tmp_path / "bad.jsonl").write_text(text)
    with pytest.raises(InvalidInputError, match="To check that trace, run: specphase check "):
        run(*NARROW, "--no-every-row", "--trace", path)
    assert path.read_text() == text
    assert "was not written" in run(*NARROW, "--no-every-row", "--trace", tmp_path / "new.jsonl").output


@pytest.mark.parametrize("spec", ["phases.table:TABLE", "eager_table:EAGER"])
def test_a_changed_copy_is_not_mistaken_for_the_package_that_runs(eager, spec):
    shutil.copytree(ROOT / "phases", "phases", ignore=shutil.ignore_patterns("__pycache__"))
    assert load_table(spec).initial == "IDLE"
    with Path("phases/guards.py").open("a") as file:
        file.write("no_work = running\n")
    with pytest.raises(InvalidInputError, match=r"phases/guards\.py in this directory would not be used"):
        load_table(spec)


@pytest.mark.parametrize("module", ["json", "sys", "typer.core"])
def test_nor_is_a_module_that_has_the_name_of_one_that_is_loaded(eager, module):
    path = Path(*module.split(".")).with_suffix(".py")
    path.parent.mkdir(exist_ok=True)
    path.write_text("")
    with pytest.raises(InvalidInputError, match="would not be used"):
        load_object(f"{module}:__name__")


def test_the_current_directory_comes_first_although_it_is_on_the_path_already(eager, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/eager_table.py").write_text("from phases import TABLE as EAGER")
    sys.path[:0] = [str(tmp_path / "other"), str(Path.cwd())]
    assert load_table(eager) is not TABLE
