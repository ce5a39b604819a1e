"""Defines the activations and gates in plain torch."""

from typing import assert_never

import torch
from torch import Tensor

from executor.models.operations import Activation, ClampedGate, Gate, GeluGate, SiluGate


def activate(activation: Activation, x: Tensor) -> Tensor:
    match activation:
        case Activation.IDENTITY:
            return x
        case Activation.SIGMOID:
            return x.sigmoid()
        case Activation.SILU:
            return torch.nn.functional.silu(x)
        case Activation.GELU:
            return torch.nn.functional.gelu(x, approximate="tanh")
        case _:
            assert_never(activation)


def gated(kind: Gate, gate: Tensor, up: Tensor) -> Tensor:
    match kind:
        case SiluGate():
            return activate(Activation.SILU, gate) * up
        case GeluGate():
            return activate(Activation.GELU, gate) * up
        case ClampedGate(alpha, limit):
            gate = gate.clamp(max=limit)
            return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)
        case _:
            assert_never(kind)
