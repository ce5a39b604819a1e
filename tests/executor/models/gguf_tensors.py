"""The names and layouts that llama.cpp's converter gives a model's tensors.

A layout is a tensor of indices into a parameter, so that the same one writes it and reads it back.
"""

import gguf
import torch

_INTERLEAVED = ("llama", "granitemoe", "smollm3")
_UNLISTED = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def named_layouts(model, architecture):
    """Yield each tensor's name, its parameter and its layout. A tied head is left out."""
    (known,) = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names, config = gguf.get_tensor_name_map(known, model.config.num_hidden_layers), model.config
    scalars = [(name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar")]
    for name, values in [*model.named_parameters(), *scalars]:
        layout, words = torch.arange(values.numel()).view(values.shape), name.split(".")
        if ".experts." in name:
            own = _experts(name, layout, architecture)
        elif "in_proj_qkvz" in name:
            own = _unfused(layout, config)
        elif unlisted := _UNLISTED.get(".".join(words[3:])):
            own = {unlisted: layout}
        else:
            if architecture in _INTERLEAVED and words[-2] in ("q_proj", "k_proj"):
                layout = _interleaved(layout, config)
            if architecture.startswith("qwen35") and ".linear_attn." in name:
                layout = _tiled(words[4], layout, config)
            if layout.dim() == 3 or "shared_expert_gate" in name:
                layout = layout.squeeze()
            yield names.get_name(_respelled(name, architecture), (".weight", ".bias")), values, layout
            continue
        yield from ((f"blk.{words[2]}.{part}", values, layout) for part, layout in own.items())


def _respelled(name, architecture):
    if architecture == "granitemoe":
        return name.replace("router.", "router.layer.")
    return name.replace("dt_bias", "dt_proj.bias") + ".weight" * name.endswith(("sinks", "layer_scalar"))


def _experts(name, layout, architecture):
    suffix = "bias" if name.endswith("_bias") else "weight"
    if architecture == "gpt-oss" and suffix == "weight":
        layout = layout.transpose(1, 2)
    if "down_proj" in name:
        return {f"ffn_down_exps.{suffix}": layout}
    if architecture == "gemma4":
        return {"ffn_gate_up_exps.weight": layout}
    gate, up = (layout[:, ::2], layout[:, 1::2]) if architecture == "gpt-oss" else layout.chunk(2, 1)
    return {f"ffn_gate_exps.{suffix}": gate, f"ffn_up_exps.{suffix}": up}


def _interleaved(layout, config):
    count = int(config.head_dim * config.rope_parameters.get("partial_rotary_factor", 1))
    turned, kept = layout.unflatten(0, (-1, config.head_dim)).tensor_split([count], 1)
    return torch.cat([_swapped(turned, 1, 2, count // 2), kept], 1).flatten(0, 1)


def _unfused(layout, config):
    values = config.linear_num_value_heads // config.linear_num_key_heads * config.linear_value_head_dim
    by_key_head = layout.unflatten(0, (config.linear_num_key_heads, -1))
    *qkv, z = (p.flatten(0, 1) for p in by_key_head.split([config.linear_key_head_dim] * 2 + [values] * 2, 1))
    return {"attn_qkv.weight": torch.cat(qkv), "attn_gate.weight": z}


def _tiled(module, layout, config):
    """Value heads go from the order in which neighbours share a key head to one in which they take turns."""
    if module == "norm":
        return layout
    key_heads, dim = config.linear_num_key_heads, int(module == "out_proj")
    before = 2 * key_heads * config.linear_key_head_dim if module in ("in_proj_qkv", "conv1d") else 0
    kept, values = layout.tensor_split([before], dim)
    return torch.cat(
        [kept, _swapped(values, dim, key_heads, config.linear_num_value_heads // key_heads)], dim
    )


def _swapped(layout, dim, outer, inner):
    return layout.unflatten(dim, (outer, inner, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)
