"""Gemma 4 has wider heads in its global layers, a norm on values, and a scalar on each layer's output.

In the small models, later layers read the KV of earlier ones, and each layer has an embedding of its own.
The 26B model runs experts beside each MLP.
"""

import functools
from collections.abc import Sequence
from typing import Any

import attrs

from executor.models import operations as op
from executor.models.decoder import Decoder, Experts
from executor.models.families import gemma2, gemma3, llama
from executor.models.families.base import Family, GgufHeader, GgufLayout
from executor.models.families.config import all_but_every, config_of, expert_counts, layers_of_type, size
from executor.models.families.gemma3 import FULL, SLIDING
from executor.models.files import section
from executor.models.weights import Weight
from phases.contract.reports import AttentionSettings
from phases.errors import InvalidInputError
from phases.host.validation import whole_number

DEFAULTS = gemma3.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "rope_parameters": {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    "global_head_dim": 512,
    "num_global_key_value_heads": None,
    "attention_k_eq_v": False,
    "num_kv_shared_layers": 0,
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262144,
    "enable_moe_block": False,
    "num_experts": None,
    "top_k_experts": None,
    "moe_intermediate_size": None,
}
_KEYS = llama.KEYS | {
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
_OPTIONAL_KEYS = gemma3.OPTIONAL_KEYS | {
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "num_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_TENSORS = {
    **gemma3.TENSORS,
    **llama.expert_tensors("experts", "router.proj"),
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
_ASIDE, _ROUTER_INPUT, _LAYER_INPUTS = 1, 2, 3  # These are buffers. The last lasts through the whole forward.


@attrs.frozen(kw_only=True)
class Gemma4Decoder(Decoder):
    attends: Sequence[op.Attend]  # Each layer has one.
    layer_input_size: int  # Without embeddings for each layer, this is 0.

    def embedding(self, table: Weight) -> list[op.Operation]:
        if not (width := self.layer_input_size):
            return super().embedding(table)
        config, layers = self.config, self.config.num_hidden_layers
        rows = whole_number(
            "vocab_size_per_layer_input", config.vocab_size_per_layer_input, config.vocab_size
        )
        projection = self.weight(
            "model.per_layer_model_projection.weight", layers * width, config.hidden_size
        )
        norm = self.norm_weight("model.per_layer_projection_norm", width)
        return [
            op.Embed(self.weight("model.embed_tokens_per_layer.weight", rows, layers * width)),
            op.Scale(width**0.5),
            op.Save(_LAYER_INPUTS),
            *super().embedding(table),
            op.Save(_ASIDE),
            op.Linear((projection,)),
            op.Scale(config.hidden_size**-0.5),
            op.HeadNorm(width, ((layers, norm),), config.rms_norm_eps),
            op.Add(_LAYER_INPUTS),
            op.Scale(2**-0.5),
            op.Save(_LAYER_INPUTS),
            op.Restore(_ASIDE),
        ]

    def layer(self, prefix: str, index: int, input_size: int | None = None) -> list[op.Operation]:
        operations, hidden = super().layer(prefix, index, input_size), self.config.hidden_size
        if width := self.layer_input_size:
            operations += [
                op.Add(op.RESIDUAL),
                op.Save(op.RESIDUAL),
                op.Linear((self.weight(f"{prefix}.per_layer_input_gate.weight", width, hidden),)),
                op.Save(_ASIDE),
                op.Restore(_LAYER_INPUTS, (range(index * width, (index + 1) * width),)),
                op.Multiply(_ASIDE, op.Activation.GELU),
                op.Linear((self.weight(f"{prefix}.per_layer_projection.weight", hidden, width),)),
                self.norm(f"{prefix}.post_per_layer_input_norm"),
            ]
        return [*operations, op.ScaleStream(self.weight(f"{prefix}.layer_scalar", 1))]

    def mixer(self, prefix: str, index: int, inputs: int) -> list[op.Operation]:
        module, attend = f"{prefix}.self_attn", self.attends[index]
        queries, keys = attend.heads * attend.head_dim, attend.kv_heads * attend.head_dim
        norm = self.head_norm(module, attend)
        if not attend.writes:
            projections = self.linear(module, inputs, q=queries)
        elif self.config.attention_k_eq_v and attend.settings.window is None:
            repeated = op.Restore(_ASIDE, (range(queries + keys), range(queries, queries + keys)))
            projections = [*self.linear(module, inputs, q=queries, k=keys), op.Save(_ASIDE), repeated]
        else:
            projections = self.linear(module, inputs, q=queries, k=keys, v=keys)
        runs = (*norm.runs, (attend.kv_heads, None)) if attend.writes else norm.runs[:1]
        output = self.linear(module, queries, o=self.config.hidden_size)
        return [*projections, attrs.evolve(norm, runs=runs), attend, *output]

    def feed_forward(self, prefix: str, index: int) -> list[op.Operation]:
        config = self.config
        is_wide = config.use_double_wide_mlp and not self.attends[index].writes
        mlp = self.mlp(f"{prefix}.mlp", config.intermediate_size * (2 if is_wide else 1))
        if self.experts is None:
            return mlp
        scales = self.weight(f"{prefix}.router.per_expert_scale", self.experts.count)
        return [
            *mlp,
            self.norm(f"{prefix}.post_feedforward_layernorm_1"),
            op.Save(_ASIDE),
            op.Restore(op.RESIDUAL),
            op.Norm(self.weight(f"{prefix}.router.scale", config.hidden_size), config.rms_norm_eps),
            op.Scale(config.hidden_size**-0.5),
            op.Save(_ROUTER_INPUT),
            op.Restore(op.RESIDUAL),
            self.norm(f"{prefix}.pre_feedforward_layernorm_2"),
            attrs.evolve(
                self.mixture(prefix, self.experts), router_input=_ROUTER_INPUT, expert_scales=scales
            ),
            self.norm(f"{prefix}.post_feedforward_layernorm_2"),
            op.Add(_ASIDE),
        ]


def _attends(config: Any) -> list[op.Attend]:
    layers = config.num_hidden_layers
    # The last layer is global, whatever the config says.
    sliding = layers_of_type(config, SLIDING, all_but_every(config, "sliding_window_pattern")) - {layers - 1}
    writers = layers - whole_number("num_kv_shared_layers", config.num_kv_shared_layers, 0, layers)
    rope_of_type = functools.cache(functools.partial(gemma3.rope_of_type, config))
    attends, newest = [], dict[str, op.Attend]()
    for layer in range(layers):
        kind = SLIDING if layer in sliding else FULL
        if layer < writers:
            own = config_of(vars(config) | _head_sizes(config, layer, kind), {})
            settings = AttentionSettings(1.0, size(config, "sliding_window") if kind == SLIDING else None)
            sizes = own.num_attention_heads, own.num_key_value_heads, own.head_dim
            newest[kind] = op.Attend(layer, settings, *sizes, rope_of_type(kind, own.head_dim))
        elif kind not in newest:
            raise InvalidInputError(f"num_kv_shared_layers leaves no layer that writes the KV of {kind}")
        attends.append(attrs.evolve(newest[kind], writes=layer < writers))
    return attends


def _head_sizes(config: Any, layer: int, kind: str) -> dict[str, Any]:
    """Published configs give the global layers' sizes, and transformers saves them layer by layer."""
    if hasattr(config, "per_layer_config"):
        listed = section(vars(config), "per_layer_config")
        own = next((section(listed, key) for key in listed if str(key).lstrip("0") == str(layer or "")), {})
        if unknown := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise InvalidInputError(f"per_layer_config with {min(unknown)!r:.40} is not supported")
        return dict(own)
    kv_heads = (config.attention_k_eq_v and config.num_global_key_value_heads) or config.num_key_value_heads
    return {"head_dim": config.global_head_dim, "num_key_value_heads": kv_heads} if kind == FULL else {}


def _experts(config: Any) -> Experts:
    return Experts(
        **expert_counts(config, "num_experts", "top_k_experts"),
        inner=size(config, "moe_intermediate_size"),
        layers=range(config.num_hidden_layers),
        module="experts",
        router="router.proj",
        stacks=("experts.gate_up_proj", "experts.down_proj"),
    )


def decoder(config: Any) -> Decoder:
    attends = _attends(config)
    readers = [f"model.layers.{layer}.self_attn" for layer, attend in enumerate(attends) if not attend.writes]
    return Gemma4Decoder(
        **gemma2.base_fields(config),
        attends=attends,
        ropes=[attend.rope for attend in attends],
        layer_input_size=whole_number(
            "hidden_size_per_layer_input", config.hidden_size_per_layer_input or 0, 0
        ),
        experts=_experts(config) if config.enable_moe_block else None,
        idle_modules=[f"{module}.{name}" for module in readers for name in ("k_proj", "v_proj", "k_norm")],
    )


def _implied(header: GgufHeader) -> dict[str, Any]:
    """The global layers' rope is plain here, since the tensor `rope_freqs` makes it proportional."""
    types = header.layer_types("attention.sliding_window_pattern", SLIDING)
    kv_heads, inner = (
        header.for_each_layer("attention.head_count_kv"),
        header.for_each_layer("feed_forward_length"),
    )
    head_dims = {SLIDING: header.keys.get("attention.key_length_swa"), FULL: header.settings["head_dim"]}
    first_global = f"blk.{types.index(FULL) if FULL in types else 0}"
    projections = {name for name in "kv" if f"{first_global}.attn_{name}.weight" in header.tensors}
    return gemma3.implied_layers(header) | {
        "num_key_value_heads": kv_heads[0],
        "per_layer_config": {
            str(layer): {"head_dim": head_dims[kind], "num_key_value_heads": kv_heads[layer]}
            for layer, kind in enumerate(types)
        },
        "attention_k_eq_v": projections == {"k"},
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "vocab_size_per_layer_input": header.settings["vocab_size"],
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in header.tensors,
    }


FAMILY = Family(
    decoder=decoder,
    defaults=DEFAULTS,
    gguf=GgufLayout(
        architecture="gemma4", keys=_KEYS, optional_keys=_OPTIONAL_KEYS, tensors=_TENSORS, implied=_implied
    ),
)
