"""An adapter gives the weights that the `peft` library's own merge gives."""

import copy
import json

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model

from executor import Engine
from phases import InvalidInputError
from tests.executor.models.families import build
from tests.executor.models.mock_hub import mock_hub
from tests.executor.training.changing import fresh_output, options, output, train

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CONFIGS = {
    "plain": {"target_modules": ["q_proj", "v_proj"], "lora_alpha": 16},
    "patterns": {
        "target_modules": "all-linear", "use_rslora": True, "bias": "all",
        "rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\.mlp\.up_proj": 30},
    },
    "tables": {"target_modules": ["embed_tokens", "o_proj"], "modules_to_save": ["lm_head"]},
    "dora": {"target_modules": ["down_proj"], "use_dora": True},
}  # fmt: skip


@torch.no_grad()
def adapted(base, **settings):
    torch.manual_seed(0)
    model = get_peft_model(copy.deepcopy(base), LoraConfig(r=4, **settings))
    for parameter in (own for own in model.parameters() if own.requires_grad):
        parameter.add_(
            torch.randn(
                parameter.shape,
            )
            / 20
        )
    return model


def merged_output(model, directory, backend="cpu"):
    return fresh_output(copy.deepcopy(model).merge_and_unload(), directory / "merged", backend)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    (model := build("llama-biased")).save_pretrained(directory := tmp_path_factory.mktemp("base"))
    return model, directory


@pytest.mark.parametrize("name", CONFIGS)
def test_an_adapter_merges_at_load_from_files_or_memory(base, tmp_path, name):
    (model := adapted(base[0], **CONFIGS[name])).save_pretrained(
        tmp_path, save_embedding_layers=name == "tables"
    )
    expected = merged_output(model, tmp_path, "reference")
    for engine in (
        Engine.from_pretrained(base[1], lora=tmp_path, **options("reference")),
        Engine.from_model(model, **options("reference")),
    ):
        with engine:
            ids, records = output(engine)
        assert ids == expected[0]
        assert [r.logprob for r in records] == pytest.approx([r.logprob for r in expected[1]], abs=1e-5)


def test_an_adapter_comes_from_the_hub(base, tmp_path, monkeypatch):
    (model := adapted(base[0], **CONFIGS["plain"])).save_pretrained(tmp_path / "adapter")
    with mock_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.repositories["acme/adapter"] = tmp_path / "adapter"
        with Engine.from_pretrained(base[1], lora="acme/adapter", **options()) as engine:
            assert output(engine) == merged_output(model, tmp_path)


def test_an_adapter_takes_the_place_of_the_one_before(base, tmp_path):
    first, second = (adapted(base[0], **CONFIGS[name]) for name in ("patterns", "plain"))
    with Engine.from_pretrained(base[1], lora=first, **options()) as engine:
        for model in (second, first, second):
            engine.update_weights(lora=model)
            assert output(engine) == merged_output(model, tmp_path)
        engine.update_weights((other := train(copy.deepcopy(base[0]))).state_dict())
        with pytest.raises(InvalidInputError, match="earlier update replaced"):
            engine.update_weights(lora=second)
        engine.update_weights(other.state_dict(), lora=second)
        assert output(engine) == merged_output(adapted(other, **CONFIGS["plain"]), tmp_path)


def test_what_cannot_be_merged_is_refused_by_name_and_changes_nothing(base, tmp_path):
    (model := adapted(base[0], **CONFIGS["plain"])).save_pretrained(tmp_path)
    saved = json.loads((path := tmp_path / "adapter_config.json").read_text())
    (merged := copy.deepcopy(model)).merge_adapter()
    with Engine.from_pretrained(base[1], **options()) as engine:
        before = output(engine)
        for change, message in (
            ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
            ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
            ({"use_dora": True}, "needs .*magnitude_vector"),
            ({"r": 5}, r"q_proj in the adapter .* needs \{'A': \(5, 128\)"),
            ({"alpha_pattern": {"(": 1}}, "bad pattern"),
        ):
            path.write_text(json.dumps(saved | change))
            with pytest.raises(InvalidInputError, match=message):
                engine.update_weights(lora=tmp_path)
        for lora, message in (
            (get_peft_model(copy.deepcopy(base[0]), IA3Config()), "peft_type"),
            (
                adapted(build("llama-biased", num_hidden_layers=3), **CONFIGS["plain"]),
                "adapts model.layers.2",
            ),
            (merged, "unmerge_adapter"),
            (base[0], "not LlamaForCausalLM"),
            (base[1], "adapter_config.json cannot be read"),
        ):
            with pytest.raises(InvalidInputError, match=message):
                engine.update_weights(lora=lora)
        assert output(engine, cache_salt="other") == before
    with pytest.raises(InvalidInputError, match="ties embedding and head"):
        Engine.from_model(adapted(build("qwen2"), **CONFIGS["tables"]))
