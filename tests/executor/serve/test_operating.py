"""These tests cover the log, the sampling defaults, and the command's flags and start-up."""

import json
import logging
import re
import socket

import httpx2
import pytest
import uvicorn

from benchmarks.tiny_model import write_tiny_model
from executor.cli import engine_options
from executor.cli.serve import serve
from tests.executor.serve.clients import QUESTION, Caller


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "specphase.serve")
    return lambda level: [
        r.getMessage() for r in caplog.records if (r.name, r.levelname) == ("specphase.serve", level)
    ]


def test_each_request_gets_a_line_without_its_text(caller_of, log):
    caller = caller_of(api_key="secret")
    caller.complete({"x-api-key": "secret"}, prompt="secret words", ignore_eos=True, stream=True)
    caller.complete()
    caller.get("/a%0A%1B[2J?key=secret")
    assert [re.sub(r" in \d+\.\d\d s", "", line) for line in log("INFO")] == [
        "127.0.0.1 POST /v1/completions 200: "
        "2 prompt tokens (0 cached), 2 output tokens (0 from drafts), length",
        "127.0.0.1 POST /v1/completions 401",
        "127.0.0.1 GET /a%0A%1B%5B2J 404",
    ]


def test_a_field_that_asks_for_nothing_is_accepted_in_silence(clients, log):
    earlier = {"role": "assistant", "content": "No.", "parsed": {"a": 1}, "annotations": [], "refusal": None}
    options = {
        "store": True,
        "service_tier": "auto",
        "prompt_cache_key": "a",
        "top_p": 0,
        "modalities": ["text"],
    }
    extra = {"keep_alive": "5m", "cache_control": {"type": "ephemeral"}, "cache_salt": "a"}
    turn = clients.chat([earlier, QUESTION | {"name": "Ann"}], tools=[], **options, extra_body=extra)
    assert (turn.answer.text, log("WARNING")) == ("Yes.", [])
    assert clients.responses(tools=[{"type": "web_search"}]).answer.text == "Yes."
    assert "tools of type web_search" in log("WARNING")[0]


def test_an_unknown_field_is_logged_once_and_the_log_is_bounded(caller_of, log):
    caller = caller_of()
    for _ in range(2):
        assert caller.complete(colour="secret", stream_options={"a\nb\x1b": 1}).status_code == 200
    assert log("WARNING") == ["requests have what this server ignores: 'a%0Ab%1B', 'colour'"]
    for batch in range(20):
        caller.complete(model="other", **{f"x{batch}-{number}": 0 for number in range(100)})
    assert "".join(log("WARNING")).count("'") == 2 * 256


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize(
    ("flags", "expected"), [({}, (0.5, 0.75, 7, 3)), ({"generation_config": False}, (1, 1, 7, None))]
)
def test_the_command_loads_behind_a_503_and_takes_its_flags(
    tmp_path, monkeypatch, submitted, flags, expected
):
    settings = {"do_sample": True, "temperature": 0.5, "top_p": 0.75, "top_k": 20, "max_new_tokens": 3}
    (write_tiny_model(tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    listener, replies = socket.create_server(("127.0.0.1", 0)), []
    open_engine, run = engine_options.open_engine, uvicorn.Server.run

    def ask_and_open(*arguments, **options):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/health"
        replies.append(httpx2.get(url, trust_env=False, timeout=30))
        return open_engine(*arguments, **options)

    def ask_or_run(server, sockets):
        if sockets != [listener]:
            return run(server, sockets)
        with Caller(server.config.app) as caller:
            body = {"model": "short", "messages": [QUESTION], "top_k": 7}
            replies.append(caller.post("/v1/messages", json=body, headers={"origin": "https://page.invalid"}))
        return listener.close()

    monkeypatch.delenv("SPECPHASE_API_KEY", raising=False)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: listener)
    monkeypatch.setattr(engine_options, "open_engine", ask_and_open)
    monkeypatch.setattr(uvicorn.Server, "run", ask_or_run)
    serve(str(tmp_path), "none", served_model_name="short", cors_origin=["https://page.invalid"], **flags)
    assert [reply.status_code for reply in replies] == [503, 200]
    params = submitted[0][1]
    assert (params.temperature, params.top_p, params.top_k, params.max_tokens) == expected
