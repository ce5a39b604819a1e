"""`draft="auto"`, with small models that a hub on loopback serves under the real names."""

import logging
import shutil

import pytest

from executor import Checkpoint, Engine, SamplingParams
from executor.engine.pretrained import open_pretrained
from executor.models.siblings import small_sibling
from phases import Chain
from tests.executor.models.mock_hub import DOWN, GATED, mock_hub
from tests.executor.models.small_tokenizers import save_tokenizer, save_with_tokenizer
from tests.executor.models.test_checkpoints import edit

LARGE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def hub(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "specphase")
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.repositories[LARGE] = save_with_tokenizer(tmp_path / "large")
        hub.repositories[SMALL] = shutil.copytree(tmp_path / "large", tmp_path / "small")
        yield hub


def chosen(model=LARGE, draft="auto"):
    return [getattr(member, "name", member) for member in open_pretrained(model, draft)[1]]


def said(caplog):
    (record,) = [record for record in caplog.records if record.name == "specphase"]
    assert record.levelno == logging.INFO
    return record.getMessage()


@pytest.mark.parametrize("by_name", [True, False])
def test_the_sibling_drafts(hub, caplog, by_name):
    options = {"draft": "auto", "backend": "reference", "shape": Chain(3)}
    engine = (
        Engine.from_pretrained(LARGE, **options) if by_name else Engine(Checkpoint.open(LARGE), **options)
    )
    (result,) = engine.generate([[5, 6]], SamplingParams(max_tokens=5, ignore_eos=True))
    assert result.stats.accepted == 3  # Lookup has nothing to match yet.
    assert said(caplog) == f"drafting with lookup and {SMALL}"


def test_auto_may_stand_in_a_list(hub):
    assert chosen(draft=["auto"]) == chosen(draft=["lookup", "auto"]) == ["lookup", SMALL]
    assert chosen(draft=["auto", LARGE]) == ["lookup", LARGE]


def test_a_model_without_a_known_sibling_gets_lookup_and_asks_no_hub(hub, caplog):
    assert chosen(hub.repositories[LARGE]) == ["lookup"]
    assert "none is known" in said(caplog)
    assert not hub.requests


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda hub, small: hub.faults.update({SMALL: GATED}), "is gated"),
        (lambda hub, small: hub.faults.update({SMALL: DOWN}), "HTTP 503"),
        (lambda hub, small: (small / "model.safetensors").write_bytes(b"\0" * 9), "damaged"),
        (lambda hub, small: edit(small / "config.json", model_type="mamba"), "not supported"),
        (lambda hub, small: save_tokenizer(small, "metaspace"), "another tokenizer"),
    ],
)
def test_a_sibling_that_cannot_draft_leaves_lookup(hub, caplog, spoil, reason):
    spoil(hub, hub.repositories[SMALL])
    assert chosen() == ["lookup"]
    assert reason in said(caplog)


def test_siblings_go_by_the_whole_id_in_any_letter_case():
    assert small_sibling("huggingfacetb/smollm2-360m-instruct") == SMALL
    assert small_sibling("HuggingFaceTB/SmolLM2-1.7B") == "HuggingFaceTB/SmolLM2-135M"
    assert small_sibling(SMALL) is small_sibling(f"{LARGE}-GGUF") is None
