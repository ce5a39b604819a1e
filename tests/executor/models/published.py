"""Small checkpoints in the forms in which their families are published."""

import copy

import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.executor.models.families import FAMILIES, SIZES, build, randomized
from tests.executor.models.nvfp4_checkpoints import load, store
from tests.executor.models.quantized_checkpoints import set_quantization

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN = {"vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}}
TOWERS = {
    "qwen3_5": _QWEN | {"tie_word_embeddings": True},
    "qwen3_5_moe": _QWEN,
    "gemma3": {"vision_config": _TOWER | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    "gemma4-small": {
        "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
        "audio_config": _TOWER | {"output_proj_dims": 16},
    },
    "gemma4_unified": {
        "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2, "mm_posemb_size": 4},
        "audio_config": {},
    },
}


def build_multimodal(family, **changes):
    text = copy.deepcopy(SIZES | FAMILIES[family] | {"pad_token_id": 0} | changes)
    wrapper = text.pop("model_type").removesuffix("_text")
    config = AutoConfig.for_model(wrapper, text_config=text, **copy.deepcopy(TOWERS[family]))
    return randomized(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))


def write_mxfp4(directory, **changes):
    """Any bits make a valid file. The model that is returned holds them as transformers decodes them."""
    model, generator = build("gpt_oss", **changes), torch.Generator().manual_seed(3)
    model.save_pretrained(directory)
    tensors = load(directory)
    for name, stack in model.named_parameters():
        if stack.dim() == 3:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = experts, outputs, inputs // 32
            blocks = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(120, 124, shape, generator=generator, dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            stack.copy_(convert_moe_packed_tensors(blocks, scales))
    store(directory, tensors)
    set_quantization(directory, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return model
