"""Qwen3.5 to 3.8 have three gated delta nets to each attention layer, whose output has a gate."""

from typing import Any

import attrs

from executor.models import operations as op
from executor.models.decoder import Decoder
from executor.models.families import llama, qwen3
from executor.models.families.base import Family, GgufHeader, GgufLayout
from executor.models.families.config import ATTENTION, MAX_HEADS, all_but_every, layers_of_type, size
from phases.errors import InvalidInputError
from phases.host.validation import whole_number

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "tiled_value_heads": False,  # Transformers has no such key. It stands for GGUF's order of heads.
}
KEYS = llama.KEYS | {
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
TENSORS = qwen3.TENSORS | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
GATE = 1  # This buffer holds the gate of a mixer's output.


@attrs.frozen(kw_only=True)
class GatedDecoder(Decoder):
    recurrent: set[int]  # These layers have a delta net in place of attention.

    def mixer(self, prefix: str, index: int, inputs: int) -> list[op.Operation]:
        if index in self.recurrent:
            return self._delta_net(f"{prefix}.linear_attn", index)
        module, attend = f"{prefix}.self_attn", self.attend(prefix, index)
        width, queries = attend.head_dim, attend.heads * attend.head_dim
        keys = attend.kv_heads * width
        # Each head of `q_proj` is [query | gate].
        halves = [range(start, start + width) for start in range(0, 2 * queries, width)]
        return [
            *self.linear(module, inputs, q=2 * queries, k=keys, v=keys),
            op.Save(GATE),
            op.Restore(GATE, (*halves[::2], range(2 * queries, 2 * (queries + keys)), *halves[1::2])),
            op.Split(GATE, queries),
            self.head_norm(module, attend),
            attend,
            op.Multiply(GATE, op.Activation.SIGMOID),
            *self.linear(module, queries, o=self.config.hidden_size),
        ]

    def delta_inputs(self, module: str, rule: op.DeltaRule) -> list[op.Operation]:
        """Return the operations that give [queries | keys | values | b | a | the output's gate]."""
        queries, keys, values, b, a = rule.input_sizes
        return [self.in_projections(module, qkv=queries + keys + values, b=b, a=a, z=values)]

    def in_projections(self, module: str, **outputs: int) -> op.Linear:
        names = {f"{module}.in_proj_{name}.weight": rows for name, rows in outputs.items()}
        return op.Linear(
            tuple(self.weight(name, rows, self.config.hidden_size) for name, rows in names.items())
        )

    def _delta_net(self, module: str, index: int) -> list[op.Operation]:
        config = self.config
        key_heads, heads = (size(config, f"linear_num_{n}_heads", MAX_HEADS) for n in ("key", "value"))
        key_dim, value_dim = (size(config, f"linear_{name}_head_dim") for name in ("key", "value"))
        if heads % key_heads:
            raise InvalidInputError("linear_num_key_heads must divide linear_num_value_heads")
        rates, biases = (self.weight(f"{module}.{name}", heads) for name in ("A_log", "dt_bias"))
        rule = op.DeltaRule(
            index, key_heads, heads, key_dim, value_dim, rates, biases, config.tiled_value_heads
        )
        channels, taps = sum(rule.input_sizes[:3]), size(config, "linear_conv_kernel_dim")
        norm = self.weight(f"{module}.norm.weight", value_dim)  # This norm alone has no offset.
        return [
            *self.delta_inputs(module, rule),
            op.Split(GATE, heads * value_dim),
            op.Convolve(index, self.weight(f"{module}.conv1d.weight", channels, 1, taps), op.Activation.SILU),
            rule,
            op.HeadNorm(value_dim, ((heads, norm),), config.rms_norm_eps),
            op.Multiply(GATE, op.Activation.SILU),
            *self.linear(module, heads * value_dim, out=config.hidden_size),
        ]


def base_fields(config: Any) -> dict[str, Any]:
    recurrent = layers_of_type(config, "linear_attention", all_but_every(config, "full_attention_interval"))
    biased = ATTENTION * config.attention_bias
    return {"config": config, "biased": biased, "norm_offset": 1.0, "recurrent": recurrent}


def implied(header: GgufHeader) -> dict[str, Any]:
    keys, marks = header.keys, "attention.recurrent_layers"
    values, heads = (whole_number(k, keys.get(k), 1) for k in ("ssm.inner_size", "ssm.time_step_rank"))
    return {
        "linear_value_head_dim": values // heads,
        "full_attention_interval": keys.get("full_attention_interval", 4),
        "layer_types": header.layer_types(marks, "linear_attention") if marks in keys else None,
        "tiled_value_heads": True,
    }


FAMILY = Family(
    decoder=lambda config: GatedDecoder(**base_fields(config)),
    defaults=DEFAULTS,
    gguf=GgufLayout(architecture="qwen35", keys=KEYS, tensors=TENSORS, implied=implied),
)
