"""Every stored tensor is used, known to be harmless, or refused, and the ranks' checksum covers it."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from executor import Checkpoint, Engine
from executor.backends.reference import ReferenceBackend
from executor.models import named_weights
from executor.ranks import settings
from phases import InvalidInputError
from tests.executor.models.families import FAMILIES, IDS, build, their_logits
from tests.executor.models.logits import logits_of
from tests.executor.models.nvfp4_checkpoints import load, store, write_compressed_tensors
from tests.executor.models.test_checkpoints import edit, save

EMBEDDING = "model.embed_tokens.weight"


def assert_computes_what_transformers_does(directory):
    expected = their_logits(AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32))
    assert (logits_of(ReferenceBackend(), Checkpoint.open(directory), IDS) - expected).abs().max() < 1e-3


def test_a_stored_head_under_a_tie_must_be_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(named_weights, "_ROWS", 8)
    save(tmp_path, tie_word_embeddings=True)
    tensors = load(tmp_path)
    store(tmp_path, tensors | {"lm_head.weight": (head := tensors[EMBEDDING].clone())})
    assert_computes_what_transformers_does(tmp_path)
    head[-1, -1] += 1
    for other in (head[:-1], head):
        store(tmp_path, tensors | {"lm_head.weight": other})
        with pytest.raises(InvalidInputError, match="set tie_word_embeddings to false"):
            Checkpoint.open(tmp_path).open_weights()
    theirs = their_logits(AutoModelForCausalLM.from_pretrained(tmp_path))
    edit(tmp_path / "config.json", tie_word_embeddings=False)
    assert (logits_of(ReferenceBackend(), Checkpoint.open(tmp_path), IDS) - theirs).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("family", "changes", "unused"),
    [
        ("llama-biased", {"num_hidden_layers": 1}, r"model\.layers\.1\."),
        ("llama-biased", {"attention_bias": False}, r"k_proj\.bias"),
        ("llama-biased", {"mlp_bias": False}, r"down_proj\.bias"),
        ("qwen2", {"model_type": "llama"}, r"k_proj\.bias"),
        ("qwen3", {"model_type": "llama"}, "k_norm"),
    ],
)
@pytest.mark.parametrize("role", ["target", "drafter"])
def test_a_config_that_leaves_tensors_out_is_refused(tmp_path, family, changes, unused, role):
    save(whole := tmp_path / "whole")
    build(family).save_pretrained(partial := tmp_path / "partial")
    edit(partial / "config.json", **changes)
    target, draft = (partial, None) if role == "target" else (whole, partial)
    with pytest.raises(InvalidInputError, match=f"partial has .*{unused}.*which its config has no use for"):
        Engine.from_pretrained(target, draft=draft, progress=lambda *_: pytest.fail("weights were loaded"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_no_family_drops_a_tensor(tmp_path, family):
    build(family).save_pretrained(tmp_path)
    tensors = load(tmp_path)
    for name in ("lm_head.bias", "model.norm.bias", "model.layers.0.self_attn.q_proj.pre_quant_scale"):
        store(tmp_path, tensors | {name: torch.ones(3)})
        with pytest.raises(InvalidInputError, match=name):
            Checkpoint.open(tmp_path).open_weights()


def test_harmless_tensors_change_nothing(tmp_path):
    save(tmp_path)
    attention = "model.layers.0.self_attn"
    names = [f"{attention}.rotary_emb.inv_freq", f"{attention}.k_proj.k_scale", "mtp.layers.0.fc.weight"]
    store(tmp_path, load(tmp_path) | {name: torch.ones(32) for name in names})
    assert_computes_what_transformers_does(tmp_path)


def checksum(directory):
    checkpoint = Checkpoint.open(directory)
    return settings.weights_checksum(checkpoint, checkpoint.open_weights())


SMALL = {"num_hidden_layers": 1, "num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 1}


@pytest.mark.parametrize("layout", ["stacked", "one by one", "NVFP4"])
@pytest.mark.parametrize("sampled", [False, True])
@pytest.mark.slow
def test_the_checksum_sees_a_change_in_any_tensor(tmp_path, monkeypatch, layout, sampled):
    """One value is enough in a model that is read whole. In a sampled one, it is one value of each row."""
    if layout == "NVFP4":
        write_compressed_tensors(tmp_path, "qwen3_moe", **SMALL)
    else:
        build("granitemoe" if layout == "stacked" else "qwen3_moe", **SMALL).save_pretrained(tmp_path)
    if sampled:
        monkeypatch.setattr(settings, "CHECKSUM_VALUES", 1000)
    tensors, seen = load(tmp_path), {checksum(tmp_path)}
    assert checksum(tmp_path) in seen
    for name, tensor in tensors.items():
        changed = tensor.clone()
        (changed if sampled else changed.view(-1)).view(torch.uint8)[..., -2] ^= 1
        store(tmp_path, tensors | {name: changed})
        seen.add(checksum(tmp_path))
    assert len(seen) == 1 + len(tensors)
