import json
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from executor.cli.check import check
from phases import InvalidInputError

NARROW = ["--requests", "1", "--ranks", "1", "--drafter", "Model", "--no-overlap"]
EAGER_TABLE = """
import attrs
from phases import TABLE, Phase, guards

rows = [attrs.evolve(r, target=Phase.DRAFT) if r.guard is guards.drafter_behind else r for r in TABLE.rows]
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


def test_a_counterexample_is_printed_and_its_trace_fails_too(eager):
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
        "import sys, executor.cli.check, phases.check.trace\n"
        "assert not {'torch', 'hypothesis', 'numpy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def nvfp4(tmp_path):
    """Its configs, and no weights."""
    settings = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 6, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    return tmp_path


@pytest.mark.parametrize(
    ("options", "extend", "decode"),
    [
        (["--backend", "CPU"], "cpu [Gate, Up]", "cpu [Gate, Up]"),
        (["--gpu", "10.0"], "cutlass-nvfp4 [Up, Gate]", "cutedsl-nvfp4-swapped [Up, Gate]"),
        (["--gpu", "8.0"], "grouped-mm-eager [Gate, Up], dequantised", "batched-mm [Gate, Up], dequantised"),
        (
            ["--gpu", "10.3", "--kernels", "cutlass-nvfp4"],
            "cutlass-nvfp4 [Up, Gate]",
            "cutlass-nvfp4 [Up, Gate]",
        ),
    ],
)
def test_it_prints_a_models_kernels(nvfp4, options, extend, decode):
    summary, _, *rows = run("--model", nvfp4, "--ranks", 3, *options).output.splitlines()
    assert summary.endswith("NVFP4 weights, 2 of 6 experts for each token, 2 on each of 3 ranks")
    assert [" ".join(row.split()) for row in rows] == [
        f"EXTEND {extend}",
        f"DECODE {decode}",
        f"VERIFY {decode}",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ranks", 4], "6 experts do not divide among 4 ranks"),
        (["--gpu", "sm90"], "--gpu takes a compute capability such as 9.0"),
        (["--gpu", "7.5"], "no kernel is left for EXTEND"),
        (["--gpu", "9.0", "--backend", "cpu"], "--gpu is for the cuda back end"),
        (["--gpu", "10.0", "--kernels", "cutedsl-nvfp4"], "kernel-phase: no kernel is left for EXTEND"),
        (["--pages", 3], "--pages applies to the model checker, not to --model"),
    ],
)
def test_a_model_that_cannot_run_so_is_refused(nvfp4, options, message):
    with pytest.raises(InvalidInputError, match=message):
        run("--model", nvfp4, *options)


def test_a_models_options_need_a_model():
    with pytest.raises(InvalidInputError, match="--gpu applies to --model, not to the model checker"):
        run("--gpu", "9.0")
