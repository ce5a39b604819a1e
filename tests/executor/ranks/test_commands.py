"""These tests run `generate` and `serve` as several ranks."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys

import openai
import pytest
from transformers import AutoTokenizer

from executor import Engine, SamplingParams
from phases.check.trace import check_trace
from tests.executor.models.families import build
from tests.executor.ranks.launch import LOOPBACK, SECONDS, environment, free_port
from tests.executor.test_real_model import MODEL

pytestmark = pytest.mark.slow

PROMPTS = ["one two one two one", "a much longer prompt, " * 5, "x", "the end", "and another"]
PARAMS = SamplingParams(max_tokens=12, temperature=0.8, seed=4)
SPECPHASE = ["-m", "executor.cli"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory, tokenizer = tmp_path_factory.mktemp("model"), AutoTokenizer.from_pretrained(MODEL)
    build("granitemoe", vocab_size=len(tokenizer)).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def expected(model):
    with Engine.from_pretrained(model, backend="cpu") as engine:
        return engine.generate(PROMPTS, PARAMS)


def options(model):
    return ["--model", str(model), "--draft", str(model), "--shape", "chain:3", "--backend", "cpu"]


def test_generate_under_torchrun_prints_every_result_once_and_in_order(model, expected, tmp_path):
    own = {"id": "last", "prompt": "x", "logit_bias": {"7": 100}, "max_tokens": 4}
    (prompts := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, [*PROMPTS, own])))
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    sampling = ["--raw", "--max-tokens=12", "--temperature=0.8", "--seed=4", "--json"]
    files = ["--prompts", prompts, "--trace", tmp_path / "run.jsonl"]
    generate = [*SPECPHASE, "generate", *options(model), *sampling, *files]
    done = subprocess.run(
        [sys.executable, *torchrun, f"--master-port={free_port()}", *generate],
        env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=SECONDS,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
    *printed, last = [json.loads(line) for line in done.stdout.splitlines()]
    assert (last["index"], last["id"], last["token_ids"]) == (5, "last", [7] * 4)
    assert [(r["token_ids"], r["text"]) for r in printed] == [(r.token_ids, r.text) for r in expected]
    assert all(result["stats"]["accepted"] for result in printed)
    assert (
        done.stderr.count("64 tokens on cpu") == done.stderr.count("specphase: rank 1 waits for all 2") == 1
    )

    traces = sorted(tmp_path.glob("run.*"))
    assert [path.name for path in traces] == ["run.rank0.jsonl", "run.rank1.jsonl"]
    assert all('"requests":[0,1' in path.read_text() for path in traces)
    assert (check_trace(*traces).ok, check_trace(traces[0]).ok) == (True, False)
    subprocess.run([sys.executable, *SPECPHASE, "diagram", *traces, "-o", tmp_path / "run.html"], check=True)
    assert "run.rank0.jsonl and 1 more" in (tmp_path / "run.html").read_text()


def two_free_ports():
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", (port := free_port()) + 1)):
            return port


@pytest.mark.parametrize("ending", ["drained", "killed"])
def test_serve_has_a_port_for_each_rank(model, expected, ending):
    port, meeting = two_free_ports(), free_port()
    command = [sys.executable, *SPECPHASE, "serve", *options(model), f"--port={port}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        servers = []
        for rank in range(2):
            servers.append(
                stack.enter_context(
                    subprocess.Popen(command, env=os.environ | environment(rank, 2, meeting), **pipes)
                )
            )
            stack.callback(servers[-1].kill)
        urls = [server.stdout.readline().split()[-1] for server in servers]
        assert urls == [f"http://127.0.0.1:{port + rank}/v1" for rank in range(2)]

        def answer(rank):
            with openai.OpenAI(base_url=urls[rank], api_key="none", max_retries=0, timeout=SECONDS) as client:
                settings = {"max_tokens": 12, "temperature": 0.8, "extra_body": {"seed": 4}}
                return (
                    client.completions.create(model=str(model), prompt=PROMPTS[rank], **settings)
                    .choices[0]
                    .text
                )

        assert [answer(0), answer(1)] == [result.text for result in expected[:2]]
        if ending == "killed":
            servers[1].kill()
            assert servers[0].wait(SECONDS) == 1
            assert "specphase: rank 0 has lost another rank" in servers[0].stderr.read()
        else:
            servers[1].send_signal(signal.SIGTERM)
            with pytest.raises(subprocess.TimeoutExpired):
                servers[1].wait(1)
            assert answer(0) == expected[0].text  # A rank that has closed its port lends its experts.
            servers[0].send_signal(signal.SIGTERM)
            assert [server.wait(SECONDS) for server in servers] == [0, 0]
