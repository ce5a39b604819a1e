"""The ways to name a GGUF file, on disk and on a hub on loopback, and its drafters."""

import shutil

import pytest
import torch
from huggingface_hub import constants

from executor import Checkpoint, Engine, SamplingParams
from executor.engine.pretrained import open_pretrained
from executor.models.siblings import origin_of
from phases import Chain, InvalidInputError
from tests.executor.models.families import build
from tests.executor.models.gguf_files import setting, write_gguf
from tests.executor.models.mock_hub import DOWN, GATED, mock_hub
from tests.executor.models.small_tokenizers import save_tokenizer
from tests.executor.tiny import CONFIG

REPOSITORY = "acme/tiny-GGUF"
# The context's length tells which file was opened.
FILES = {"tiny-Q4_K_M.gguf": 41, "tiny.f16.GGUF": 42, "tiny-BF16.gguf": 43, "mmproj-F16.gguf": 44}


def small(context=96):
    return build("llama-biased", vocab_size=340, num_hidden_layers=1, max_position_embeddings=context)


def opened(name):
    return Checkpoint.open(name).description.max_context


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, context in FILES.items():
        write_gguf(folder / name, small(context))
    (folder / "Q8_0").mkdir()
    write_gguf(folder / "Q8_0/tiny-Q8_0.gguf", small(45), split_max_tensors=8)
    return folder


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.repositories[REPOSITORY] = folder
        yield hub


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_tag_chooses_among_several_files(hub, folder, on_hub):
    place = REPOSITORY if on_hub else folder
    assert [opened(f"{place}:{tag}") for tag in ("q4_k_m", "F16", "tiny-BF16.gguf")] == [41, 42, 43]
    with pytest.raises(InvalidInputError, match=r"has \d GGUF files; write .*:TYPE .*BF16.gguf, tiny-Q4_K_M"):
        opened(place)
    with pytest.raises(InvalidInputError, match=r"no GGUF files for 'Q4_K'.*tiny-Q4_K_M.gguf"):
        opened(f"{place}:Q4_K")


@pytest.mark.parametrize("with_config", [False, True])
def test_the_only_file_needs_no_tag(hub, folder, tmp_path, with_config):
    hub.repositories[REPOSITORY] = own = tmp_path / "own"
    own.mkdir()
    for name in ("tiny-Q4_K_M.gguf", "mmproj-F16.gguf"):
        shutil.copy(folder / name, own)
    if with_config:
        small().config.save_pretrained(own)
    assert opened(own) == opened(REPOSITORY) == 41


def test_a_checkpoint_comes_before_a_file_beside_it(folder, tmp_path):
    small().save_pretrained(tmp_path)
    shutil.copy(folder / "tiny-Q4_K_M.gguf", tmp_path)
    assert (opened(tmp_path), opened(f"{tmp_path}:Q4_K_M")) == (96, 41)


def test_a_file_needs_no_suffix_and_an_absent_one_asks_no_hub(hub, folder, tmp_path):
    assert opened(shutil.copy(folder / "tiny-Q4_K_M.gguf", tmp_path / "sha256:0a")) == 41
    with pytest.raises(InvalidInputError, match=r"there is no file 'models/tiny\.gguf'"):
        opened("models/tiny.gguf")
    assert not hub.requests


def test_any_part_of_a_split_file_stands_for_all(hub, folder, tmp_path):
    expected, parts = (
        small().state_dict(),
        sorted(shutil.copytree(folder / "Q8_0", tmp_path / "own").iterdir()),
    )
    for name in (parts[0], parts[2], parts[0].parent, f"{REPOSITORY}:Q8_0"):
        checkpoint = Checkpoint.open(name)
        source = checkpoint.open_weights()
        assert all(torch.equal(source.read(w), expected[w.name]) for w in checkpoint.description.weights)
    shutil.copy(parts[1], parts[2])
    with pytest.raises(InvalidInputError, match="its name makes it part 3 of 3"):
        opened(parts[0])
    parts[1].unlink()
    with pytest.raises(InvalidInputError, match=f"{parts[1].name} cannot be read"):
        opened(parts[0])


def test_only_the_chosen_file_is_fetched_and_then_needs_no_hub(hub, monkeypatch):
    assert opened(f"{REPOSITORY}:Q4_K_M") == 41
    assert {path.rpartition("/")[2] for path in hub.requests if "resolve" in path} == {"tiny-Q4_K_M.gguf"}
    hub.faults[REPOSITORY] = DOWN
    assert opened(f"{REPOSITORY}:Q4_K_M") == 41
    with pytest.raises(InvalidInputError, match="not cached, and the hub answered HTTP 503"):
        opened(f"{REPOSITORY}:F16")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened(f"{REPOSITORY}:Q4_K_M") == 41


def test_the_hubs_refusals_are_named(hub):
    with pytest.raises(InvalidInputError, match="no such model"):
        opened("acme/tiyn:Q4_K_M")
    hub.faults[REPOSITORY] = GATED
    with pytest.raises(InvalidInputError, match="is gated"):
        opened(f"{REPOSITORY}:Q4_K_M")


def both_kinds(directory, kind="byte-level", **options):
    (model := small()).save_pretrained(directory / "checkpoint")
    save_tokenizer(directory / "checkpoint", kind)
    return write_gguf(directory / "tiny.gguf", model, vocabulary=kind, **options), directory / "checkpoint"


@pytest.mark.parametrize("order", [1, -1])
def test_either_kind_drafts_for_the_other_if_the_tokens_agree(tmp_path, order):
    target, draft = both_kinds(tmp_path)[::order]
    engine = Engine.from_pretrained(target, draft=draft, backend="reference", shape=Chain(3))
    (result,) = engine.generate(["the user"], SamplingParams(max_tokens=5, ignore_eos=True))
    assert result.stats.accepted == 3
    with pytest.raises(InvalidInputError, match="another tokenizer"):
        open_pretrained(target, both_kinds(tmp_path / "other", "prepend")[::order][1])


def test_auto_finds_the_sibling_by_the_files_name_for_its_model(hub, tmp_path):
    sibling = "Qwen/Qwen2.5-0.5B-Instruct"
    file, hub.repositories[sibling] = both_kinds(
        tmp_path, change=setting(general__name="Qwen2.5 7B Instruct")
    )
    assert open_pretrained(file, "auto")[1][1].name == sibling
    hub.requests.clear()
    file, _ = both_kinds(tmp_path, change=setting(general__name="acme/tiny"))
    assert (open_pretrained(file, "auto")[1], hub.requests) == (["lookup"], [])


def test_known_sizes_come_before_the_name():
    sizes = {"vocab_size": 49152, "hidden_size": 2048, "num_hidden_layers": 24}
    description, named = Checkpoint.random(CONFIG | sizes).description, {"general.name": "Qwen3 8B"}
    assert origin_of(named, description) == "HuggingFaceTB/SmolLM2-1.7B"
    assert origin_of({"tokenizer.chat_template": "."}, description) == "HuggingFaceTB/SmolLM2-1.7B-Instruct"
    assert origin_of(named, Checkpoint.random(CONFIG).description) == "Qwen/Qwen3-8B"
