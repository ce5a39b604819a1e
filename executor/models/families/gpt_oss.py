"""gpt-oss has attention sinks, alternating windows, and experts with biases and a clamped gate."""

from typing import Any

import attrs

from executor.models import operations as op
from executor.models.decoder import Decoder, Experts
from executor.models.families import llama
from executor.models.families.base import Family, GgufHeader, GgufLayout
from executor.models.families.config import ATTENTION, expert_counts, factor, windows
from executor.models.weights import Stacked, Weight

_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
    "rope_theta": 150000.0,
    "rope_parameters": _YARN,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
_KEYS = {
    **llama.KEYS,
    **llama.EXPERT_KEYS,
    "intermediate_size": "expert_feed_forward_length",
    "sliding_window": "attention.sliding_window",
}
_TENSORS = {
    **llama.TENSORS,
    **llama.expert_tensors("mlp.experts", "mlp.router"),
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks.weight",
}


@attrs.frozen(kw_only=True)
class _GptOssDecoder(Decoder):
    def attend(self, prefix: str, index: int) -> op.Attend:
        sinks = self.weight(f"{prefix}.self_attn.sinks", self.config.num_attention_heads)
        return attrs.evolve(super().attend(prefix, index), sinks=sinks)

    def mixture(self, prefix: str, own: Experts) -> op.Mixture:
        bias = self.weight(f"{prefix}.{own.router}.bias", own.count)
        return attrs.evolve(super().mixture(prefix, own), router_bias=bias)

    def expert(self, prefix: str, own: Experts, number: int) -> op.Expert:
        """The stacks hold their matrices transposed, and the rows of gate and up in turns."""

        def projection(name: str, stack: str, shape: tuple[int, int], first: int, step: int) -> list[Weight]:
            (rows, inputs), module = shape, f"{prefix}.{own.module}.{number}.{name}_proj"
            matrices = Stacked(
                f"{prefix}.{stack}", (own.count, inputs, step * rows), number, first, step, True
            )
            biases = Stacked(f"{prefix}.{stack}_bias", (own.count, step * rows), number, first, step)
            return [
                Weight(f"{module}.weight", shape, stacked=matrices),
                Weight(f"{module}.bias", (rows,), stacked=biases),
            ]

        inner, hidden = own.inner, self.config.hidden_size
        gate, gate_bias = projection("gate", own.stacks[0], (inner, hidden), first=0, step=2)
        up, up_bias = projection("up", own.stacks[0], (inner, hidden), first=1, step=2)
        down, down_bias = projection("down", own.stacks[1], (hidden, inner), first=0, step=1)
        return op.Expert(gate, up, down, (gate_bias, up_bias, down_bias))


def _decoder(config: Any) -> Decoder:
    return _GptOssDecoder(
        config=config,
        biased=ATTENTION * config.attention_bias,
        windows=windows(config, lambda layer: layer % 2 == 0),
        gate=op.ClampedGate(factor(config, "swiglu_alpha"), factor(config, "swiglu_limit")),
        experts=Experts(
            **expert_counts(config, "num_experts" if hasattr(config, "num_experts") else "num_local_experts"),
            inner=config.intermediate_size,
            layers=range(config.num_hidden_layers),
            router="mlp.router",
        ),
    )


def _implied(header: GgufHeader) -> dict[str, Any]:
    """Older files do not say that this model's YaRN leaves the ends of its ramp unrounded."""
    rope = header.settings["rope_parameters"]
    return {"rope_parameters": {"truncate": False} | rope} if rope.get("rope_type") == "yarn" else {}


FAMILY = Family(
    decoder=_decoder,
    defaults=_DEFAULTS,
    gguf=GgufLayout(architecture="gpt-oss", keys=_KEYS, tensors=_TENSORS, implied=_implied),
)
