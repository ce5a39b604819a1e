"""Checkpoints that transformers saved, against transformers' own logits."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from executor import Checkpoint, Engine, SamplingParams
from phases import InvalidInputError
from tests.executor.models.logits import logits_of
from tests.executor.tiny import BACKENDS, CONFIG

LLAMA_3 = {
    "rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0,
    "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}  # fmt: skip
IDS = [(7 * n + 3) % 61 for n in range(70)]


def save(directory, shard="1GB", **settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**CONFIG | settings, initializer_range=0.1)).eval()
    model.save_pretrained(directory, max_shard_size=shard)
    return model


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "settings",
    [
        {"shard": "100KB"},
        {"tie_word_embeddings": True, "num_key_value_heads": 1},
        {"rope_parameters": LLAMA_3},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}, "head_dim": 16},
    ],
)
def test_logits_match_transformers(tmp_path, settings):
    expected = save(tmp_path, **settings)(torch.tensor([IDS])).logits[0]
    assert (logits_of(BACKENDS["reference"](), Checkpoint.open(tmp_path), IDS) - expected).abs().max() < 1e-3


def test_the_older_spelling_of_rope_scaling_is_read(tmp_path):
    save(tmp_path, rope_parameters=LLAMA_3)
    newer = Checkpoint.open(tmp_path).description
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert Checkpoint.open(tmp_path).description == newer


def test_any_of_several_eos_ids_ends_a_request(tmp_path):
    save(tmp_path)
    (free,) = Engine.from_pretrained(tmp_path).generate([[5]], SamplingParams(max_tokens=9, ignore_eos=True))
    eos = free.token_ids[3]
    edit(tmp_path / "generation_config.json", eos_token_id=[min(set(range(61)) - set(free.token_ids)), eos])
    (result,) = Engine.from_pretrained(tmp_path).generate([[5]])
    assert (result.token_ids, result.finish_reason) == (
        free.token_ids[: free.token_ids.index(eos) + 1],
        "stop",
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba' is not supported"),
        ({"attention_bias": True}, r"lacks 8 tensor\(s\), such as .*q_proj.bias"),
        ({"hidden_act": "relu"}, "hidden_act='relu' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
            "'dynamic' is not supported",
        ),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 3}, r"lacks 9 tensor\(s\), such as model.layers.2"),
        ({"intermediate_size": 128}, "the config needs"),
    ],
)
def test_a_config_that_does_not_fit_is_named(tmp_path, changes, message):
    save(tmp_path)
    edit(tmp_path / "config.json", **changes)
    with pytest.raises(InvalidInputError, match=message):
        Engine.from_pretrained(tmp_path, progress=lambda *_: pytest.fail("weights were loaded"))


def test_a_truncated_drafter_is_refused_before_the_target_loads(tmp_path):
    save(tmp_path / "target")
    save(tmp_path / "draft", shard="100KB")
    shard = sorted((tmp_path / "draft").glob("*.safetensors"))[-1]
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(InvalidInputError, match=f"{shard.name} is truncated"):
        Engine.from_pretrained(
            tmp_path / "target", draft=tmp_path / "draft", progress=lambda *_: pytest.fail("read")
        )


def test_a_missing_model_is_named(tmp_path):
    with pytest.raises(InvalidInputError, match=r"no config\.json"):
        Engine.from_pretrained(tmp_path)
    with pytest.raises(InvalidInputError, match="is no directory"):
        Engine.from_pretrained(tmp_path / "absent")
