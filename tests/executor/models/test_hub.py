"""Fetching a checkpoint with the real client, from a hub on loopback."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants

from executor import Checkpoint
from executor.engine.pretrained import open_pretrained
from phases import InvalidInputError
from tests.executor.models.mock_hub import BAD_TOKEN, COMMIT, DOWN, GATED, mock_hub
from tests.executor.models.small_tokenizers import CHATML, save_with_tokenizer
from tests.executor.models.test_checkpoints import edit

MODEL = "acme/tiny"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = save_with_tokenizer(tmp_path_factory.mktemp("model"), shard="200KB")
    edit(directory / "generation_config.json", eos_token_id=[7, 8])
    (directory / "chat_template.jinja").write_text("newer " + CHATML)
    return directory


@pytest.fixture
def hub(saved, tmp_path, monkeypatch):
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.repositories[MODEL] = saved
        yield hub


def fetch(model=MODEL):
    target, _, tokenizer = open_pretrained(model, None)
    target.open_weights()
    return target.eos_token_ids, tokenizer.chat_template


WHOLE = ({7, 8}, "newer " + CHATML)


def test_a_second_start_asks_once_and_needs_no_hub(hub, monkeypatch):
    assert fetch() == WHOLE
    hub.requests.clear()
    assert fetch() == WHOLE
    assert hub.requests == [f"/{MODEL}/resolve/main/config.json"]
    hub.faults[MODEL] = DOWN
    assert fetch() == WHOLE
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == WHOLE


def test_a_cache_that_was_filled_file_by_file_works_offline(hub, saved, monkeypatch):
    for path in saved.iterdir():
        huggingface_hub.hf_hub_download(MODEL, path.name)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == WHOLE


@pytest.mark.parametrize(
    ("model", "fault", "message"),
    [
        (MODEL, GATED, f"is gated: ask for access at http.*/{MODEL}, then log in"),
        ("acme/tiyn", None, "no such model: check the spelling"),
        ("./models/tiny", None, "is no directory, nor a hub id"),
        (MODEL, BAD_TOKEN, r"denied access .*HTTP 401.*HF_TOKEN"),
        (MODEL, DOWN, "answered HTTP 503: try again later"),
        (MODEL, (429, {}), "answered HTTP 429: try again later"),
        (MODEL, (404, {"X-Error-Code": "EntryNotFound"}), "is on the hub, but it has no config.json"),
    ],
)
def test_a_refusal_names_its_cause_and_the_next_step(hub, model, fault, message):
    hub.faults[MODEL] = fault
    with pytest.raises(InvalidInputError, match=message):
        Checkpoint.open(model)


def test_no_connection_is_told_from_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(hub, "verify_request", lambda *_: False)  # It hangs up on every client.
    with pytest.raises(InvalidInputError, match=r"could not be reached .*check the connection"):
        Checkpoint.open(MODEL)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InvalidInputError, match="unset HF_HUB_OFFLINE"):
        Checkpoint.open(MODEL)


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "cache").write_text("This is a file.")
    with pytest.raises(InvalidInputError, match=r"could not be saved .*HF_HOME"):
        Checkpoint.open(MODEL)


@pytest.mark.parametrize(
    "filename",
    [
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "model-00002",
    ],
)
@pytest.mark.slow
def test_a_failed_fetch_drops_no_file(hub, monkeypatch, filename):
    hub.faults[f"/{filename}"] = DOWN
    with pytest.raises(InvalidInputError, match=f"{filename}.* is not cached, and the hub answered HTTP 503"):
        fetch()
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(InvalidInputError, match=f"{filename}.* is not cached"):
            fetch()
    hub.faults.clear()
    assert fetch() == WHOLE


def test_an_outage_right_after_the_config_drops_no_file(hub):
    hub.faults[COMMIT] = DOWN
    with pytest.raises(
        InvalidInputError, match=f"generation_config.json .*503.* give .*{COMMIT} as the model"
    ):
        fetch()


def test_a_repository_without_a_tokenizer_opens_without_one(hub, saved, tmp_path):
    hub.repositories[MODEL] = shutil.copytree(saved, tmp_path / "bare", ignore=shutil.ignore_patterns("tok*"))
    assert open_pretrained(MODEL, None)[2] is None


@pytest.mark.parametrize("filename", ["generation_config.json", "tokenizer.json"])
def test_a_broken_link_in_a_directory_drops_no_file(saved, tmp_path, filename):
    copy = shutil.copytree(saved, tmp_path / "copy", ignore=shutil.ignore_patterns(filename))
    (copy / filename).symlink_to(tmp_path / "gone")
    with pytest.raises(InvalidInputError, match=f"{filename} cannot be read"):
        fetch(copy)
