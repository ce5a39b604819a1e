"""Seeded random models in the shapes of Llama-3.1-8B and Llama-3.2-1B."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from executor import Checkpoint, Head
from executor.models.operations import Attend
from executor.models.random import RandomWeights
from executor.models.weights import Weight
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


def random_model(config: Mapping[str, Any]) -> Checkpoint:
    return Checkpoint.random(config, device="cuda")


def random_head() -> Head:
    """An EAGLE-3 head for the small model."""
    return Head.random(
        {**SMALL, "num_hidden_layers": 1, "draft_vocab_size": 32000, "tie_word_embeddings": False}
    )


def windowed_model() -> Checkpoint:
    """Four of the small model's layers: a short window in two, and a soft cap with its own scale in two."""
    model = random_model({**SMALL, "num_hidden_layers": 4})
    groups = AttentionSettings(0.125, window=7), AttentionSettings(0.3, soft_cap=2.0)
    operations = tuple(
        Attend(op.layer, groups[op.layer % 2]) if isinstance(op, Attend) else op
        for op in model.description.operations
    )
    return attrs.evolve(model, description=attrs.evolve(model.description, operations=operations))


def counting_model(config: Mapping[str, Any], accuracy: float) -> Checkpoint:
    """A model that follows token t with t + 1, for a random share `accuracy` of the tokens.

    Two such models agree at a known rate, while every kernel does its full work on random numbers.
    """
    model = random_model({**config, "tie_word_embeddings": False})
    return attrs.evolve(model, open_weights=functools.partial(_CountingWeights, accuracy))


@attrs.frozen
class _CountingWeights:
    accuracy: float

    def read(self, weight: Weight) -> Tensor:
        random = RandomWeights(device="cuda")
        if weight.name == "model.embed_tokens.weight":  # Large enough to outweigh what the layers add.
            return random.read(weight) * 4 * math.sqrt(weight.shape[1])
        if weight.name == "lm_head.weight":
            table = random.read(Weight("model.embed_tokens.weight", weight.shape))
            draws = torch.rand(len(table), 1, generator=torch.Generator("cuda").manual_seed(0), device="cuda")
            return torch.where(draws < self.accuracy, table.roll(1, 0), random.read(weight))
        return random.read(weight)
