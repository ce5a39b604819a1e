"""Seeded random models take the shapes of Llama-3.1-8B and Llama-3.2-1B."""

import functools
import math

import attrs
import torch
from torch import Tensor

from benchmarks.gpu_check.rig import Rig, Settings
from executor import Checkpoint
from executor.models.operations import Attend
from executor.models.random import RandomWeights
from executor.models.weights import Weight
from phases import AttentionSettings

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_3 |= {"max_position_embeddings": 131072}
_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_ROPE |= {"original_max_position_embeddings": 8192}

LARGE: Settings = {
    **_LLAMA_3,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "rope_parameters": {**_ROPE, "factor": 8.0},
}
SMALL: Settings = {
    **_LLAMA_3,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
    "rope_parameters": {**_ROPE, "factor": 32.0},
}


def windowed_model(rig: Rig) -> Checkpoint:
    """Build four small layers: two have a short window, and two have a soft cap and their own scale."""
    model = rig.model({**SMALL, "num_hidden_layers": 4})
    groups = AttentionSettings(0.125, window=7), AttentionSettings(0.3, soft_cap=2.0)
    operations = tuple(
        attrs.evolve(op, settings=groups[op.cache % 2]) if isinstance(op, Attend) else op
        for op in model.description.operations
    )
    return attrs.evolve(model, description=attrs.evolve(model.description, operations=operations))


def counting_model(rig: Rig, config: Settings, accuracy: float) -> Checkpoint:
    """Build a model that follows token t with t + 1, for a random share `accuracy` of the tokens.

    Two such models agree at a known rate, while every kernel does its full work on random numbers.
    """
    model = rig.model({**config, "tie_word_embeddings": False})
    return attrs.evolve(model, open_weights=functools.partial(_CountingWeights, accuracy, rig.device))


@attrs.frozen
class _CountingWeights:
    accuracy: float
    device: str

    def read(self, weight: Weight) -> Tensor:
        random = RandomWeights(device=self.device)
        if weight.name == "model.embed_tokens.weight":  # It must outweigh what the layers add.
            return random.read(weight) * 4 * math.sqrt(weight.shape[1])
        if weight.name == "lm_head.weight":
            table = random.read(Weight("model.embed_tokens.weight", weight.shape))
            draws = torch.rand(len(table), 1, generator=torch.Generator().manual_seed(0)).to(self.device)
            return torch.where(draws < self.accuracy, table.roll(1, 0), random.read(weight))
        return random.read(weight)
