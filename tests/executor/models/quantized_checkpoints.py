"""FP8 and integer checkpoints. Each writer gives every tensor as the format's own library decodes it."""

import json
import types

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors import PackedQuantizationCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from transformers import AwqConfig, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.executor.models.families import build
from tests.executor.models.nvfp4_checkpoints import USUAL, as_modules, load, store

# Matrices have several blocks of 128 each way. Every row takes every expert, so rounding cannot reroute it.
SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


def uneven_weights(directory, family, **changes):
    """Rows, columns and blocks differ in size, so that a neighbour's scale gives a wrong result."""
    build(family, **SIZES | changes).save_pretrained(directory)
    tensors, generator = load(directory), torch.Generator().manual_seed(1)
    for name, tensor in tensors.items():
        for height, width in [(1, 1024), (1024, 32), (128, 128)] if name.endswith("_proj.weight") else []:
            rows, columns = (torch.arange(size) for size in tensor.shape)
            factors = 2 ** (1.2 * torch.rand(len(rows), len(columns), generator=generator) - 0.7)
            tensor *= factors[rows // height][:, columns // width]
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def fit_scales(module):
    """Each block's scale and zero point follow from its least and greatest weight."""
    settings, (outputs, inputs) = module.quantization_scheme.weights, module.weight.shape
    blocks = {"tensor": (outputs, inputs), "channel": (1, inputs), "group": (1, settings.group_size)}
    block = tuple(blocks.get(settings.strategy) or settings.block_structure)
    least, greatest = (
        sign * torch.nn.functional.max_pool2d(sign * module.weight.float()[None], block, ceil_mode=True)[0]
        for sign in (-1, 1)
    )
    scales, zeros = calculate_qparams(least, greatest, settings)
    module.weight_scale.data = scales.view(module.weight_scale.shape).bfloat16()
    if not settings.symmetric:
        module.weight_zero_point.data = zeros.view(module.weight_zero_point.shape)


def compress(directory, tensors, groups, ignore=USUAL):
    model = as_modules(tensors)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            fit_scales(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    store(directory, model.state_dict())
    compressor.update_config(directory)
    compressor.decompress_model(model)
    return {name: tensor for name, tensor in model.state_dict().items() if name in tensors}


def write_compressed(directory, family, groups, ignore=USUAL, **changes):
    return compress(directory, uneven_weights(directory, family, **changes), groups, ignore)


def write_fp8(directory, family, block=(128, 128), **changes):
    settings = FineGrainedFP8Config(weight_block_size=block)
    quantizer = types.SimpleNamespace(quantization_config=settings)
    decoded, stored = uneven_weights(directory, family, **changes), {}
    for name, tensor in decoded.items():
        if name.endswith("_proj.weight"):
            stored |= Fp8Quantize(quantizer).convert({name: tensor})
            pair = {"weight": stored[name], "weight_scale_inv": stored[f"{name}_scale_inv"]}
            decoded[name] = Fp8Dequantize(quantizer).convert(pair)["weight"]
    store(directory, decoded | stored)
    set_quantization(directory, settings.to_dict())
    return decoded


def write_awq(directory, family, group_size=64, **changes):
    """No library here writes AWQ. Any bits make a valid file, though, so the words are random."""
    settings = AwqConfig(bits=4, group_size=group_size).to_dict() | {"version": "gemm"}
    converter, generator = AutoAWQConverter(group_size=group_size), torch.Generator().manual_seed(2)
    (scheme,) = converter.update_config(None).config_groups.values()
    decoded, stored = uneven_weights(directory, family, **changes), {}

    def words(*shape):
        return torch.randint(-(2**31), 2**31, shape, generator=generator, dtype=torch.int32)

    for name, tensor in decoded.items():
        if not name.endswith("_proj.weight"):
            stored[name] = tensor
            continue
        (outputs, inputs), module = tensor.shape, name.removesuffix("weight")
        scales = (0.3 + torch.rand(inputs // group_size, outputs, generator=generator)) / (6 * inputs**0.5)
        own = {"qweight": words(inputs, outputs // 8), "qzeros": words(len(scales), outputs // 8)}
        own = {module + kind: part for kind, part in (own | {"scales": scales.half()}).items()}
        stored |= own
        converted = {kind.removeprefix(module): part for kind, part in converter.process(own).items()}
        decoded[name] = PackedQuantizationCompressor.decompress(converted, scheme)["weight"]
    store(directory, stored)
    set_quantization(directory, settings)
    return decoded


def set_quantization(directory, settings):
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def group(targets=("Linear",), inputs=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


def compressed(family, *groups, **options):
    """A group is a name of the package's presets, or its settings."""
    named = dict((g, ["Linear"]) if isinstance(g, str) else (f"group_{n}", g) for n, g in enumerate(groups))
    return write_compressed, family, {"groups": named, **options}


INT8_ROWS = {"num_bits": 8, "strategy": "token", "dynamic": True}
INT8_STATIC = {"num_bits": 8, "strategy": "tensor", "symmetric": False}
EXCLUDED = ["model.layers.0.self_attn.k_proj", r"re:.*experts\.1\.up_proj", r"re:.*mlp\.down_proj"]
CASES = {
    "fp8": (write_fp8, "qwen3", {}),
    "fp8-experts": (write_fp8, "qwen3_moe", {}),
    "fp8-one-scale": (write_fp8, "qwen3", {"block": None}),
    "awq": (write_awq, "qwen2", {}),
    "awq-experts": (write_awq, "qwen3_moe", {"group_size": 128}),
    "w4a16": compressed("qwen3", "W4A16"),
    "w4a16-asymmetric": compressed("qwen3", "W4A16_ASYM"),
    "w4a16-channel": compressed("qwen3", group(num_bits=4, strategy="channel", symmetric=False)),
    "w4a16-tensor": compressed("qwen3", group(num_bits=4, strategy="tensor", symmetric=False)),
    "w4a16-ordered": compressed("qwen3", group(num_bits=4, group_size=32, actorder="weight")),
    "w4a16-short-groups": compressed("qwen3", group(num_bits=4, group_size=16)),
    # The head, with its odd number of outputs, and the router are quantised.
    "w4a16-excluded": compressed("qwen3_moe", "W4A16_ASYM", ignore=EXCLUDED),
    "w4a8": compressed("qwen3", "W4A8"),
    "w4a8-unpacked": compressed(
        "qwen3", group(inputs=INT8_ROWS, num_bits=4, group_size=64) | {"format": "int-quantized"}
    ),
    "w8a16": compressed("qwen3", "W8A16"),
    "w8a16-asymmetric": compressed("qwen3", group(num_bits=8, group_size=64, symmetric=False)),
    "w8a8": compressed("qwen3", "W8A8"),
    "w8a8-static": compressed("qwen3", group(inputs=INT8_STATIC, num_bits=8, strategy="tensor")),
    "w8a8-asymmetric": compressed(
        "qwen3", group(inputs=INT8_ROWS, num_bits=8, strategy="channel", symmetric=False)
    ),
    "fp8-tensor": compressed("qwen3", "FP8"),
    "fp8-channel": compressed("qwen3", "FP8_DYNAMIC", ignore=EXCLUDED),
    "fp8-weights-only": compressed("qwen3", group(num_bits=8, type="float", strategy="channel")),
    "fp8-block": compressed("qwen3", "FP8_BLOCK", intermediate_size=320),  # The MLP's last blocks are short.
    "fp8-block-excluded": compressed("qwen3_moe", "FP8_BLOCK", ignore=[*USUAL, *EXCLUDED]),
    "several-groups": compressed(
        "qwen3",
        group([r"re:.*[qo]_proj"], num_bits=8, type="float", strategy="channel"),
        group([r"re:.*k_proj"], num_bits=8, group_size=128),
        group([r"re:.*gate_proj"], num_bits=4, group_size=32, symmetric=False),
        group([r"re:.*down_proj"], num_bits=4, group_size=32),
        group(num_bits=4, group_size=128),
    ),
}


def write(case, directory):
    writer, family, options = CASES[case]
    return writer(directory, family, **options)
