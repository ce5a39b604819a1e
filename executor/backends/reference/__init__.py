"""Plain torch in float32, on any device: the oracle for the other back ends, written to be read."""

import torch

from executor.backends.base import Backend
from executor.backends.reference.model import ReferenceModel
from executor.models.description import Description, WeightSource


class ReferenceBackend(Backend):
    name = "reference"
    kv_dtype = torch.float32

    def __init__(self, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)

    def load(self, description: Description, weights: WeightSource) -> ReferenceModel:
        return ReferenceModel(description, weights, self.device)
