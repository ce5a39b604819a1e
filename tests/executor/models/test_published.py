"""Checkpoints in their published forms: multimodal, quantised, or with an older spelling of their config."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama import modeling_llama
from transformers.models.qwen3_next.modeling_qwen3_next import apply_rotary_pos_emb

from executor import Checkpoint
from executor.backends.cpu import CpuBackend
from executor.backends.reference import ReferenceBackend
from executor.models.description import Precision
from executor.models.families import decoder_of
from executor.models.weights import as_floats
from phases import InvalidInputError
from tests.executor.models.families import FAMILIES, IDS, SIZES, YARN, build, row_errors, their_logits
from tests.executor.models.gguf_files import setting, write_gguf
from tests.executor.models.logits import logits_of
from tests.executor.models.nvfp4_checkpoints import load, store
from tests.executor.models.published import TOWERS, build_multimodal, write_mxfp4
from tests.executor.models.quantized_checkpoints import write_fp8
from tests.executor.models.test_checkpoints import edit


def assert_matches(path, model):
    logits = logits_of(ReferenceBackend(), Checkpoint.open(path), IDS)
    assert (logits - their_logits(model)).abs().max() < 1e-3


@pytest.mark.parametrize("family", TOWERS)
def test_a_multimodal_checkpoint_loads_as_its_text_model(tmp_path, family):
    (model := build_multimodal(family)).save_pretrained(tmp_path)
    assert any("language_model." in name for name in load(tmp_path))
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(("outer", "expected"), [(None, {7}), ([8, 9], {8, 9})])
def test_a_multimodal_models_own_eos_comes_before_its_text_models(tmp_path, outer, expected):
    config = {"model_type": "gemma3", "text_config": SIZES | {"eos_token_id": 7}, "eos_token_id": outer}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Checkpoint.open(tmp_path).eos_token_ids == expected


def test_only_layers_that_share_kv_may_hold_idle_projections(tmp_path):
    (model := build("gemma4-small")).save_pretrained(tmp_path)
    idle = {f"model.layers.3.self_attn.{n}.weight": torch.ones(3) for n in ("k_proj", "v_proj", "k_norm")}
    store(tmp_path, load(tmp_path) | idle)
    assert_matches(tmp_path, model)
    edit(tmp_path / "config.json", attention_k_eq_v=True)
    with pytest.raises(InvalidInputError, match=r"such as model\.layers\.2\.self_attn\.v_proj"):
        Checkpoint.open(tmp_path).open_weights()


MULTIMODAL_ROPE = {"rope_type": "default", "mrope_section": [3, 3, 2], "mrope_interleaved": True}


@pytest.mark.parametrize(
    "settings",
    [
        *(FAMILIES[name] for name in ("gemma3", "gemma4-experts", "qwen3_next", "lfm2")),
        {"model_type": "qwen3_5_text", "full_attention_interval": 2, "rope_parameters": MULTIMODAL_ROPE},
        {"model_type": "gpt_oss", "rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "rope_theta": 50.0},
        {"model_type": "qwen3", "rope_scaling": {"type": "yarn", "factor": 4.0}},
        {"model_type": "lfm2", "tie_embedding": False, "block_auto_adjust_ff_dim": False},
    ],
    ids=lambda settings: settings["model_type"],
)
def test_an_older_spelling_means_what_transformers_makes_of_it(settings):
    respelled = AutoConfig.for_model(**json.loads(json.dumps(SIZES | settings))).to_json_string()
    assert decoder_of(SIZES | settings).whole_model() == decoder_of(json.loads(respelled)).whole_model()


@pytest.mark.parametrize("share", [1.0, 0.5])
def test_any_family_takes_yarn_and_partial_rope(tmp_path, monkeypatch, share):
    """Transformers' Llama cannot turn part of a head, so it borrows that from Qwen3-Next."""
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", apply_rotary_pos_emb)
    rope = YARN | {"partial_rotary_factor": share, "beta_fast": 4.0, "attention_factor": 1.3}
    (model := build("llama-biased", rope_parameters=rope)).save_pretrained(tmp_path)
    assert_matches(tmp_path, model)
    keys = setting(llama__rope__scaling__yarn_beta_fast=4.0, llama__rope__scaling__yarn_attn_factor=1.3)
    assert_matches(write_gguf(tmp_path / "model.gguf", model, change=keys), model)


def test_a_quantised_hybrid_may_leave_its_small_projections_as_floats(tmp_path):
    decoded = write_fp8(tmp_path, "qwen3_5_moe", num_hidden_layers=3, shared_expert_intermediate_size=128)
    config = AutoConfig.from_pretrained(tmp_path)
    del config.quantization_config
    config.save_pretrained(plain := tmp_path / "plain")
    store(plain, decoded)
    assert_matches(tmp_path, AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32))


def test_mxfp4_experts_are_transformers_and_keep_four_bits_on_cpu(tmp_path):
    model, checkpoint = write_mxfp4(tmp_path, intermediate_size=256), Checkpoint.open(tmp_path)
    description, source = checkpoint.description, checkpoint.open_weights()
    assert description.precision is Precision.MXFP4
    up = as_floats(source.read(description.mixtures[1].experts[4].up))
    assert up.equal(model.model.layers[1].mlp.experts.gate_up_proj[4, :, 1::2].T)
    assert_matches(tmp_path, model)
    assert row_errors(logits_of(CpuBackend(threads=1), checkpoint, IDS), their_logits(model)).median() < 0.04

    model.save_pretrained(tmp_path / "widened")
    kept, widened = (
        CpuBackend(threads=1).load(own.description, own.open_weights()).weight_bytes
        for own in (checkpoint, Checkpoint.open(tmp_path / "widened"))
    )
    weights = sum(stack.numel() for stack in model.parameters() if stack.dim() == 3)
    assert 16 - 8 * (widened - kept) / weights <= 4.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda scales: scales.index_fill(0, torch.tensor(5), 255), "scales has a value that is not finite"),
        (lambda scales: scales[:, 1:], r"down_proj_scales .* the config needs U8 \(6, 128, 3\)"),
    ],
)
def test_damaged_mxfp4_is_named(tmp_path, change, message):
    write_mxfp4(tmp_path)
    tensors, name = load(tmp_path), "model.layers.1.mlp.experts.down_proj_scales"
    store(tmp_path, tensors | {name: change(tensors[name])})
    with pytest.raises(InvalidInputError, match=message):
        logits_of(ReferenceBackend(), Checkpoint.open(tmp_path), IDS)
