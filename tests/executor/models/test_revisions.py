"""`revision`, `cache_dir`, `tokenizer` and `threads`, with the real client and a hub on loopback."""

import shutil

import pytest
from huggingface_hub import constants

from executor import Engine
from executor.backends.cpu import CpuBackend
from executor.engine.pretrained import open_pretrained
from executor.models.fingerprint import fingerprint
from executor.models.gguf.locate import open_files
from executor.models.hub import HubOptions
from phases import InvalidInputError
from tests.executor.models.gguf_files import write_gguf
from tests.executor.models.mock_hub import COMMIT, DOWN, mock_hub
from tests.executor.models.small_tokenizers import load, save_tokenizer, save_with_tokenizer
from tests.executor.models.test_checkpoints import edit
from tests.executor.models.test_gguf_names import small

MODEL, SIBLING = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
OLD_COMMIT = "d1" * 20
SMALL_ENGINE = {"backend": "reference", "kv_tokens": 64}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The context's length and the template tell which one was opened."""
    root = tmp_path_factory.mktemp("revisions")
    shutil.copytree(save_with_tokenizer(root / "new"), root / "old")
    for name, context in (("new", 64), ("old", 48)):
        edit(root / name / "config.json", max_position_embeddings=context)
        (root / name / "chat_template.jinja").write_text(name)
    (root / "tokenizer").mkdir()
    save_tokenizer(root / "tokenizer", chat_template="alone")
    return root


@pytest.fixture
def hub(folders, tmp_path, monkeypatch):
    with mock_hub(monkeypatch, tmp_path / "usual") as hub:
        hub.repositories = {
            MODEL: folders / "new",
            SIBLING: folders / "new",
            "acme/words": folders / "tokenizer",
        }
        hub.revisions = {(MODEL, name): (OLD_COMMIT, folders / "old") for name in ("v1", OLD_COMMIT)}
        yield hub


def opened(revision=None, cache_dir=None, tokenizer=None):
    target, _, tokenizer = open_pretrained(MODEL, None, HubOptions(revision, cache_dir), tokenizer)
    target.open_weights()
    return target.description.max_context, tokenizer.chat_template


@pytest.mark.parametrize("revision", ["v1", OLD_COMMIT])
def test_a_pinned_revision_loads_offline_from_its_own_cache(hub, tmp_path, monkeypatch, revision):
    cache = tmp_path / "own"
    assert (opened(revision, cache), opened(None, cache)) == ((48, "old"), (64, "new"))
    assert not (tmp_path / "usual").exists()
    hub.requests.clear()
    hub.faults[MODEL] = DOWN
    assert opened(revision, cache) == (48, "old")
    assert bool(hub.requests) == (revision != OLD_COMMIT)  # A commit cannot have moved.
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(revision, cache) == (48, "old")
    with pytest.raises(InvalidInputError, match=f"at revision '{revision}' is not cached"):
        opened(revision)


@pytest.mark.parametrize("draft", [SIBLING, "auto"])
def test_a_drafter_shares_the_cache_but_not_the_revision(hub, tmp_path, draft):
    with Engine.from_pretrained(
        MODEL, draft=draft, revision="v1", cache_dir=tmp_path / "own", **SMALL_ENGINE
    ) as engine:
        assert engine.description.max_context == 48
    assert f"/{SIBLING}/resolve/{COMMIT}/model.safetensors" in hub.requests
    assert not (tmp_path / "usual").exists()


def test_a_gguf_file_of_a_revision(hub, tmp_path, monkeypatch):
    for name, context in (("new", 41), ("old", 42)):
        (tmp_path / name).mkdir()
        write_gguf(tmp_path / name / f"{name}-F16.gguf", small(context))
    hub.repositories["acme/gguf"], hub.revisions["acme/gguf", "v1"] = (
        tmp_path / "new",
        (OLD_COMMIT, tmp_path / "old"),
    )
    for is_offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        old, new = (open_files("acme/gguf:F16", HubOptions(own, tmp_path / "own")) for own in ("v1", None))
        assert (old.metadata["llama.context_length"], new.metadata["llama.context_length"]) == (42, 41)
        assert fingerprint(old) == fingerprint(open_files(tmp_path / "old")) != fingerprint(new)
    assert not (tmp_path / "usual").exists()


def test_another_tokenizer(hub, folders):
    for tokenizer in ("acme/words", folders / "tokenizer", load(folders / "tokenizer")):
        assert opened("v1", tokenizer=tokenizer) == (48, "alone")
    assert opened("v1", tokenizer=MODEL) == (48, "old")


def test_a_repository_is_known_by_its_commit(hub):
    old, same, new = (fingerprint(open_files(MODEL, HubOptions(own))) for own in ("v1", OLD_COMMIT, None))
    assert old == same != new


def test_threads(folders):
    with Engine.from_pretrained(folders / "new", backend="cpu", threads=3, kv_tokens=64) as engine:
        assert engine.backend.threads == 3


def test_refusals(hub, folders, tmp_path):
    for model, options, message in [
        (MODEL, {"revision": "v2"}, "has no branch, tag or commit 'v2'"),
        (MODEL, {"revision": 1}, "revision must be a branch"),
        (MODEL, {"cache_dir": 1}, "cache_dir must be a folder"),
        (MODEL, {"cache_dir": folders / "new/config.json"}, "could not be saved .* set cache_dir"),
        (folders / "new", {"revision": "v1"}, "only a model on the hub has a revision"),
        (folders / "new", {"tokenizer": tmp_path}, "found no tokenizer at"),
        (folders / "new", {"tokenizer": 1}, "tokenizer must be"),
        (folders / "new", {"threads": 2}, "threads must be left out on the reference back end"),
        (folders / "new", {"threads": 0, "backend": "cpu"}, "threads must be an integer from 1"),
        (folders / "new", {"threads": 2, "backend": CpuBackend(1)}, "is built has its threads"),
    ]:
        with pytest.raises(InvalidInputError, match=message):
            Engine.from_pretrained(model, **SMALL_ENGINE | options)
