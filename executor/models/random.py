"""Seeded random weights let tests and benchmarks run without a download."""

import zlib

import attrs
import torch
from torch import Tensor

from executor.models.weights import Weight


@attrs.frozen
class RandomWeights:
    """Each tensor depends on the seed, its name and the kind of device alone, and is exact in bfloat16."""

    seed: int = 0
    device: str = "cpu"

    def read(self, weight: Weight) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(
            zlib.crc32(f"{self.seed} {weight.name}".encode())
        )
        values = torch.randn(weight.shape, generator=generator, device=self.device)
        # Norms scale by about 1, and a matrix keeps the size of its input.
        values = 1 + values / 10 if values.dim() == 1 else values * weight.shape[-1] ** -0.5
        if weight.name.endswith(".A_log"):  # A recurrent state must not forget each token at once.
            values -= 4
        return values.bfloat16()
