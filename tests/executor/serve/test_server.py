"""These tests run the official client against `specphase serve`."""

import ast
import json
import signal
import socket
import time
from pathlib import Path

import openai
import pydantic
import pytest

import executor.serve
from benchmarks.server import serving
from tests.executor.test_real_model import MODEL

# The client calls /v1/completions deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]
ASK = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server():
    with serving(
        "--model", MODEL, "--draft", "lookup", "--shape", "chain:4", "--max-requests", "4"
    ) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=server.url, api_key=server.api_key, max_retries=0)


def chat(client, **options):
    defaults = {"model": MODEL, "messages": ASK, "max_tokens": 10, "temperature": 0}
    return client.chat.completions.create(**defaults | options)


def endless(client, **options):
    return chat(client, **{"max_tokens": 4000, "extra_body": {"ignore_eos": True}, "stream": True} | options)


def wait_until_idle(server):
    for _ in range(300):
        metrics = server.metrics()
        if metrics["specphase_unfinished_requests"] == metrics["specphase_kv_pages held"] == 0:
            return metrics
        time.sleep(0.05)
    pytest.fail("requests are still running")


def test_models_and_health(server, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]
    assert server.url.startswith("http://127.0.0.1:")
    assert json.loads(server.get("/health")) == {"status": "ok"}


def test_a_chat_and_its_second_turn(client):
    reply = chat(client, max_tokens=30, stop=None, user="someone")
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    (choice,) = reply.choices
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert "Paris" in choice.message.content
    follow_up = {"role": "user", "content": [{"type": "text", "text": "And of Spain?"}]}
    messages = [*ASK, choice.message.model_dump(), follow_up]
    second = chat(client, messages=messages, max_completion_tokens=2, user="someone")
    assert second.usage.prompt_tokens_details.cached_tokens > reply.usage.total_tokens - 17
    assert (second.usage.completion_tokens, second.choices[0].finish_reason) == (2, "length")


def test_streamed_choices_equal_whole_ones(client):
    options = {
        "model": MODEL,
        "messages": ASK,
        "n": 2,
        "seed": 4,
        "max_tokens": 8,
        "logprobs": True,
        "top_logprobs": 2,
    }
    whole = client.chat.completions.create(**options, temperature=1.5)
    with client.chat.completions.stream(
        **options, temperature=1.5, stream_options={"include_usage": True}
    ) as stream:
        list(stream)
        joined = stream.current_completion_snapshot
    texts = [choice.message.content for choice in whole.choices]
    assert [(c.message.role, c.message.content) for c in joined.choices] == [
        ("assistant", text) for text in texts
    ]
    assert texts[0] != texts[1]
    assert joined.usage.total_tokens == whole.usage.total_tokens
    records = whole.choices[1].logprobs.content
    assert joined.choices[1].logprobs.content == records
    assert bytes(byte for record in records for byte in record.bytes).decode(errors="replace") == texts[1]
    assert all(r.top_logprobs[0].logprob >= max(r.logprob, r.top_logprobs[1].logprob) for r in records)


def test_completions_with_several_prompts_a_stop_and_logprobs(client):
    options = {
        "model": MODEL,
        "prompt": ["1, 2, 3,", "a b a b a"],
        "temperature": 0,
        "stop": "6",
        "logprobs": 1,
    }
    reply = client.completions.create(**options)
    openai.types.Completion.model_validate(reply.to_dict())
    counted, repeated = reply.choices
    assert (counted.text, counted.finish_reason, repeated.finish_reason) == (" 4, 5, ", "stop", "length")
    assert repeated.logprobs.text_offset == list(range(0, 32, 2))
    assert "".join(repeated.logprobs.tokens) == repeated.text
    chunks = [chunk.choices[0] for chunk in client.completions.create(**options, stream=True)]
    assert ["".join(c.text for c in chunks if c.index == index) for index in (0, 1)] == [
        counted.text,
        repeated.text,
    ]
    assert client.completions.create(model=MODEL, prompt=[33, 28], max_tokens=1).usage.prompt_tokens == 2


def test_response_formats(client):
    class Answer(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)
        large: bool

    parsed = client.chat.completions.parse(model=MODEL, messages=ASK, response_format=Answer, temperature=0)
    assert isinstance(parsed.choices[0].message.parsed, Answer)
    assert chat(client, response_format={"type": "json_object"}).choices[0].message.content.startswith("{")
    assert chat(client, extra_body={"regex": "yes|no"}).choices[0].message.content in ("yes", "no")


def test_a_prediction_is_a_draft_and_changes_nothing(client):
    options = {"messages": [{"role": "user", "content": "Describe a lake."}], "max_tokens": 40}
    plain = chat(client, **options)
    text = plain.choices[0].message.content
    predicted = chat(
        client, **options, prediction={"type": "content", "content": text[:-30] + " but then no more"}
    )
    details = predicted.usage.completion_tokens_details
    assert predicted.choices[0].message.content == text
    assert (details.accepted_prediction_tokens > 15, details.rejected_prediction_tokens > 0) == (True, True)
    assert plain.usage.completion_tokens_details.accepted_prediction_tokens == 0


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ({"model": "other"}, 404, "not served"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "tools"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "messages.0.content"),
        ({"messages": []}, 400, "messages"),
        ({"n": 17}, 400, "n: "),
        ({"n": 5}, 400, "from 0 to 4"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"stop": ["x"] * 65}, 400, "at most 64"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"messages": [{"role": "user", "content": "word " * 9000}]}, 400, "the context holds 8192"),
        ({"messages": [{"role": "user", "content": "x" * (3 << 20)}]}, 413, "larger than"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "x" * 40_000}}}},
            400,
            "32768",
        ),
        (
            {
                "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}},
                "stream": True,
            },
            400,
            "json_schema",
        ),
    ],
    ids=range(15),
)
def test_refusals_have_openais_shape(client, options, status, message):
    with pytest.raises(openai.APIStatusError) as caught:
        chat(client, **options)
    assert (caught.value.status_code, caught.value.type) == (status, "invalid_request_error")
    assert message in caught.value.body["message"]


def test_a_wrong_key_an_unknown_route_and_a_broken_body(client):
    with pytest.raises(openai.AuthenticationError) as caught:
        chat(client.with_options(api_key="wrong"))
    assert caught.value.code == "invalid_api_key"
    with pytest.raises(openai.NotFoundError) as caught:
        client.embeddings.create(model=MODEL, input="x")
    assert caught.value.type == "invalid_request_error"
    for content in (b"{", b"[" * 10_000, b"\xff"):
        with pytest.raises(openai.BadRequestError, match="Invalid JSON"):
            client.post("/chat/completions", cast_to=object, content=content)


def test_a_full_queue_is_a_429_and_a_disconnect_aborts(server, client):
    with endless(client, n=4) as stream:
        next(stream)
        with pytest.raises(openai.RateLimitError):
            chat(client)
    wait_until_idle(server)
    with pytest.raises(openai.APITimeoutError):
        endless(client.with_options(timeout=0.5), stream=False)
    wait_until_idle(server)


def test_metrics(server, client):
    client.completions.create(model=MODEL, prompt="a b " * 20 + "a", temperature=0)
    metrics = wait_until_idle(server)
    assert 0 < metrics["specphase_accepted_tokens_total"] <= metrics["specphase_drafted_tokens_total"]
    for name in (
        "phase_seconds_total VERIFY",
        "transitions_total DRAFT VERIFY",
        "kv_pages cached",
        "kv_pages free",
    ):
        assert metrics[f"specphase_{name}"] > 0


def test_sigterm_drains():
    with serving("--model", MODEL, "--draft", "none") as server:
        client = openai.OpenAI(base_url=server.url, api_key=server.api_key)
        stream = endless(client, max_tokens=100)
        next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", client.base_url.port))


def test_the_server_uses_only_the_public_interface():
    nodes = [
        n
        for path in Path(executor.serve.__file__).parent.glob("*.py")
        for n in ast.walk(ast.parse(path.read_text()))
    ]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    ours = {name for name in modules if name.split(".")[0] in ("executor", "phases")}
    assert {name for name in ours if not name.startswith("executor.serve")} == {"executor", "phases"}
