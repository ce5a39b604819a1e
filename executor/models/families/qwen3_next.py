"""Qwen3-Next is Qwen3.5 with experts, but its delta nets fuse their projections by key head."""

import itertools
from typing import Any

import attrs

from executor.models import operations as op
from executor.models.decoder import Decoder
from executor.models.families import qwen3_5, qwen3_5_moe, qwen3_moe
from executor.models.families.base import Family, GgufHeader, GgufLayout

_DEFAULTS = qwen3_5_moe.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
    "fused_qkvz": True,  # Transformers has no such key. Newer GGUF files hold that matrix as Qwen3.5 does.
}
_TENSORS = qwen3_5_moe.TENSORS | {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}


@attrs.frozen(kw_only=True)
class _FusedDecoder(qwen3_5_moe.SharedExpertDecoder):
    def delta_inputs(self, module: str, rule: op.DeltaRule) -> list[op.Operation]:
        queries, keys, values, heads, _ = rule.input_sizes
        convolved, is_fused = queries + keys + values, self.config.fused_qkvz
        rows = {"qkvz": convolved + values} if is_fused else {"qkv": convolved, "z": values}
        q, k, v, z = _columns(0, rule.key_heads if is_fused else 1, queries, keys, values, values)
        b, a = _columns(convolved + values, rule.key_heads, heads, heads)
        return [
            self.in_projections(module, **rows, ba=2 * heads),
            op.Save(qwen3_5.GATE),
            op.Restore(qwen3_5.GATE, (*q, *k, *v, *b, *a, *z)),
        ]


def _columns(start: int, groups: int, *widths: int) -> list[list[range]]:
    """Each group of columns holds its share of every part in turn. Return the runs that make up each part."""
    edges = itertools.accumulate([width // groups for width in widths] * groups, initial=start)
    runs = list(itertools.starmap(range, itertools.pairwise(edges)))
    return [runs[part :: len(widths)] for part in range(len(widths))]


def _decoder(config: Any) -> Decoder:
    return _FusedDecoder(**qwen3_5.base_fields(config), experts=qwen3_moe.experts(config))


def _implied(header: GgufHeader) -> dict[str, Any]:
    is_fused = any(name.endswith(".ssm_in.weight") for name in header.tensors)
    return qwen3_5.implied(header) | {"tiled_value_heads": False, "fused_qkvz": is_fused}


FAMILY = Family(
    decoder=_decoder,
    defaults=_DEFAULTS,
    gguf=GgufLayout(architecture="qwen3next", keys=qwen3_5_moe.KEYS, tensors=_TENSORS, implied=_implied),
)
