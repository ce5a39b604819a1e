"""specphase-tools is the package `phases` alone, and installs without torch or a compiler."""

import ast
import importlib.metadata
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from phases.cli import without_engine
from tests.phases.probe.mock import MockEngine, serving

ROOT = Path(__file__).parents[1]
FULL, TOOLS = (
    tomllib.loads((path / "pyproject.toml").read_text())["project"] for path in (ROOT, ROOT / "tools")
)


def test_the_tools_require_what_phases_imports_at_the_engines_versions():
    imported = set()
    for path in (ROOT / "phases").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = (
                    [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]
                )
                imported |= {module.partition(".")[0] for module in modules}
    owners = importlib.metadata.packages_distributions()
    needed = {
        owners[name][0].lower().replace("_", "-") for name in imported - {"phases", *sys.stdlib_module_names}
    }
    assert {re.match(r"[\w-]+", line)[0].replace("_", "-") for line in TOOLS["dependencies"]} == needed
    assert set(TOOLS["dependencies"]) <= set(FULL["dependencies"])
    assert all(TOOLS[field] == FULL[field] for field in ("version", "requires-python", "license"))


def test_both_commands_have_the_same_subcommands():
    import typer

    from executor.cli import app

    assert {*typer.main.get_command(app).commands} == {*typer.main.get_command(without_engine.app).commands}


@pytest.fixture
def refusal(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["specphase", *line.split()])
        with pytest.raises(SystemExit, match="2"):
            without_engine.main()
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("line", ["generate --draft none hi", "serve --help", "bench", "check --model m"])
def test_the_engines_commands_say_what_to_install(refusal, line):
    assert re.match(f"specphase: {line.split()[0]}.* needs the engine.*`pip install ", refusal(line))


def test_both_distributions_together_are_refused(refusal, monkeypatch, tmp_path):
    for name in ("specphase", "specphase_tools"):
        (tmp_path / f"{name}-0.1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert "pip uninstall specphase specphase-tools" in refusal("diagram")


@pytest.mark.slow
def test_the_documented_command_installs_working_tools(tmp_path):
    assert "pip install ./tools" in (ROOT / "docs/engine.md").read_text()
    environment = os.environ | {"PYTHONPATH": "", "CC": "false", "CXX": "false"}

    def run(*line, cwd=tmp_path):
        done = subprocess.run(line, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python, specphase = tmp_path / "venv/bin/python", tmp_path / "venv/bin/specphase"
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-compile", "./tools", cwd=ROOT)
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    assert not [name for name in ("torch", "numpy", "executor") if (site / name).exists()]
    sources = [path.relative_to(ROOT) for path in (ROOT / "phases").rglob("*") if path.is_file()]
    assert not [path for path in sources if path.suffix != ".pyc" and not (site / path).exists()]

    trace = ROOT / "tests/phases/check/trace/version-1.jsonl"
    run(specphase, "check", trace)
    run(specphase, "check", ROOT / "tests/phases/machine/version-1.toml")
    run(specphase, "diagram", trace, "-o", "run.html")
    assert "VERIFY" in run(specphase, "diagram")
    assert "Nothing found." in run(specphase, "fuzz", "--examples", "3")
    with serving(MockEngine()) as server:
        assert "Nothing found." in run(specphase, "probe", "--url", server.url, "--requests", "40")
