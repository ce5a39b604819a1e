"""Seeded random models take the shapes of Llama-3.1-8B and Llama-3.2-1B, or small ones of other families."""

import functools
import math
from collections.abc import Mapping
from typing import Any
from zlib import crc32

import attrs
import torch
from torch import Tensor

from executor import Checkpoint, Head
from executor.models.description import Precision
from executor.models.formats.nvfp4 import BLOCK, Nvfp4
from executor.models.operations import Attend
from executor.models.random import RandomWeights
from executor.models.weights import Stored, Weight
from phases import AttentionSettings

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_3 |= {"max_position_embeddings": 131072}
_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ROPE |= {"original_max_position_embeddings": 8192}

LARGE: Mapping[str, Any] = {
    **_LLAMA_3,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "rope_parameters": {**_ROPE, "factor": 8.0},
}
SMALL: Mapping[str, Any] = {
    **_LLAMA_3,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
    "rope_parameters": {**_ROPE, "factor": 32.0},
}


_NARROW = {**_LLAMA_3, "hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 64}
FAMILIES: Mapping[str, Mapping[str, Any]] = {
    "Qwen2": {**_NARROW, "model_type": "qwen2"},
    "Qwen3": {**_NARROW, "model_type": "qwen3"},
    "Gemma-2": {**_NARROW, "model_type": "gemma2", "sliding_window": 7, "final_logit_softcapping": 3.0},
}
# Every row takes every expert, so that rounding cannot change the routing.
MIXTURE = {**_NARROW, "model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 8}


def random_model(config: Mapping[str, Any]) -> Checkpoint:
    return Checkpoint.random(config, device="cuda")


def random_head() -> Head:
    """Build an EAGLE-3 head for the small model."""
    return Head.random(
        {**SMALL, "num_hidden_layers": 1, "draft_vocab_size": 32000, "tie_word_embeddings": False}
    )


def windowed_model() -> Checkpoint:
    """Build four small layers: two have a short window, and two have a soft cap and their own scale."""
    model = random_model({**SMALL, "num_hidden_layers": 4})
    groups = AttentionSettings(0.125, window=7), AttentionSettings(0.3, soft_cap=2.0)
    operations = tuple(
        attrs.evolve(op, settings=groups[op.cache % 2]) if isinstance(op, Attend) else op
        for op in model.description.operations
    )
    return attrs.evolve(model, description=attrs.evolve(model.description, operations=operations))


def nvfp4_mixture() -> Checkpoint:
    model = random_model({**MIXTURE, "moe_intermediate_size": 512})
    description = attrs.evolve(model.description, precision=Precision.NVFP4)
    return attrs.evolve(model, description=description, open_weights=_Nvfp4Experts)


class _Nvfp4Experts:
    def read(self, weight: Weight) -> Stored:
        if weight.stacked is None:
            return RandomWeights(device="cuda").read(weight)
        (outputs, inputs), generator = (
            weight.shape,
            torch.Generator().manual_seed(crc32(weight.name.encode())),
        )
        codes = torch.randint(256, (outputs, inputs // 2), generator=generator, dtype=torch.uint8)
        blocks = torch.randint(64, 448, (outputs, inputs // BLOCK), generator=generator).to(
            torch.float8_e4m3fn
        )
        # Codes have a spread of 3 and blocks of 280; inputs stay below 16.
        overall = (0.5 + float(torch.rand(1, generator=generator))) / (3 * 280 * math.sqrt(inputs))
        return Nvfp4(codes, blocks, overall, input_scale=16 / (6 * 448), divides=False)


def counting_model(config: Mapping[str, Any], accuracy: float) -> Checkpoint:
    """Build a model that follows token t with t + 1, for a random share `accuracy` of the tokens.

    Two such models agree at a known rate, while every kernel does its full work on random numbers.
    """
    model = random_model({**config, "tie_word_embeddings": False})
    return attrs.evolve(model, open_weights=functools.partial(_CountingWeights, accuracy))


@attrs.frozen
class _CountingWeights:
    accuracy: float

    def read(self, weight: Weight) -> Tensor:
        random = RandomWeights(device="cuda")
        if weight.name == "model.embed_tokens.weight":  # It must outweigh what the layers add.
            return random.read(weight) * 4 * math.sqrt(weight.shape[1])
        if weight.name == "lm_head.weight":
            table = random.read(Weight("model.embed_tokens.weight", weight.shape))
            draws = torch.rand(len(table), 1, generator=torch.Generator("cuda").manual_seed(0), device="cuda")
            return torch.where(draws < self.accuracy, table.roll(1, 0), random.read(weight))
        return random.read(weight)
