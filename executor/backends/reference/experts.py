"""Runs a mixture of experts, one expert at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import linear

from executor.backends.reference.activations import gated
from executor.models.description import Description
from executor.models.operations import Mixture
from executor.models.weights import Weight


def route(mixture: Mixture, weights: Mapping[Weight, Tensor], scores: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each row's experts and their shares, both [rows, top_k], from scores [rows, all experts]."""
    if mixture.router_bias:
        scores = scores + weights[mixture.router_bias]
    best, experts = scores.topk(mixture.top_k)
    shares = best.softmax(-1) if mixture.normalized else scores.softmax(-1).gather(1, experts)
    if mixture.expert_scales:
        shares = shares * weights[mixture.expert_scales][experts]
    return experts, shares


def run_held(
    description: Description, weights: Mapping[Weight, Tensor], number: int, x: Tensor, experts: Tensor
) -> Tensor:
    """Row i is the output of expert `experts[i]` of mixture `number`, for row i of `x`."""
    mixture, outputs = description.mixtures[number], torch.empty_like(x)
    for index, expert in enumerate(mixture.experts, mixture.first):
        gate, up, down = (weights[matrix] for matrix in expert.matrices)
        gate_bias, up_bias, down_bias = map(weights.get, expert.biases) if expert.biases else [None] * 3
        own = x[experts == index].to(gate)
        inner = gated(mixture.gate, linear(own, gate, gate_bias), linear(own, up, up_bias))
        outputs[experts == index] = linear(inner, down, down_bias).to(x)
    return outputs
