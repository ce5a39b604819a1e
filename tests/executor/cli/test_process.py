"""Every command ends an accident with one message and a fitting status, and advises only its own flags."""

import ast
import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer

import executor
from executor.backends.cpu.model import CpuModel
from executor.cli import app
from executor.cli.engine_options import ENGINE_FLAGS
from executor.engine.options import Options
from phases.cli.flags import as_flags

TESTS = Path(__file__).parents[2]
TRACE, REPORT = TESTS / "phases/check/trace/version-1.jsonl", TESTS / "executor/bench/report-v1.json"
ENGINE = "--model {model} --draft none --backend cpu"
RUNNING = {
    "generate": f"generate {ENGINE} --max-tokens 2 hi",
    "bench": f"bench {ENGINE} --max-tokens 2 --context 4 --json",
    "serve": f"serve {ENGINE} --port 0",
}
PRINTING = [
    *RUNNING.values(),
    f"bench --report {REPORT}",
    f"check {TRACE}",
    "check --model {model} --backend cpu",
    "diagram",
    f"fuzz --replay {TESTS / 'phases/fuzz/case_v1.json'}",
    "generate --help",
]

# `serve` leaves its socket to the end of the process.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


@pytest.fixture
def command(run, tiny_model, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda line: run(*line.format(model=tiny_model).split())


def full_disk():
    return os.open("/dev/full", os.O_WRONLY)


def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    return writing


accidents = pytest.mark.parametrize(
    ("output", "status", "cause"),
    [(full_disk, 3, "No space left on device"), (closed_pipe, 141, "Broken pipe")],
)


@accidents
@pytest.mark.parametrize("line", PRINTING, ids=range(len(PRINTING)))
def test_output_that_cannot_be_written(command, monkeypatch, line, output, status, cause):
    with open(output(), "w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        code, _, err = command(line)
    assert (code, err.splitlines()[-1]) == (status, f"specphase: cannot write the output: {cause}")


@accidents
@pytest.mark.parametrize("also_stderr", [False, True])
@pytest.mark.slow
def test_the_interpreter_adds_nothing_as_it_exits(output, status, cause, also_stderr):
    with open(output(), "w") as stdout:
        stderr = stdout if also_stderr else subprocess.PIPE
        line = [sys.executable, "-m", "executor.cli", "check", TRACE]
        done = subprocess.run(
            line, stdout=stdout, stderr=stderr, text=True, env=os.environ | {"PYTHONUNBUFFERED": ""}
        )
    assert done.returncode == status
    assert also_stderr or done.stderr == f"specphase: cannot write the output: {cause}\n"


@pytest.mark.parametrize(
    "line",
    [
        f"{RUNNING['generate']} --trace full.svg",
        f"bench --report {REPORT} --chart full.svg",
        "diagram --format dot -o full.svg",
        "fuzz --target tests.phases.cli.test_fuzz:faulty --seconds 600 --save full.svg",
    ],
    ids=range(4),
)
def test_a_file_on_a_full_disk(command, line):
    Path("full.svg").symlink_to("/dev/full")
    code, out, err = command(line)
    assert (code, err.splitlines()[-1]) == (3, "specphase: cannot write full.svg: No space left on device")
    assert ('"actions"' in out) == line.startswith("fuzz")


def allocate_too_much(*_):
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize(
    "allocate", [allocate_too_much, lambda *_: bytearray(1 << 60)], ids=["torch", "python"]
)
@pytest.mark.parametrize(
    ("line", "function"),
    [
        *((line, "executor.engine.pretrained.open_pretrained") for line in RUNNING.values()),
        ("check", "phases.cli.check.check_table"),
        ("diagram", "phases.diagram.to_mermaid"),
        ("fuzz", "phases.cli.fuzz._search"),
    ],
    ids=range(6),
)
def test_no_memory(command, monkeypatch, line, function, allocate):
    monkeypatch.setattr(function, lambda *_, **__: allocate())
    code, _, err = command(line)
    assert (code, err.count("\n")) == (3, 1)
    assert err.startswith("specphase: out of memory")


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('no') }}", "{% if %}", "{{ 1 / 0 }}", "{{ 1 + messages }}"]
)
@pytest.mark.parametrize("name", ["generate", "bench"])
def test_a_failing_chat_template(run, tiny_model, name, template):
    shutil.copytree(tiny_model, "model")
    Path("model/chat_template.jinja").write_text(template)
    Path("p.jsonl").write_text(json.dumps("hi"))
    code, _, err = run(
        name, "--model", "model", "--draft", "none", "--backend", "cpu", "--prompts", "p.jsonl"
    )
    assert code == 2
    assert re.fullmatch(r"specphase: p.jsonl, line 1: .*chat template.*--raw.*\n", err, re.DOTALL)


@pytest.mark.parametrize("name", RUNNING)
def test_advice_and_notes_name_the_commands_own_flags(command, monkeypatch, name):
    def allocate(*_, **__):
        logging.getLogger("specphase").info("raise kv_tokens for more")
        allocate_too_much()

    monkeypatch.setattr(CpuModel, "allocate", allocate)
    code, _, err = command(RUNNING[name])
    flags = {flag for option in typer.main.get_command(app).commands[name].params for flag in option.opts}
    assert {f"--{option.replace('_', '-')}" for option in ENGINE_FLAGS} <= flags
    assert code == 3
    assert "specphase: raise --kv-tokens for more\n" in err
    assert "--kv-tokens" in err.splitlines()[-1]
    assert set(re.findall(r"--[\w-]+", err)) <= flags


def test_the_engine_advises_no_option_that_the_commands_lack():
    """A message may still say what an option must be, since only a caller who gave that option sees it."""
    lacking = {*Options.__annotations__, "threads", "isa"} - {*ENGINE_FLAGS, "distributed"}
    root = Path(executor.__file__).parent
    for path in (path for name in ("backends", "engine", "models") for path in (root / name).rglob("*.py")):
        tree = ast.parse(path.read_text())
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in set(ast.walk(tree)) - docstrings:
            if isinstance(node, ast.Constant) and " " in str(node.value) and " must " not in str(node.value):
                assert as_flags(str(node.value), lacking) == str(node.value), path
