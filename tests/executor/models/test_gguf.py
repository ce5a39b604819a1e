"""GGUF files of every family and type, against transformers on the dequantised weights."""

import gc

import gguf
import numpy as np
import psutil
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from executor import Checkpoint
from executor.backends.cpu import CpuBackend
from executor.backends.reference import ReferenceBackend
from executor.models.description import Precision
from executor.models.families import FAMILIES as SUPPORTED
from executor.models.formats.ggml import GgmlBlocks
from executor.models.operations import attention_settings
from executor.models.weights import as_floats
from phases import Chain
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.models.families import IDS, YARN, build, row_errors, their_logits
from tests.executor.models.gguf_files import setting, write_gguf
from tests.executor.models.logits import logits_of
from tests.executor.models.test_checkpoints import LLAMA_3
from tests.executor.test_conformance import SAMPLED, assert_same_output
from tests.executor.tiny import PROMPTS, tiny_engine

# These changes take out what GGUF has no key for, and add what it spells in a way of its own.
_NO_WINDOW = {"use_sliding_window": False, "sliding_window": None}
# Where rounding sends one row to another expert, a recurrent state carries that into the later rows.
_EVERY_EXPERT = {"num_experts": 3, "num_experts_per_tok": 3}
IN_GGUF = {
    "llama-biased": {"rope_parameters": LLAMA_3},
    "mistral": {
        "sliding_window": None,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0},
    },
    "qwen2": _NO_WINDOW | {"rope_parameters": YARN},
    "qwen3": _NO_WINDOW | {"rms_norm_eps": 0.01},
    "gemma2": {"query_pre_attn_scalar": 64},
    "granitemoe": {},
    "qwen3_moe": {"moe_intermediate_size": 64},
    "smollm3": _NO_WINDOW | {"no_rope_layers": None, "num_hidden_layers": 4},
    "qwen3_5": {},
    "qwen3_5_moe": _EVERY_EXPERT,
    "qwen3_next": _EVERY_EXPERT | {"norm_topk_prob": True, "mlp_only_layers": []},
    "gemma3": {"query_pre_attn_scalar": 64, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    "gemma4-small": {},
    "gemma4-experts": {},
    "gemma4_unified": {},
    "gpt_oss": {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
    "lfm2": {"conv_bias": False, "block_auto_adjust_ff_dim": False},
}
BLOCK_TYPES = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS IQ3_S MXFP4"
WIDE = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 256, "num_hidden_layers": 1}


def mixed(name):
    return Type.Q4_0 if "attn_k" in name or "ffn_up" in name else Type.Q8_0


def test_no_family_is_left_out():
    assert {name.partition("-")[0] for name in IN_GGUF} == SUPPORTED.keys()


@pytest.mark.parametrize("family", IN_GGUF)
@pytest.mark.slow
def test_logits_match_transformers(tmp_path, family):
    model = build(family, **IN_GGUF[family])
    checkpoint = Checkpoint.open(write_gguf(tmp_path / "model.gguf", model, mixed))
    expected = their_logits(model)
    assert (logits_of(ReferenceBackend(), checkpoint, IDS) - expected).abs().max() < 1e-3
    for backend in (CpuBackend(threads=1), stand_in_backend()):
        assert row_errors(logits_of(backend, checkpoint, IDS), expected).median() < 0.04


def joined(whole, *parts, axis=0):
    """Return a `change` that joins these tensors in each layer that has them, as the converter may."""

    def change(keys, tensors):
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            arrays, kinds = zip(*(tensors.pop(name.replace(parts[0], part)) for part in parts), strict=True)
            tensors[name.replace(parts[0], whole)] = np.concatenate(arrays, axis), kinds[0]

    return change


def with_drafting_layer(keys, tensors):
    marks = [True, False, True, False]
    setting(qwen35__block_count=4, qwen35__nextn_predict_layers=1)(keys, tensors)
    setting(qwen35__attention__recurrent_layers=marks, qwen35__full_attention_interval=4)(keys, tensors)
    tensors |= {
        f"blk.3.{name}.weight": tensors["blk.1.attn_k.weight"] for name in ("attn_k", "nextn.eh_proj")
    }


def with_idle_keys(keys, tensors):
    tensors["blk.4.attn_k.weight"] = tensors["blk.2.attn_k.weight"]


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama-biased", joined("attn_qkv", "attn_q", "attn_k", "attn_v")),
        ("qwen3_5", joined("attn_qkv_gate", "attn_qkv", "attn_gate")),
        ("qwen3_5", joined("ssm_beta_alpha", "ssm_beta", "ssm_alpha")),
        ("qwen3_5_moe", joined("ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)),
        ("qwen3_5", with_drafting_layer),
        ("gemma4-small", with_idle_keys),
    ],
)
def test_tensors_may_be_joined_or_idle(tmp_path, family, change):
    model = build(family, **IN_GGUF[family])
    checkpoint = Checkpoint.open(write_gguf(tmp_path / "model.gguf", model, Type.Q8_0, change=change))
    assert (logits_of(ReferenceBackend(), checkpoint, IDS) - their_logits(model)).abs().max() < 1e-3


def test_an_older_file_of_qwen3_next_keeps_its_projections_fused(tmp_path):
    def fuse(keys, tensors):
        for layer in (0, 2):
            del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
            fused = model.model.layers[layer].linear_attn.in_proj_qkvz.weight
            tensors[f"blk.{layer}.ssm_in.weight"] = fused.numpy(), Type.F32

    model = build("qwen3_next", **IN_GGUF["qwen3_next"])
    checkpoint = Checkpoint.open(write_gguf(tmp_path / "model.gguf", model, change=fuse))
    assert (logits_of(ReferenceBackend(), checkpoint, IDS) - their_logits(model)).abs().max() < 1e-3


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", *BLOCK_TYPES.split()])
@pytest.mark.slow
def test_each_type_gives_the_librarys_weights_as_they_are_stored(tmp_path, kind):
    model = build("llama-biased", **WIDE)
    checkpoint = Checkpoint.open(write_gguf(tmp_path / "model.gguf", model, Type[kind]))
    description, source, expected = checkpoint.description, checkpoint.open_weights(), model.state_dict()
    is_float = kind not in BLOCK_TYPES.split()
    for weight in description.weights:
        stored = source.read(weight)
        assert isinstance(stored, torch.Tensor if is_float or len(weight.shape) == 1 else GgmlBlocks)
        assert torch.equal(as_floats(stored).float(), expected[weight.name]), weight.name
    assert description.precision is (Precision.FLOAT if is_float else Precision.GGML)
    if not is_float:
        block, block_bytes = gguf.GGML_QUANT_SIZES[Type[kind]]
        assert 0 < description.stored_bits - 8 * block_bytes / block < 0.2  # Norms and biases are floats.


def test_the_largest_gemma_scales_attention_by_its_width(tmp_path):
    sizes = {"hidden_size": 8, "head_dim": 2, "intermediate_size": 8, "num_hidden_layers": 46}
    checkpoint = Checkpoint.open(write_gguf(tmp_path / "model.gguf", build("gemma2", **sizes)))
    assert attention_settings(checkpoint.description.operations)[0].scale == (8 / 2) ** -0.5


def test_the_file_is_mapped_only_while_a_weight_is_in_use(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", build("granitemoe"), Type.Q8_0)

    def is_mapped():
        return any(region.path == str(path) for region in psutil.Process().memory_maps())

    gc.disable()  # A mapping must not wait for the collector.
    try:
        checkpoint = Checkpoint.open(path)
        held = checkpoint.open_weights().read(checkpoint.description.weights[0])
        assert is_mapped()
        del held
        with tiny_engine("cpu", checkpoint), tiny_engine("reference", checkpoint):
            assert not is_mapped()
    finally:
        gc.enable()


def test_speculation_on_cpu_changes_no_bit(tmp_path):
    target = Checkpoint.open(write_gguf(tmp_path / "model.gguf", build("granitemoe"), mixed))
    plain = tiny_engine("cpu", target, max_batch=1).generate(PROMPTS, SAMPLED)
    results = tiny_engine("cpu", target, draft=target, shape=Chain(7)).generate(PROMPTS, SAMPLED)
    assert_same_output("cpu", results, plain)
    assert sum(result.stats.accepted for result in results) > 10
