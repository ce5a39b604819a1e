import asyncio

import pytest
from transformers import AutoTokenizer

from executor import AsyncEngine, Checkpoint
from executor.serve import create_app
from tests.executor.chat.scripted import ScriptedEngine
from tests.executor.models.families import build
from tests.executor.serve.clients import Caller, Clients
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


@pytest.fixture(scope="package")
def caller_of(tokenizer):
    """Gives a function from `create_app`'s options to a caller. The applications share one engine."""
    target = Checkpoint.random(CONFIG | {"vocab_size": len(tokenizer)})
    engine = AsyncEngine(tiny_engine(target=target, tokenizer=tokenizer, kv_tokens=2000))

    def caller(**options):
        return Caller(create_app(engine, "tiny", **options))

    yield caller
    asyncio.run(engine.close())


@pytest.fixture(scope="package")
def _shared_clients():
    stepping = AsyncEngine(ScriptedEngine("hermes", draft=None))
    yield Clients(stepping)
    asyncio.run(stepping.close())


@pytest.fixture
def clients(_shared_clients):
    """They are real clients of a server whose model says what it is told."""
    _shared_clients.engine.say("Yes.")
    return _shared_clients


@pytest.fixture
def submitted(monkeypatch):
    """It lists each prompt that reaches an engine, with its options."""
    requests, submit = [], AsyncEngine.submit
    monkeypatch.setattr(AsyncEngine, "submit", lambda self, own: requests.extend(own) or submit(self, own))
    return requests
