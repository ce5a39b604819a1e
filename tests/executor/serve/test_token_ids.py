"""`return_token_ids` puts its fields where vLLM does. The ids are held to transformers' own."""

import asyncio

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.tiny_model import write_tiny_model
from executor import AsyncEngine, Engine
from executor.serve import create_app
from tests.executor.serve.clients import Caller

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
OPTIONS = {"model": "tiny", "temperature": 0, "max_tokens": 5, "n": 2}
ASKING = OPTIONS | {"extra_body": {"return_token_ids": True}}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def client(directory):
    stepping = AsyncEngine(Engine.from_pretrained(directory, backend="reference", kv_tokens=1024))
    caller = Caller(create_app(stepping, "tiny"))
    yield openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none", http_client=caller)
    asyncio.run(stepping.close())


@pytest.fixture(scope="module")
def continued(directory):
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    return lambda ids: model.generate(torch.tensor([ids]), max_new_tokens=5)[0, len(ids) :].tolist()


def streamed(chunks, index, field):
    choices = (choice for chunk in chunks for choice in chunk.choices if choice.index == index)
    return [token for choice in choices for token in getattr(choice, field, [])]


def test_chat(directory, client, continued):
    messages = [{"role": "user", "content": "Hello"}]
    prompt = AutoTokenizer.from_pretrained(directory).apply_chat_template(
        messages, add_generation_prompt=True
    )["input_ids"]
    reply = client.chat.completions.create(messages=messages, **ASKING)
    chunks = list(client.chat.completions.create(messages=messages, stream=True, **ASKING))
    assert reply.prompt_token_ids == chunks[0].prompt_token_ids == prompt
    assert not any(hasattr(chunk, "prompt_token_ids") for chunk in chunks[1:])
    for choice in reply.choices:
        assert choice.token_ids == streamed(chunks, choice.index, "token_ids") == continued(prompt)
    assert "token_ids" not in client.chat.completions.create(messages=messages, **OPTIONS).to_json()


@pytest.mark.parametrize("echo", [False, True])
def test_completions(directory, client, continued, echo):
    texts = ["A café", "b"]
    reply = client.completions.create(prompt=texts, echo=echo, **ASKING)
    chunks = list(client.completions.create(prompt=texts, echo=echo, stream=True, **ASKING))
    prompts = AutoTokenizer.from_pretrained(directory)(texts)["input_ids"]
    assert len(reply.choices) == 4
    for choice in reply.choices:
        prompt = prompts[choice.index // 2]
        assert choice.prompt_token_ids == streamed(chunks, choice.index, "prompt_token_ids") == prompt
        assert choice.token_ids == streamed(chunks, choice.index, "token_ids") == continued(prompt)
    assert "token_ids" not in client.completions.create(prompt=texts, echo=echo, **OPTIONS).to_json()
