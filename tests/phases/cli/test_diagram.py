import subprocess
import sys
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from phases import InvalidInputError
from phases.cli.diagram import diagram

ROOT = Path(__file__).parents[3]
TRACE = ROOT / "tests/phases/check/trace/version-1.jsonl"
MACHINE = ROOT / "tests/phases/machine/version-1.toml"
app = typer.Typer()
app.command()(diagram)


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("", "phases.mmd"),
        ("--format DOT", "phases.dot"),
        ("--view requests", "requests.mmd"),
        ("--view buffers", "buffers.mmd"),
        ("--view tree", "tree.mmd"),
        ("--drafter model --overlap", "phases-model-overlap.mmd"),
    ],
)
def test_it_prints_what_is_committed(arguments, name):
    assert run(*arguments.split()) == (ROOT / "diagrams" / name).read_text(encoding="utf-8")


def test_files_take_their_format_from_their_name(tmp_path):
    run("--all", "all")
    assert {p.name for p in (tmp_path / "all").iterdir()} == {p.name for p in (ROOT / "diagrams").iterdir()}
    assert run("-o", "new/phases.DOT") == ""
    assert Path("new/phases.DOT").read_bytes() == Path("all/phases.dot").read_bytes()
    run(TRACE, "-o", "run.html")
    assert Path("run.html").read_text(encoding="utf-8").startswith("<!doctype html>")


def test_our_table_is_exported_drawn_and_compared():
    run("-o", "ours.toml")
    committed = (ROOT / "examples/machines/specphase.toml").read_text()
    assert Path("ours.toml").read_text() == committed, (
        "run `specphase diagram -o examples/machines/specphase.toml`"
    )
    assert run("--table", "ours.toml", "--drafter", "head") == run("--drafter", "head")
    assert "The two machines do the same" in run("--against", "ours.toml")
    assert "<b>+ START</b>" in run("--table", MACHINE, "--against", "ours.toml", "--format", "dot")


def test_a_page_holds_its_trace_to_the_table():
    run(TRACE, "-o", "plain.html")
    run(TRACE, "--table", MACHINE, "-o", "held.html")
    assert '"START"' in Path("held.html").read_text(encoding="utf-8")
    assert '"START"' not in Path("plain.html").read_text(encoding="utf-8")


def test_options_reach_the_drawing():
    assert "max_draft_len 2, max_total_draft_tokens 3" in run("--shape", "tree:[[0],[1],[0,0]]")
    plain = run("--view", "buffers", "--drafter", "none")
    assert "DECODE" in plain
    assert "VERIFY" not in plain
    assert "features" not in plain
    table = ["--table", "examples.disaggregated_prefill:DISAGGREGATED"]
    assert "transfer_due" in run(*table)
    assert "transfer_due" in run(*table, "--drafter", "none")
    assert "DRAFT" not in run(*table, "--drafter", "none")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run.jsonl", "-o run.html"),
        ("run.jsonl -o run.jsonl", "-o run.html"),
        ("run.jsonl -o run.html", "cannot read run.jsonl"),
        ("run.jsonl -o run.html --drafter none", "--drafter does not apply to a trace"),
        ("--view requests --shape chain:2", "--shape does not apply"),
        ("--overlap", "needs --drafter"),
        ("--shape auto", "no fixed tree"),
        ("--shape tree:[[0,0]]", "not its parent"),
        ("-o phases.png", "give --format"),
        ("-o . --format dot", "cannot write"),
        ("mine.toml", "--table mine.toml"),
        ("--against mine.toml -o out.svg", "cannot read mine.toml"),
        ("--against mine.toml --drafter none", "--drafter does not apply to --against"),
        ("--against mine.toml --view buffers", "--against does not apply"),
        ("--drafter none -o out.toml", "--drafter does not apply to a machine file"),
        (f"--table {MACHINE} --view buffers", "loop cannot run"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        run(*arguments.split())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "content", "arguments"),
    [
        ("run.html", TRACE.read_text(), "run.html"),
        ("own_table.py", "from phases import TABLE", "--table own_table:TABLE --format dot"),
        ("mine.toml", MACHINE.read_text(), "--table mine.toml"),
        ("mine.toml", MACHINE.read_text(), "--against mine.toml --format dot"),
    ],
    ids=["trace", "table", "machine", "against"],
)
def test_it_never_overwrites_an_input(name, content, arguments):
    Path(name).write_text(content)
    with pytest.raises(InvalidInputError, match="it is an input"):
        run(*arguments.split(), "-o", name)
    assert Path(name).read_text() == content


def test_it_never_imports_torch(tmp_path):
    code = (
        "import sys, pathlib; from phases.cli.diagram import diagram; diagram();"
        "trace, page = map(pathlib.Path, sys.argv[1:]); diagram([trace], page);"
        "assert not {'torch', 'jsonschema'} & set(sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, TRACE, tmp_path / "run.html"], cwd=ROOT, capture_output=True
    )
    assert done.returncode == 0, done.stderr
