"""NVFP4 checkpoints that the compressed-tensors package writes, and the same weights in ModelOpt's layout."""

import json
import shutil

import safetensors.torch
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import nn

from tests.executor.models.families import build

WEIGHTS = "model.safetensors"
USUAL = ["lm_head", r"re:.*mlp\.gate$"]


def load(directory):
    return dict(sorted(safetensors.torch.load((directory / WEIGHTS).read_bytes()).items()))


def store(directory, tensors):
    safetensors.torch.save_file(
        {name: t.detach().contiguous() for name, t in tensors.items()}, directory / WEIGHTS
    )


def as_modules(tensors):
    """A Linear for each matrix, each expert's too, as llm-compressor arranges a model before it quantises."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, leaf, kind = name.split(".")
        parent = root
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        if not hasattr(parent, leaf):
            weight = tensors[name.removesuffix(kind) + "weight"]
            is_linear = weight.dim() == 2 and leaf != "embed_tokens"
            parent.add_module(leaf, nn.Linear(*weight.shape[::-1], bias=False) if is_linear else nn.Module())
        getattr(parent, leaf).register_parameter(kind, nn.Parameter(tensor.bfloat16(), requires_grad=False))
    return root


def write_compressed_tensors(directory, family, scheme="NVFP4", ignore=USUAL, **changes):
    """Gives every tensor as the package decodes it. No two modules have the same global scale."""
    build(family, **changes).save_pretrained(directory)
    model = as_modules(load(directory))
    apply_quantization_config(model, QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=ignore))
    quantised = [module for module in model.modules() if hasattr(module, "quantization_scheme")]
    for number, module in enumerate(quantised):
        blocks, headroom = module.weight.float().unflatten(1, (-1, 16)), 1 + number * 7 % 11 / 3
        overall = generate_gparam(blocks.min() * headroom, blocks.max() * headroom)
        scales, _ = calculate_qparams(
            blocks.amin(2), blocks.amax(2), module.quantization_scheme.weights, overall
        )
        module.weight_global_scale.data, module.weight_scale.data = overall, scales
        if scheme == "NVFP4":
            module.input_global_scale.data = generate_gparam(torch.tensor(0.0), torch.tensor(4.0 * headroom))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    store(directory, model.state_dict())
    compressor.update_config(directory)
    compressor.decompress_model(model)
    return {
        name: tensor for name, tensor in model.state_dict().items() if name.endswith((".weight", ".bias"))
    }


def as_modelopt(source, directory, algorithm="NVFP4"):
    """Its global scales are the reciprocals, as scalars, and its settings are in a file of their own."""
    shutil.copytree(source, directory)
    names = {
        "weight_packed": "weight",
        "weight_global_scale": "weight_scale_2",
        "input_global_scale": "input_scale",
    }
    tensors = {}
    for name, tensor in load(source).items():
        module, _, kind = name.rpartition(".")
        tensors[f"{module}.{names.get(kind, kind)}"] = 1 / tensor[0] if "global" in kind else tensor
    store(directory, tensors)
    config = json.loads((directory / "config.json").read_text())
    excluded = config.pop("quantization_config")["ignore"]
    (directory / "config.json").write_text(json.dumps(config))
    settings = {
        "quant_algo": algorithm,
        "kv_cache_quant_algo": None,
        "group_size": 16,
        "exclude_modules": excluded,
    }
    (directory / "hf_quant_config.json").write_text(
        json.dumps({"producer": {"name": "modelopt"}, "quantization": settings})
    )
    return directory


def decoded_model(directory, family, decoded, **changes):
    """Transformers' model, in float32, with the weights as the package decodes them."""
    model = build(family, **changes)
    model.save_pretrained(directory)
    store(directory, {name: tensor.float() for name, tensor in decoded.items()})
    return type(model).from_pretrained(directory, attn_implementation="eager").requires_grad_(False)


def swapped(source, directory, first, second, suffixes):
    """A copy in which two modules have exchanged the tensors with these suffixes."""
    shutil.copytree(source, directory)
    tensors = load(source)
    for name in [name for name in tensors if first in name and name.endswith(suffixes)]:
        other = name.replace(first, second)
        tensors[name], tensors[other] = tensors[other], tensors[name]
    store(directory, tensors)
    return directory
