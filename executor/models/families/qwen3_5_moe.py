"""This is Qwen3.5 with experts, beside which every token takes a shared expert with a gate of its own."""

from typing import Any

import attrs

from executor.models import operations as op
from executor.models.decoder import Decoder
from executor.models.families import qwen3_5, qwen3_moe
from executor.models.families.base import Family, GgufLayout
from executor.models.families.config import MLP, changed, size

DEFAULTS = qwen3_5.DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
KEYS = (
    qwen3_5.KEYS | qwen3_moe.KEYS | {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
)
del KEYS["intermediate_size"]  # No layer of a GGUF file has a plain MLP.
TENSORS = {
    **qwen3_moe.TENSORS,
    **qwen3_5.TENSORS,
    **{f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in MLP},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
_INPUT, _SHARED = 1, 2  # These are buffers. The second holds the shared expert's gate, and then its output.


@attrs.frozen(kw_only=True)
class SharedExpertDecoder(qwen3_5.GatedDecoder):
    def feed_forward(self, prefix: str, index: int) -> list[op.Operation]:
        if self.experts is None or index not in self.experts.layers:
            return super().feed_forward(prefix, index)
        module = f"{prefix}.mlp.shared_expert"
        return [
            op.Save(_INPUT),
            op.Linear((self.weight(f"{module}_gate.weight", 1, self.config.hidden_size),)),
            op.Save(_SHARED),
            op.Restore(_INPUT),
            *self.mlp(module, size(self.config, "shared_expert_intermediate_size")),
            op.Multiply(_SHARED, op.Activation.SIGMOID),
            op.Save(_SHARED),
            op.Restore(_INPUT),
            self.mixture(prefix, self.experts),
            op.Add(_SHARED),
        ]


def _decoder(config: Any) -> Decoder:
    in_every_layer = changed(config, decoder_sparse_step=1, mlp_only_layers=[], norm_topk_prob=True)
    return SharedExpertDecoder(**qwen3_5.base_fields(config), experts=qwen3_moe.experts(in_every_layer))


FAMILY = Family(
    decoder=_decoder,
    defaults=DEFAULTS,
    gguf=GgufLayout(architecture="qwen35moe", keys=KEYS, tensors=TENSORS, implied=qwen3_5.implied),
)
