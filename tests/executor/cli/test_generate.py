import functools
import json
import os
import pty
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.tiny_model import CONTEXT
from executor import Engine, SamplingParams
from executor.backends.cpu.model import CpuModel
from phases.check.trace import check_trace
from tests.executor.test_real_model import MODEL

SMALL = ["--model", MODEL, "--draft", "lookup", "--shape", "chain:5", "--backend", "cpu"]
COMMAND = [sys.executable, "-m", "executor.cli", "generate", *SMALL]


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


@pytest.mark.slow
def test_piped_output_is_plain():
    done = subprocess.run(
        [*COMMAND, "--raw", "--max-tokens", "6"], input=b"a b a b a b\r\n", capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, b" a b a b a b\n")
    assert re.search(
        rb"6 tokens on cpu, .* tokens/s, 100% of drafts accepted, .* per target pass\n$", done.stderr
    )


@pytest.mark.slow
def test_a_terminal_shows_drafts_in_colour_and_ctrl_c_exits_cleanly():
    screen, terminal = pty.openpty()
    arguments = [*COMMAND, "--raw", "--max-tokens", "4000", "a b " * 8]
    # A shell starts its background jobs with SIGINT ignored, and their children would inherit that.
    listen = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(arguments, stdout=terminal, stderr=subprocess.PIPE, preexec_fn=listen) as process:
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
        (["hi", "--temperature", "nan"], "--temperature must be"),
        (["hi", "--max-tokens", "0"], "--max-tokens must be"),
        (["hi", "--shape", "tree:[[0],[1,0]]"], "but not its parent [1]"),
        (["hi", "--shape", "chain:65"], "from 1 to 64"),
        (["hi", "--shape", "star"], "--shape takes"),
        (["hi", "--backend", "tpu"], "--backend must be"),
        (["two", "words"], "give one prompt, in quotes"),
        (["hi", "--kv-tokens", "1"], "--kv-tokens must be"),
        (["hi", "--draft-quantize", "int3"], "--draft-quantize must be"),
        (["hi", "--prompts", "p.jsonl"], "not both"),
        (["hi", "--trace", "absent/t.jsonl"], "cannot write"),
        (["--prompts", "absent.jsonl"], "cannot read absent.jsonl"),
        (["word " * 9000], "the context holds 8192"),
    ],
    ids=range(14),
)
@pytest.mark.slow
def test_bad_input_gets_one_line_before_any_weights_load(run, monkeypatch, arguments, message):
    monkeypatch.setattr("executor.models.safetensors_weights.SafetensorsWeights.read", pytest.fail)
    code, out, err = run("generate", *SMALL, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def write_prompts(*lines):
    Path("p.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))


@pytest.fixture
def answers(tiny):
    def answers(*arguments):
        code, out, err = tiny("generate", "--draft", "none", "--json", *arguments)
        assert code == 0, err
        return [json.loads(line) for line in out.splitlines()], err

    return answers


@pytest.fixture(scope="module")
def alone(tiny_model):
    with Engine.from_pretrained(tiny_model, backend="cpu") as engine:
        yield lambda prompt, **options: engine.generate([prompt], SamplingParams(**options))[0].token_ids


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("draft", [[], ["--draft", " Auto"]])
def test_the_default_drafter_suits_any_model_and_is_named(run, tiny_model, draft):
    write_prompts({"prompt": "a" * 20, "logit_bias": {"64": 100}, "max_tokens": 20})
    code, out, err = run(
        "generate", "--model", tiny_model, *draft, "--raw", "--prompts", "p.jsonl", "--shape", "chain:3"
    )
    assert (code, out) == (0, "a" * 20 + "\n")
    assert err.count("specphase: drafting with lookup") == 1
    assert "the cpu back end" in err
    assert "100% of drafts accepted" in err


def test_a_lines_id_system_and_options_are_honoured(answers, alone):
    system = [{"role": "system", "content": "Be brief."}]
    sampled = {"temperature": 0.9, "top_k": 20, "seed": 5, "max_tokens": 9}
    write_prompts(
        "hi",
        {"id": "b", "prompt": "hi", "system": "Be brief."},
        {"id": 0, "messages": user("hi"), "system": "Be brief.", **sampled},
        {"prompt": "hi", "logit_bias": {"7": 100}, "max_tokens": None},
        {"prompt": "hi", "top_p": 0.95},
    )
    printed, _ = answers("--prompts", "p.jsonl", "--max-tokens", 6, "--seed", 1)
    assert [(r["index"], r["id"]) for r in printed] == [(0, None), (1, "b"), (2, 0), (3, None), (4, None)]
    assert [r["token_ids"] for r in printed] == [
        alone(user("hi"), max_tokens=6),
        alone(system + user("hi"), max_tokens=6),
        alone(system + user("hi"), **sampled),
        [7] * 6,
        alone(user("hi"), max_tokens=6, top_p=0.95, seed=1),
    ]
    assert printed[0]["token_ids"] != printed[1]["token_ids"]


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        ({"max_tokens": "9"}, [], "max_tokens must be a whole number"),
        ({"min_tokens": 9}, ["--max-tokens", 4], "min_tokens must be"),
        ({"logit_bias": {"x": 1}}, [], "a token id in logit_bias"),
        ({"logit_bias": {"999": 1}}, [], "a token id in logit_bias"),
        ({"regex": "(a"}, [], ""),
        ({"system": "s"}, ["--raw"], '"system" needs the chat template'),
        ({"system": "s", "prompt": [1, 2]}, [], '"system" needs the chat template'),
        ({"system": "s", "prompt": [{"role": "system", "content": "t"}]}, [], 'give "system" or'),
        ({"prompt": "x" * 99}, ["--kv-tokens", 64], "the prompt has"),
    ],
)
@pytest.mark.parametrize("command", ["generate", "bench"])
def test_a_bad_line_is_named_before_any_line_runs(tiny, command, line, flags, message):
    write_prompts("fine", {"prompt": "hi"} | line)
    code, out, err = tiny(command, "--draft", "none", "--prompts", "p.jsonl", *flags)
    assert (code, out) == (2, "")
    assert f"specphase: p.jsonl, line 2: {message}" in err


@pytest.mark.parametrize(
    ("line", "flags", "length", "note"),
    [
        ({}, [], CONTEXT - 2, f"cut at the end of the context of {CONTEXT} tokens"),
        ({}, ["--max-tokens", 3], 3, "cut by --max-tokens 3"),
        ({"max_tokens": 4}, ["--max-tokens", 3], 4, 'cut by its "max_tokens"'),
        ({}, ["--kv-tokens", 32], 30, "cut when the KV pool of 32 tokens was full (--kv-tokens)"),
    ],
)
def test_an_answer_runs_to_the_end_and_a_cut_is_explained(answers, line, flags, length, note):
    endless = {"prompt": [1, 2], "ignore_eos": True} | line
    write_prompts({"prompt": "hi", "regex": "a"}, endless, endless)
    printed, err = answers("--raw", "--prompts", "p.jsonl", *flags)
    assert [len(result["token_ids"]) for result in printed[1:]] == [length] * 2
    assert [text for text in err.splitlines() if " cut " in text] == [
        f"specphase: p.jsonl, line 2 and 1 more: the answer was {note}"
    ]


@pytest.fixture
def stdin(monkeypatch):
    """Make standard input a pipe that holds some text, and stays open unless told otherwise."""
    reading, writing = os.pipe()
    with open(reading, encoding="latin-1") as reader, open(writing, "wb", buffering=0) as writer:
        monkeypatch.setattr(sys, "stdin", reader)
        yield writer


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [([], "雨"), (["-"], "雨"), (["Say:", "-"], "Say:\n\n雨"), (["-", "Why?"], "雨\n\nWhy?")],
)
def test_piped_input_is_utf_8_and_goes_where_the_dash_is(answers, alone, stdin, arguments, prompt):
    stdin.write("雨\n".encode())
    stdin.close()
    (printed,), err = answers("--raw", "--max-tokens", 6, *arguments)
    assert (printed["prompt_tokens"], printed["token_ids"]) == (
        len(prompt.encode()),
        alone(prompt, max_tokens=6),
    )
    assert "not read" not in err


@pytest.mark.parametrize("piped", [b"", b"a document"])
@pytest.mark.parametrize("arguments", [["hi"], ["--prompts", "p.jsonl"]])
def test_other_piped_input_is_mentioned_but_neither_read_nor_waited_for(answers, stdin, piped, arguments):
    write_prompts("hi")
    stdin.write(piped)
    _, err = answers("--max-tokens", 1, *arguments)
    assert err.count("standard input was not read") == bool(piped)
    stdin.close()
    assert sys.stdin.read() == piped.decode()


def test_output_is_utf_8_whatever_the_locale(tiny, monkeypatch):
    write_prompts({"prompt": "hi", "regex": "你好"})
    with open("out.txt", "w", encoding="latin-1") as out, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        assert tiny("generate", "--draft", "none", "--prompts", "p.jsonl")[0] == 0
    assert Path("out.txt").read_bytes() == "你好\n".encode()


@pytest.fixture
def earlier_trace(tiny):
    assert tiny("generate", "--draft", "none", "hi", "--max-tokens", 2, "--trace", "run.jsonl")[0] == 0
    return Path("run.jsonl").read_text()


def test_a_trace_is_replaced_only_by_a_run_that_succeeds(tiny, earlier_trace, monkeypatch):
    again = ["generate", "--draft", "none", "hi", "--max-tokens", 5, "--trace", "run.jsonl"]
    Path("no-model").mkdir()
    assert tiny(*again, "--model", "no-model")[0] == 2
    assert sorted(os.listdir()) == ["no-model", "run.jsonl"]

    def fail_after_start_up(engine, *arguments, submit=Engine.submit):
        patch.setattr(CpuModel, "_plan", lambda *_: 1 / 0)
        return submit(engine, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "submit", fail_after_start_up)
        code, _, err = tiny(*again)
    assert (code, Path("run.jsonl").read_text()) == (1, earlier_trace)
    assert "specphase: the request failed: ZeroDivisionError" in err
    assert "run.jsonl is unchanged" in err
    assert "ZeroDivisionError" in Path("run.jsonl.partial").read_text()

    assert tiny(*again)[0] == 0
    assert len(Path("run.jsonl").read_text()) > len(earlier_trace)
    assert check_trace("run.jsonl").ok


@pytest.mark.parametrize("name", ["p.jsonl", "link.jsonl", "{model}/config.json"])
def test_a_trace_never_overwrites_an_input(tiny, tiny_model, name):
    write_prompts("hi")
    Path("link.jsonl").symlink_to("p.jsonl")
    before = (path := Path(name.format(model=tiny_model))).read_bytes()
    code, _, err = tiny("generate", "--draft", "none", "--prompts", "p.jsonl", "--trace", path)
    assert (code, path.read_bytes()) == (2, before)
    assert "which is not a trace" in err
