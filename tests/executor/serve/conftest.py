import asyncio

import pytest
from starlette.testclient import TestClient
from transformers import AutoTokenizer

from executor import AsyncEngine, Checkpoint
from executor.serve import create_app
from tests.executor.models.families import build
from tests.executor.test_real_model import MODEL
from tests.executor.tiny import CONFIG, tiny_engine


@pytest.fixture(scope="package")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="package")
def tiny_directory(tmp_path_factory, tokenizer):
    directory = tmp_path_factory.mktemp("model")
    build("mistral", vocab_size=len(tokenizer), max_position_embeddings=100_000).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


class Caller(TestClient):
    """It calls the application directly, so any address and Host can be tried with no socket."""

    def __init__(self, app, address="127.0.0.1"):
        super().__init__(app, "http://127.0.0.1:8000", client=(address, 50_000))

    def complete(self, headers=None, **options):
        body = {"model": "tiny", "prompt": list(range(100, 121)), "max_tokens": 2} | options
        return self.post("/v1/completions", json=body, headers=headers)

    def at(self, address):
        return Caller(self.app, address)


@pytest.fixture(scope="package")
def caller_of(tokenizer):
    """Gives a function from `create_app`'s options to a caller. The applications share one engine."""
    target = Checkpoint.random(CONFIG | {"vocab_size": len(tokenizer)})
    engine = AsyncEngine(tiny_engine(target=target, tokenizer=tokenizer, kv_tokens=2000))

    def caller(**options):
        return Caller(create_app(engine, "tiny", **options))

    yield caller
    asyncio.run(engine.close())
