"""GGUF files of small transformers models, written with the `gguf` package's names, keys and quantisers."""

import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from tests.executor.models.small_tokenizers import CHATML, SPECIAL, tokenizer_json

_ARCHITECTURES = {"mistral": "llama", "qwen3_moe": "qwen3moe"}
_INTERLEAVED = ("llama", "granitemoe", "smollm3")


def write_gguf(path, model, kind=Type.F32, *, vocabulary=None, change=None, **writer_options):
    """Afterwards `model` holds the file's weights, dequantised. `change` edits the keys and the tensors.

    `kind` is the type of the matrices, or a function of a tensor's name that gives it.
    """
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    _add_settings(writer, config)
    if vocabulary:
        add_vocabulary(writer, vocabulary, config.vocab_size)
    tensors = {}
    for name, values in _named_tensors(model, architecture):
        rows = torch.arange(len(values))
        if architecture in _INTERLEAVED and name.split(".")[-2] in ("attn_q", "attn_k"):
            half = config.head_dim // 2
            rows = torch.tensor([r - r % (2 * half) + r % (2 * half) // 2 + r % 2 * half for r in rows])
        offset = 1 if architecture == "gemma2" and name.endswith("norm.weight") else 0
        own = Type.F32 if values.dim() == 1 or "gate_inp" in name else kind(name) if callable(kind) else kind
        stored = _quantize((values[rows] + offset).numpy(), own)
        values[rows] = torch.from_numpy(gguf.quants.dequantize(stored, own)) - offset
        tensors[name] = stored, own
    if config.rope_parameters["rope_type"] == "llama3":
        plain = config.rope_parameters["rope_theta"] ** -(
            torch.arange(0, config.head_dim, 2) / config.head_dim
        )
        tensors["rope_freqs.weight"] = (plain / model.model.rotary_emb.inv_freq).numpy(), Type.F32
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


def _add_settings(writer, config):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(config.rope_parameters["factor"])
    for name, add in {
        "num_local_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
    }.items():
        if value := getattr(config, name, None):
            add(value)


def _named_tensors(model, architecture):
    """Yield views of the parameters. A tied head is left out, as the converter leaves it."""
    (known,) = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(known, model.config.num_hidden_layers)
    for name, values in model.named_parameters():
        layer = f"blk.{name.split('.')[2]}" if ".layers." in name else None
        if name.endswith("experts.gate_up_proj"):
            yield from zip(
                (f"{layer}.ffn_{n}_exps.weight" for n in ("gate", "up")), values.chunk(2, 1), strict=True
            )
        elif name.endswith("experts.down_proj"):
            yield f"{layer}.ffn_down_exps.weight", values
        else:
            yield names.get_name(name.replace("router.", "router.layer."), (".weight", ".bias")), values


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
