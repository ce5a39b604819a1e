import json
import os
import pty
import re
import signal
import subprocess
import sys

import pytest

from executor.cli import main
from executor.cli.prompts_file import read_prompts
from phases import InvalidInputError
from phases.check.trace import check_trace
from tests.executor.test_real_model import MODEL

SMALL = ["--model", MODEL, "--draft", "lookup", "--shape", "chain:5", "--backend", "cpu"]
COMMAND = [sys.executable, "-m", "executor.cli", "generate", *SMALL]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["specphase", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text('{"prompt": "a b a b a b", "task": "[b]"}\n"1, 2, 3,"\n')
    return path


def test_results_come_in_order_and_the_trace_passes(run, prompts, tmp_path):
    trace = tmp_path / "run.jsonl"
    code, out, _ = run(
        "generate", *SMALL, "--raw", "--prompts", prompts, "--max-tokens", 6, "--json", "--trace", trace
    )
    assert code == 0
    assert [json.loads(line)["text"] for line in out.splitlines()] == [" a b a b a b", " 4, 5,"]
    assert check_trace(trace).ok


def test_piped_output_is_plain():
    done = subprocess.run(
        [*COMMAND, "--raw", "--max-tokens", "6"], input=b"a b a b a b\r\n", capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b" a b a b a b\n")
    assert re.search(
        rb"6 tokens on cpu, .* tokens/s, 100% of drafts accepted, .* per target pass\n$", done.stderr
    )


def test_a_terminal_shows_drafts_in_colour_and_ctrl_c_exits_cleanly():
    screen, terminal = pty.openpty()
    arguments = [*COMMAND, "--raw", "--max-tokens", "4000", "a b " * 8]
    with subprocess.Popen(arguments, stdout=terminal, stderr=subprocess.PIPE) as process:
        os.close(terminal)
        shown = b""
        while b"\x1b[32m b" not in shown:
            shown += os.read(screen, 1024)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.stderr.read()
    os.close(screen)
    assert process.returncode == 130


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([" "], "the prompt is empty"),
        (["hi", "--temperature", "nan"], "temperature must be"),
        (["hi", "--max-tokens", "0"], "max_tokens must be"),
        (["hi", "--shape", "tree:[[0],[1,0]]"], "but not its parent [1]"),
        (["hi", "--shape", "chain:65"], "from 1 to 64"),
        (["hi", "--shape", "star"], "--shape takes"),
        (["hi", "--backend", "tpu"], "backend must be"),
        (["hi", "--prompts", "p.jsonl"], "not both"),
        (["hi", "--trace", "absent/t.jsonl"], "cannot write"),
        (["--prompts", "absent.jsonl"], "cannot read absent.jsonl"),
        (["word " * 9000], "the context holds 8192"),
    ],
    ids=range(11),
)
def test_bad_input_gets_one_line_before_any_weights_load(run, monkeypatch, arguments, message):
    monkeypatch.setattr("executor.models.safetensors_weights.SafetensorsWeights.read", pytest.fail)
    code, out, err = run("generate", *SMALL, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_prompts_file_as_people_save_it(tmp_path):
    path = tmp_path / "p.jsonl"
    path.write_bytes(
        '\ufeff{"Prompt": "é\u2028x", "TASK": "t"}\r\n\r\n  \r\n{"messages": [{}]}\r\n[1, 2]'.encode()
    )
    assert [(p.content, p.task) for p in read_prompts(path)] == [
        ("é\u2028x", "t"),
        ([{}], "all"),
        ([1, 2], "all"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'"a"\n\n{"prompt": ', "line 3: not valid JSON"),
        (b'{"text": "a"}', 'line 1: expected either "prompt"'),
        (b'{"prompt": 5}', "line 1: expected"),
        (b"[" * 100_000, "line 1: not valid JSON"),
        ('"a"'.encode("utf-16"), "not UTF-8"),
        (b"\n", "holds no prompts"),
    ],
    ids=range(6),
)
def test_a_malformed_prompts_file_is_explained(tmp_path, content, message):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(InvalidInputError, match=message):
        read_prompts(tmp_path / "p.jsonl")
