"""GGUF files of small transformers models, written with the `gguf` package's names, keys and quantisers."""

import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from tests.executor.models.gguf_tensors import named_layouts
from tests.executor.models.small_tokenizers import CHATML, SPECIAL, tokenizer_json

_ARCHITECTURES = {
    "mistral": "llama", "qwen3_moe": "qwen3moe", "qwen3_5": "qwen35", "qwen3_5_moe": "qwen35moe",
    "qwen3_next": "qwen3next", "gemma4_unified": "gemma4", "gpt_oss": "gpt-oss",
}  # fmt: skip
_ADDS_ONE = ("gemma2", "gemma3", "qwen35", "qwen35moe", "qwen3next")  # The converter adds it to the norms.


def write_gguf(path, model, kind=Type.F32, *, vocabulary=None, change=None, **writer_options):
    """Afterwards `model` holds the file's weights, dequantised. `change` edits the keys and the tensors.

    `kind` is the type of the matrices, or a function of a tensor's name that gives it.
    """
    config = model.config
    family = config.model_type.removesuffix("_text")
    architecture = _ARCHITECTURES.get(family, family)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    _add_settings(writer, config)
    if vocabulary:
        add_vocabulary(writer, vocabulary, config.vocab_size)
    tensors = {}
    for name, values, layout in named_layouts(model, architecture):
        if name.endswith(".ssm_a"):
            tensors[name] = -values[layout].exp().numpy(), Type.F32
            continue
        offset = int(architecture in _ADDS_ONE and name.endswith("norm.weight") and "ssm_norm" not in name)
        is_small = layout.dim() == 1 or any(
            word in name for word in ("gate_inp", "conv1d", ".conv.", ".bias")
        )
        own = Type.F32 if is_small else kind(name) if callable(kind) else kind
        stored = _quantize((values.take(layout) + offset).numpy(), own)
        values.put_(layout, torch.from_numpy(gguf.quants.dequantize(stored, own)) - offset)
        tensors[name] = stored, own
    if (rope := _global_rope(config))["rope_type"] in ("llama3", "proportional"):
        rotary = model.model.rotary_emb
        scaled = rotary.inv_freq if rope["rope_type"] == "llama3" else rotary.full_attention_inv_freq
        plain = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled))
        tensors["rope_freqs.weight"] = (plain / scaled).clamp(max=1e30).numpy(), Type.F32
    if change:
        change(writer.kv_data[0], tensors)
    for name, (stored, own) in tensors.items():
        writer.add_tensor(name, stored, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def setting(**changes):
    """Return a `change` that sets keys, or removes those given as None. `__` stands for a dot."""

    def change(keys, tensors):
        for name, value in changes.items():
            keys.pop(key := name.replace("__", "."), None)
            if value is not None:
                keys[key] = gguf.GGUFValue(value, gguf.GGUFValueType.get_type(value))

    return change


def add_vocabulary(writer, kind, size):
    """This is the tokenizer that `save_tokenizer` saves, padded to the embedding's size."""
    saved = json.loads(tokenizer_json(kind))
    added = {token["content"]: token["id"] for token in saved["added_tokens"]}
    ids = saved["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    types = [3 if token in SPECIAL else 4 if token in added else 1 for token in tokens]
    writer.add_token_list(tokens + [f"[PAD{index}]" for index in range(len(tokens), size)])
    writer.add_token_types(types + [5] * (size - len(tokens)))
    if kind == "byte-level":
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_merges([" ".join(pair) for pair in saved["model"]["merges"]])
    else:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(index) for index in range(size)])
    writer.add_unk_token_id(ids["<unk>"])
    writer.add_bos_token_id(ids["<s>"])
    writer.add_eos_token_id(ids["<|im_end|>"])
    writer.add_chat_template(CHATML)


def _global_rope(config):
    return config.rope_parameters.get("full_attention", config.rope_parameters)


def _add_settings(writer, config):
    # In Gemma 4 the sizes of heads differ by layer, and the last layer is global.
    last, rope = config.per_layer_config[config.num_hidden_layers - 1], _global_rope(config)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_key_length(last.head_dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] != "proportional":
        writer.add_rope_dimension_count(int(last.head_dim * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if local := config.rope_parameters.get("sliding_attention"):
        writer.add_rope_freq_base_swa(local["rope_theta"])
    for name, add in {
        "rms_norm_eps": writer.add_layer_norm_rms_eps,
        "norm_eps": writer.add_layer_norm_rms_eps,
        "num_local_experts": writer.add_expert_count,
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "top_k_experts": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "shared_expert_intermediate_size": writer.add_expert_shared_feed_forward_length,
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
        "conv_L_cache": writer.add_shortconv_l_cache,
        "num_kv_shared_layers": writer.add_shared_kv_layers,
    }.items():
        if value := vars(config).get(name):
            add(value)
    _add_layers(writer, config)


def _add_layers(writer, config):
    layers = [config.per_layer_config[layer] for layer in range(config.num_hidden_layers)]
    kv_heads, inner = layers[0].num_key_value_heads, getattr(config, "intermediate_size", None)
    if writer.arch == "lfm2":
        kv_heads = [kv_heads * (kind != "conv") for kind in config.layer_types]
    elif writer.arch == "gpt-oss":
        writer.add_expert_feed_forward_length(inner)
    elif writer.arch == "gemma4":
        kv_heads = [layer.num_key_value_heads for layer in layers]
        inner = [
            inner * (1 + config.use_double_wide_mlp * (own == "reuse")) for own in config.kv_sharing_modes
        ]
        writer.add_sliding_window_pattern([kind == "sliding_attention" for kind in config.layer_types])
        writer.add_key_length_swa(layers[0].head_dim)
        writer.add_embedding_length_per_layer_input(getattr(config, "hidden_size_per_layer_input", 0))
    elif hasattr(config, "linear_key_head_dim"):
        writer.add_full_attention_interval(1 + config.layer_types.index("full_attention"))
        writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
        writer.add_ssm_state_size(config.linear_key_head_dim)
        writer.add_ssm_group_count(config.linear_num_key_heads)
        writer.add_ssm_time_step_rank(config.linear_num_value_heads)
        writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    writer.add_head_count_kv(kv_heads)
    if inner:
        writer.add_feed_forward_length(inner)


def _quantize(values, kind):
    try:
        return gguf.quants.quantize(values, kind)
    except NotImplementedError:
        # The package only decodes this type, so blocks are drawn until enough have weights of a usual size.
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        drawn = np.random.default_rng(values.size).integers(0, 256, (4096, block_bytes), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.quants.dequantize(drawn, kind)).max(1)
        picks = np.random.default_rng(int(abs(values.sum()) * 1e6)).choice(
            drawn[largest < 0.3], values.size // block
        )
        return picks.reshape(*values.shape[:-1], -1)
