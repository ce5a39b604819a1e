import json
import sys
from pathlib import Path

import psutil
import pytest

from executor.cli import engine_options

STAND_IN = Path(__file__).parents[1] / "bench" / "stand_in_llama_server.py"


@pytest.fixture
def bench(run, tiny_model, monkeypatch):
    """Our engine opens the tiny model, whatever the file holds."""
    Path("model.gguf").touch()
    Path("p.jsonl").write_text('"a b"\n"c"\n')
    Path("server").write_text(f"#!{sys.executable}\n{STAND_IN.read_text()}")
    Path("server").chmod(0o700)
    opened = engine_options.open_engine
    monkeypatch.setattr(engine_options, "open_engine", lambda _, *a, **k: opened(str(tiny_model), *a, **k))
    flags = ["--model", "model.gguf", "--backend", "cpu", "--prompts", "p.jsonl", "--max-tokens", 3]
    return lambda *arguments: run("bench", *flags, *arguments)


def logged():
    return [json.loads(line) for line in Path("log").read_text().splitlines()]


def test_llama_cpp_takes_turns_on_the_same_file_and_tokens(bench):
    code, out, _ = bench("--llama-cpp", "./server --log log", "--context", 9, "--batch", 2, "--json")
    report, name = json.loads(out), "llama.cpp --log log"
    assert (code, report["peer_modes"], name in report["per_batch"]["2"]) == (0, [name], False)
    theirs, ours = report["overall"][name], report["overall"]["plain"]
    assert (theirs["decode_tok_s"], theirs["prefill_tok_s"]) == pytest.approx((4, 100))
    assert ours["over"][name]["decode_tok_s"]["overall"] == pytest.approx(ours["decode_tok_s"] / 4)
    assert list(report["overall"]["speculative"]["over"]) == ["plain", name]

    flags, _, *requests = logged()
    assert (flags["--model"], flags["--threads"]) == ("model.gguf", str(report["setup"]["threads"]))
    assert [request["ignore_eos"] for request in requests] == [False, False, True]
    assert requests[-1]["prompt"] == list(range(9))
    assert not psutil.pid_exists(flags["pid"])


def test_a_server_that_fails_gives_no_figures_and_is_stopped(bench):
    code, out, err = bench("--llama-cpp", "./server --log log --fail 1")
    assert (code, out, "llama.cpp: HTTPError" in err) == (1, "", True)
    assert not psutil.pid_exists(logged()[0]["pid"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--llama-cpp", "./absent"], "must start with the program"),
        (["--llama-cpp", ""], "must start with the program"),
        (["--llama-cpp", "./server 'open"], "No closing quotation"),
        (["--llama-cpp", "./server", "--model", "org/model"], "GGUF file's path"),
        (["--llama-cpp", "./server", "--prompts", "filtered.jsonl"], "may set only"),
        (["--llama-cpp", "./server --crash 1"], "failed to load model"),
    ],
)
def test_bad_input_gets_one_line(bench, arguments, message):
    Path("filtered.jsonl").write_text('{"prompt": "a", "top_k": 3}')
    code, out, err = bench("--draft", "lookup", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
