"""`echo` is held to transformers' logprobs of the same prompt."""

import asyncio

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.tiny_model import write_tiny_model
from executor import AsyncEngine, Engine
from executor.serve import create_app
from tests.executor.serve.clients import Caller

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
PROMPTS = ["A café, and a prompt that is long enough to be sent in more than one piece of logprobs.", "b"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def stepping(directory):
    stepping = AsyncEngine(Engine.from_pretrained(directory, backend="reference", kv_tokens=1024))
    yield stepping
    asyncio.run(stepping.close())


@pytest.fixture(scope="module")
def complete(stepping):
    caller = Caller(create_app(stepping, "tiny"))
    client = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", api_key="none", http_client=caller)
    return lambda **options: client.completions.create(
        **{"model": "tiny", "prompt": PROMPTS, "temperature": 0, "max_tokens": 2, "echo": True} | options
    )


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_the_prompt_is_scored_as_transformers_scores_it(directory, stepping, complete, max_tokens):
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    reply = complete(logprobs=1, max_tokens=max_tokens, n=2)
    assert reply.usage.completion_tokens == 4 * max_tokens
    for choice in reply.choices:
        prompt, logprobs = PROMPTS[choice.index // 2], choice.logprobs
        ids = stepping.engine.tokenizer.encode(prompt)
        rows = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).detach()
        assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
        assert len(logprobs.token_logprobs) == len(logprobs.tokens) == len(ids) + max_tokens
        expected = rows[range(len(rows)), ids[1:]].tolist()
        assert logprobs.token_logprobs[1 : len(ids)] == pytest.approx(expected, abs=1e-3)
        best = [max(top.values()) for top in logprobs.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(rows.amax(-1).tolist(), abs=1e-3)
        assert logprobs.text_offset[len(ids) - 1] == len(prompt) - 1
        assert (choice.text == prompt, choice.finish_reason) == (max_tokens == 0, "length")


def test_the_prompt_comes_first_whole_and_streamed(stepping, complete):
    texts = [
        prompt + choice.text for prompt, choice in zip(PROMPTS, complete(echo=False).choices, strict=True)
    ]
    ids = [stepping.engine.tokenizer.encode(prompt) for prompt in PROMPTS]
    assert [choice.text for choice in complete(prompt=ids).choices] == texts
    chunks = [chunk.choices[0] for chunk in complete(logprobs=0, stream=True)]
    for whole in complete(logprobs=0).choices:
        own = [chunk for chunk in chunks if chunk.index == whole.index]
        assert "".join(chunk.text for chunk in own) == whole.text == texts[whole.index]
        assert [token for chunk in own for token in chunk.logprobs.tokens] == whole.logprobs.tokens
