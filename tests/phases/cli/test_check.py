import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from phases import InvalidInputError
from phases.cli.check import check
from tests.phases.fuzz.planted import BUGS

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
