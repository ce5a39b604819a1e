"""Runs a mixture of experts, one expert at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from executor.models.description import Description
from executor.models.operations import Mixture
from executor.models.weights import Weight


def route(mixture: Mixture, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each row's experts and their weights, both [rows, top_k], from scores [rows, all experts]."""
    best, experts = scores.topk(mixture.top_k)
    return experts, best.softmax(-1) if mixture.normalized else scores.softmax(-1).gather(1, experts)


def run_held(
    description: Description, weights: Mapping[Weight, Tensor], number: int, x: Tensor, experts: Tensor
) -> Tensor:
    """Row i is the output of expert `experts[i]` of mixture `number`, for row i of `x`."""
    mixture, outputs = description.mixtures[number], torch.empty_like(x)
    for index, expert in enumerate(mixture.experts, mixture.first):
        gate, up, down = weights[expert.gate], weights[expert.up], weights[expert.down]
        own = x[experts == index].to(gate)
        outputs[experts == index] = ((torch.nn.functional.silu(own @ gate.T) * (own @ up.T)) @ down.T).to(x)
    return outputs
