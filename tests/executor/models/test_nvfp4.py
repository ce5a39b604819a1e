"""NVFP4 checkpoints, against the compressed-tensors package and transformers."""

import functools
import json
import shutil
from unittest import mock

import attrs
import pytest
import safetensors
import torch
from compressed_tensors.entrypoints.convert import ModelOptNvfp4Converter

from executor import Checkpoint, Engine
from executor.backends.cpu import CpuBackend, instruction_sets
from executor.backends.reference import ReferenceBackend
from executor.models import safetensors_weights
from executor.models.formats.nvfp4 import Nvfp4
from executor.models.weights import as_floats
from phases import Chain, InvalidInputError
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.models import nvfp4_checkpoints as checkpoints
from tests.executor.models.families import IDS, row_errors, their_logits
from tests.executor.models.logits import logits_of
from tests.executor.models.test_checkpoints import edit
from tests.executor.test_conformance import SAMPLED, assert_same_output
from tests.executor.tiny import PROMPTS, TREE, tiny_engine

EXCLUDED = [r"re:.*layers\.0\.mlp", "model.layers.1.self_attn.k_proj", r"re:.*experts\.2\.up_proj"]
CASES = {
    "dense": {"family": "qwen3"},
    "experts": {"family": "qwen3_moe"},
    "weights-only": {"family": "qwen3_moe", "scheme": "NVFP4A16"},
    "some-excluded": {"family": "qwen3_moe", "ignore": EXCLUDED},  # Its head and a router are quantised.
}
EVERY_EXPERT = {"num_experts_per_tok": 6}  # So that no rounding can change the routing.
every_case = pytest.mark.parametrize("case", CASES)
# The package rounds what it decodes to bfloat16, and the fast back ends round their inputs too.
BACKENDS = {"reference": (ReferenceBackend, 0.02), "cuda": (stand_in_backend, 0.05)}
BACKENDS |= {isa: (functools.partial(CpuBackend, 2, isa), 0.05) for isa in instruction_sets()}


@attrs.frozen
class Written:
    directory: object
    modelopt: object
    decoded: dict
    logits: torch.Tensor


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(case):
        root, settings = tmp_path_factory.mktemp(case), CASES[case]
        decoded = checkpoints.write_compressed_tensors(root / "ct", **settings, **EVERY_EXPERT)
        algorithm = "W4A16_NVFP4" if "scheme" in settings else "NVFP4"
        modelopt = checkpoints.as_modelopt(root / "ct", root / "modelopt", algorithm)
        model = checkpoints.decoded_model(root / "decoded", settings["family"], decoded, **EVERY_EXPERT)
        return Written(root / "ct", modelopt, decoded, their_logits(model))

    return write


def logits(backend, directory):
    return logits_of(BACKENDS[backend][0](), Checkpoint.open(directory), IDS)


@every_case
@pytest.mark.slow
def test_weights_decode_exactly_as_the_package_decodes_them(written, case):
    checkpoint, stored = Checkpoint.open(written(case).directory), checkpoints.load(written(case).directory)
    source, kinds = checkpoint.open_weights(), set()
    assert {weight.name for weight in checkpoint.description.weights} == written(case).decoded.keys()
    for weight in checkpoint.description.weights:
        read = source.read(weight)
        kinds.add(type(read))
        assert isinstance(read, Nvfp4) == (f"{weight.name}_packed" in stored)
        assert torch.equal(as_floats(read).bfloat16(), written(case).decoded[weight.name])
    assert kinds == {Nvfp4, torch.Tensor}


def test_the_package_reads_our_modelopt_layout_as_its_own(written):
    case = written("experts")
    converter = ModelOptNvfp4Converter(
        ignore=[*checkpoints.USUAL, "model.embed_tokens"], targets=["re:.*_proj$"]
    )
    converted, original = converter.process(checkpoints.load(case.modelopt)), checkpoints.load(case.directory)
    assert converted.keys() == original.keys()
    for name, tensor in original.items():
        assert torch.allclose(converted[name].float(), tensor.float(), rtol=1e-6, atol=0), name


@every_case
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.slow
def test_logits_match_transformers_in_both_layouts(written, case, backend):
    ours, modelopt = logits(backend, written(case).directory), logits(backend, written(case).modelopt)
    assert row_errors(ours, written(case).logits).max() < BACKENDS[backend][1]
    # Where the scale is applied to each weight, dividing and multiplying differ in the last bit.
    assert row_errors(modelopt, ours).max() <= {"reference": 1e-5, "cuda": 0.02}.get(backend, 0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("first", "second", "suffixes"),
    [(".gate_proj", ".up_proj", ""), ("experts.0.", "experts.1.", "weight_global_scale")],
    ids=["gate and up", "two experts' scales"],
)
def test_a_swap_does_not_pass(written, tmp_path, backend, first, second, suffixes):
    wrong = checkpoints.swapped(written("experts").directory, tmp_path / "swapped", first, second, suffixes)
    assert row_errors(logits(backend, wrong), written("experts").logits).max() > 4 * BACKENDS[backend][1]


def test_weights_stay_4_bit_on_cpu(written):
    checkpoint = Checkpoint.open(written("experts").directory)
    source = checkpoint.open_weights()
    matrices = [source.read(weight) for weight in checkpoint.description.weights if len(weight.shape) == 2]
    quantised = sum(2 * part.codes.numel() for part in matrices if isinstance(part, Nvfp4))
    # The others are bfloat16, in groups of 64 outputs.
    others = sum(2 * 64 * part.shape[1] for part in matrices if not isinstance(part, Nvfp4))
    held = CpuBackend().load(checkpoint.description, source).weight_bytes
    assert 4 < 8 * (held - others) / quantised < 5.3  # With a 16-bit scale for every 16.


def test_a_file_is_not_opened_again_for_each_tensor(written, monkeypatch):
    """Each opening parses the whole header, and a model with experts has tens of thousands of tensors."""
    checkpoint, openings = (
        Checkpoint.open(written("experts").directory),
        mock.Mock(wraps=safetensors.safe_open),
    )
    source = checkpoint.open_weights()
    monkeypatch.setattr(safetensors, "safe_open", openings)
    monkeypatch.setattr(safetensors_weights, "MAPPED_BYTES", 100_000)
    CpuBackend().load(checkpoint.description, source)
    size = (written("experts").directory / checkpoints.WEIGHTS).stat().st_size
    assert 1 < openings.call_count <= 1 + size // 100_000


@pytest.mark.parametrize("case", ["experts", "some-excluded"])
def test_speculation_on_cpu_changes_no_bit(written, case):
    target = Checkpoint.open(written(case).directory)
    plain = tiny_engine("cpu", target, max_batch=1).generate(PROMPTS, SAMPLED)
    for shape in (Chain(7), TREE):
        engine = tiny_engine(CpuBackend(threads=2), target, draft=target, draft_quantize="auto", shape=shape)
        assert_same_output("cpu", engine.generate(PROMPTS, SAMPLED), plain)


def test_modelopts_settings_may_be_in_either_file_and_in_any_case(written, tmp_path):
    shutil.copytree(written("dense").modelopt, copy := tmp_path / "copy")
    expected = Checkpoint.open(copy).description
    settings = copy / "hf_quant_config.json"
    text = json.dumps(json.loads(settings.read_text()), indent=2).replace("NVFP4", "nvfp4")
    settings.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert Checkpoint.open(copy).description == expected
    settings.unlink()
    edit(copy / "config.json", quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert Checkpoint.open(copy).description == expected


def refusal(directory, **options):
    with pytest.raises(InvalidInputError) as caught:
        Engine.from_pretrained(directory, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("weight_scale", lambda t: t[:, :4], "is F8_E4M3 (128, 4); the config needs F8_E4M3 (128, 8)"),
        ("weight_scale", lambda t: t.float(), "is F32 (128, 8); the config needs F8_E4M3"),
        ("weight_packed", lambda t: t.T, "is U8 (64, 128); the config needs U8 (128, 64)"),
        ("weight_global_scale", lambda t: t.repeat(6), "is F32 (6,); the config needs floats () or (1,)"),
        ("weight_global_scale", None, "lacks 1 tensor(s)"),
        ("input_global_scale", None, "lacks 1 tensor(s)"),
        ("weight_global_scale", lambda t: t * 0, "must be above 0 and finite, not 0.0"),
        ("input_global_scale", lambda t: t * torch.nan, "must be above 0 and finite, not nan"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(written, tmp_path, name, change, message):
    shutil.copytree(written("experts").directory, copy := tmp_path / "copy")
    tensors, name = checkpoints.load(copy), f"model.layers.1.mlp.experts.4.up_proj.{name}"
    tensor = tensors.pop(name)
    checkpoints.store(copy, tensors | ({name: change(tensor)} if change else {}))
    assert name in (said := refusal(copy))
    assert message in said


FP4 = {"num_bits": 4, "group_size": 16}
CT = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method='gptq'"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "quant_algo='FP8'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo='NVFP4_AWQ'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size=32"),
        (CT | {"format": "pack-quantized", "config_groups": {"a": {"weights": FP4}}}, "the config needs I32"),
        (
            CT | {"config_groups": {"a": {"weights": FP4}, "b": {"format": "float-quantized"}}},
            "float-quantized",
        ),
        (CT | {"config_groups": {"a": {"weights": FP4 | {"symmetric": False}}}}, "symmetric=False"),
        (CT | {"config_groups": {"a": {"weights": FP4}}, "transform_config": {"u": 1}}, "transform_config"),
        (CT | {"config_groups": {"a": ["Linear"]}}, "must be a JSON object"),
        (CT, "no config_groups"),
        ("nvfp4", "quantization_config must be a JSON object"),
        (None, "lacks"),
    ],
)
def test_another_quantisation_is_refused_by_name(written, tmp_path, settings, message):
    shutil.copytree(written("dense").directory, copy := tmp_path / "copy")
    edit(copy / "config.json", quantization_config=settings)
    assert message in refusal(copy, progress=lambda *_: pytest.fail("weights were loaded"))
