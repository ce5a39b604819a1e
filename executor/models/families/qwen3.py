"""Qwen3 has a norm on each query and key head."""

from typing import Any

from executor.models.decoder import Decoder
from executor.models.families import llama, qwen2
from executor.models.families.base import Family, GgufLayout
from executor.models.families.config import ATTENTION

TENSORS = llama.TENSORS | {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}


def _decoder(config: Any) -> Decoder:
    biased = ATTENTION * config.attention_bias
    return Decoder(config=config, biased=biased, head_norms=True, windows=qwen2.later_windows(config))


FAMILY = Family(
    decoder=_decoder,
    defaults=qwen2.DEFAULTS | {"head_dim": 128},
    gguf=GgufLayout(architecture="qwen3", keys=llama.KEYS, tensors=TENSORS),
)
