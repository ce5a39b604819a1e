"""FP8, compressed-tensors and AWQ checkpoints, against the formats' own libraries and transformers."""

import functools
import json
import shutil

import attrs
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from executor import Checkpoint
from executor.backends.cpu import CpuBackend
from executor.backends.reference import ReferenceBackend
from executor.models.description import Precision
from executor.models.formats.base import Quantized
from executor.models.weights import as_floats
from phases import InvalidInputError
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.models.families import IDS, row_errors, their_logits
from tests.executor.models.logits import logits_of
from tests.executor.models.nvfp4_checkpoints import WEIGHTS, load, store, swapped
from tests.executor.models.quantized_checkpoints import CASES, set_quantization, write
from tests.executor.test_conformance import SAMPLED, assert_same_output
from tests.executor.tiny import PROMPTS, TREE, tiny_engine

every_case = pytest.mark.parametrize("case", CASES)
# The libraries round what they decode to 16 bits, and the fast back ends round their inputs too.
BACKENDS = {
    "reference": (ReferenceBackend, 0.02),
    "cpu": (CpuBackend, 0.05),
    "cuda": (stand_in_backend, 0.05),
}
FP8_INPUTS = 0.15  # Each input is then off by up to a sixteenth.


@attrs.frozen
class Written:
    directory: object
    decoded: dict
    logits: torch.Tensor


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def cached(case):
        directory, floats = tmp_path_factory.mktemp(case), tmp_path_factory.mktemp("floats")
        decoded = write(case, directory)
        store(floats, {name: tensor.float() for name, tensor in decoded.items()})
        config = AutoConfig.from_pretrained(directory)
        del config.quantization_config
        config.save_pretrained(floats)
        model = AutoModelForCausalLM.from_pretrained(floats, attn_implementation="eager")
        return Written(directory, decoded, their_logits(model.requires_grad_(False)))

    return cached


@pytest.fixture
def copy_of(written, tmp_path):
    return lambda case: shutil.copytree(written(case).directory, tmp_path / "copy")


@every_case
@pytest.mark.slow
def test_weights_decode_exactly_as_the_formats_library_decodes_them(written, case):
    checkpoint, stored = Checkpoint.open(written(case).directory), load(written(case).directory)
    source = checkpoint.open_weights()
    assert {weight.name for weight in checkpoint.description.weights} == written(case).decoded.keys()
    for weight in checkpoint.description.weights:
        read, expected = source.read(weight), written(case).decoded[weight.name]
        is_float = weight.name in stored and stored[weight.name].dtype == torch.bfloat16
        assert isinstance(read, Quantized) != is_float
        assert torch.equal(as_floats(read).to(expected.dtype), expected), weight.name
        assert torch.equal(as_floats(read[3:7]), as_floats(read)[3:7])


@every_case
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_logits_match_transformers(written, case, backend):
    make, limit = BACKENDS[backend]
    checkpoint, backend = Checkpoint.open(written(case).directory), make()
    if backend.choose_kernels(checkpoint.description)["EXTEND"].name.endswith("fp8"):
        limit = FP8_INPUTS
    assert row_errors(logits_of(backend, checkpoint, IDS), written(case).logits).max() < limit


@pytest.mark.parametrize(
    ("case", "suffix"), [("fp8", "weight_scale_inv"), ("awq", "qzeros"), ("w4a16", "weight_scale")]
)
def test_another_modules_scales_do_not_pass(written, tmp_path, case, suffix):
    wrong = swapped(written(case).directory, tmp_path / "swapped", ".gate_proj", ".up_proj", suffix)
    logits = logits_of(ReferenceBackend(), Checkpoint.open(wrong), IDS)
    assert row_errors(logits, written(case).logits).max() > FP8_INPUTS


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        ("fp8", Precision.FP8),
        ("fp8-channel", Precision.FP8),
        ("awq", Precision.INT4),
        ("w4a16-asymmetric", Precision.INT4),
        ("w4a16-short-groups", Precision.INT4),
        ("w8a16-asymmetric", Precision.INT8),
        ("w8a8", Precision.INT8),
    ],
)
def test_the_config_tells_the_size_in_the_file(written, case, precision):
    description = Checkpoint.open(written(case).directory).description
    size = sum(
        t.nbytes
        for name, t in load(written(case).directory).items()
        if ".q_proj." in name and "bias" not in name
    )
    assert description.precision is precision
    assert description.stored_bits == pytest.approx(8 * size / 256**2, abs=0.005)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["fp8-experts", "several-groups"])
def test_speculation_on_cpu_changes_no_bit(written, case):
    target = Checkpoint.open(written(case).directory)
    plain = tiny_engine("cpu", target, max_batch=1).generate(PROMPTS, SAMPLED)
    engine = tiny_engine("cpu", target, draft=target, draft_quantize="auto", shape=TREE)
    assert_same_output("cpu", engine.generate(PROMPTS, SAMPLED), plain)


QWEN_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "gemm"}


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("fp8", QWEN_FP8),
        ("fp8", QWEN_FP8 | {"quant_method": "FP8", "fmt": "E4M3"}),
        ("fp8-tensor", {"quant_method": "fp8", "activation_scheme": "static"}),
        ("awq", AWQ | {"version": "GEMM", "modules_to_not_convert": None}),
        ("awq", AWQ | {"zero_point": False}),
    ],
)
def test_other_writers_settings_give_the_same_weights(written, copy_of, case, settings):
    set_quantization(copy := copy_of(case), settings)
    ours, theirs = (Checkpoint.open(directory) for directory in (written(case).directory, copy))
    one, other = ours.open_weights(), theirs.open_weights()
    assert all(as_floats(one.read(w)).equal(as_floats(other.read(w))) for w in ours.description.weights)


def changed(directory, name, change):
    tensors, name = load(directory), f"model.layers.0.mlp.up_proj.{name}"
    tensor = tensors.pop(name, None)
    store(directory, tensors | ({name: change(tensor)} if change else {}))
    return name


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ("fp8", "weight_scale_inv", None, "lacks 1 tensor(s)"),
        ("fp8", "weight_scale_inv", lambda t: t.T, "is F32 (2, 3); the config needs floats (3, 2)"),
        (
            "fp8",
            "weight",
            lambda t: t.view(torch.float8_e5m2),
            "is F8_E5M2 (384, 256); the config needs F8_E4M3",
        ),
        ("fp8", "weight", lambda t: t.bfloat16(), "which its config has no use for"),
        ("awq", "qweight", lambda t: t.view(384, 32), "is I32 (384, 32); the config needs I32 (256, 48)"),
        ("awq", "qzeros", None, "lacks 1 tensor(s)"),
        ("awq", "scales", lambda t: t[:2], "is F16 (2, 384); the config needs floats (4, 384)"),
        (
            "w4a16",
            "weight_packed",
            lambda t: t.repeat(1, 2),
            "is I32 (384, 64); the config needs I32 (384, 32)",
        ),
        ("w4a16", "weight_g_idx", lambda _: torch.zeros(256), "which its config has no use for"),
        ("w4a16", "weight_zero_point", lambda _: torch.ones(48, 2).int(), "which its config has no use for"),
        ("w4a16-asymmetric", "weight_zero_point", None, "lacks 1 tensor(s)"),
        ("w8a8", "weight", lambda t: t.view(torch.uint8), "is U8 (384, 256); the config needs I8"),
        ("several-groups", "weight_scale", lambda t: t[:, :1], "is BF16 (384, 1); the config needs floats"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named_before_any_is_read(copy_of, case, name, change, message):
    name = changed(copy := copy_of(case), name, change)
    with pytest.raises(InvalidInputError, match=name) as caught:
        Checkpoint.open(copy).open_weights()
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ("fp8", "weight_scale_inv", lambda t: t / 0, "has a value that is not finite"),
        ("awq", "scales", lambda t: t * torch.nan, "has a value that is not finite"),
        ("w8a8", "weight_scale", lambda t: t / 0, "has a value that is not finite"),
        ("w4a16", "weight_shape", lambda t: t - 1, r"is \[383, 255\]; the config needs \[384, 256\]"),
        ("w4a8-unpacked", "weight", lambda t: t - 1, "has a value that does not fit in 4 bits"),
    ],
)
def test_a_value_that_cannot_be_is_named(copy_of, case, name, change, message):
    name = changed(copy := copy_of(case), name, change)
    with pytest.raises(InvalidInputError, match=f"{name} {message}"):
        logits_of(ReferenceBackend(), Checkpoint.open(copy), IDS)


@pytest.mark.parametrize("case", ["fp8", "awq", "w4a16"])
def test_a_truncated_file_is_refused(copy_of, case):
    file = copy_of(case) / WEIGHTS
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(InvalidInputError, match=f"{WEIGHTS} is truncated or damaged"):
        Checkpoint.open(file.parent).open_weights()


def compressed(form="pack-quantized", **weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "group_size": 128} | weights}}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"quant_method": "bitsandbytes"},
            "quant_method='bitsandbytes' is not supported; it must be 'compressed",
        ),
        ({"quant_method": ["awq"]}, "quant_method=['awq']"),
        (QWEN_FP8 | {"fmt": "e5m2"}, "fmt='e5m2'"),
        (QWEN_FP8 | {"weight_block_size": 128}, "weight_block_size must be a list of two sizes"),
        (QWEN_FP8 | {"weight_block_size": [128, 0]}, "weight_block_size must be"),
        (AWQ | {"version": "gemv"}, "version='gemv'"),
        (AWQ | {"bits": 3}, "bits=3"),
        (AWQ | {"group_size": "128"}, "group_size must be"),
        (compressed(actorder="group"), "actorder='group'"),
        (compressed(actorder=True), "actorder=True"),
        (compressed(num_bits=3), "num_bits=3"),
        (compressed(type="float"), "type='float'"),
        (compressed(symmetric="no"), "symmetric='no'"),
        (compressed(strategy="tensor_group"), "strategy='tensor_group'"),
        (compressed(strategy="block"), "block_structure must be a list of two sizes"),
        (compressed(group_size=0), "group_size must be"),
        (compressed("float-quantized", type="float"), "num_bits=4"),
        (compressed("marlin-24"), "format='marlin-24'"),
        (compressed("mxfp4-pack-quantized"), "format='mxfp4-pack-quantized'"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "format='sparse-24-bitmask'"),
        (
            compressed()
            | {"config_groups": {n: {"weights": {"num_bits": 4, "group_size": n}} for n in range(1, 99)}},
            "98 different schemes",
        ),
    ],
)
def test_an_unknown_form_is_refused_from_the_config_alone(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": settings})
    )
    with pytest.raises(InvalidInputError) as caught:
        Checkpoint.open(tmp_path)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("case", "settings", "message"),
    [
        ("w4a16", compressed(group_size=96), "q_proj .* its 256 inputs do not divide into groups of 96"),
        ("w4a16", compressed(num_bits=8), r"q_proj.weight_packed .* the config needs I32 \(256, 64\)"),
        ("w4a16", AWQ, "lacks 7 tensor"),
        ("fp8", QWEN_FP8 | {"weight_block_size": [64, 128]}, r"the config needs floats \(4, 2\)"),
        ("fp8", None, "is F8_E4M3 .* the config needs floats"),
    ],
)
def test_settings_that_contradict_the_tensors_are_refused(copy_of, case, settings, message):
    set_quantization(copy := copy_of(case), settings)
    with pytest.raises(InvalidInputError, match=message):
        Checkpoint.open(copy).open_weights()
