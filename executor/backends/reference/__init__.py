"""The `reference` back end is plain torch in float32, on any device. It is the oracle for the others."""

import torch

from executor.backends.base import Backend
from executor.backends.kernel_table import Choice
from executor.backends.reference.model import ReferenceModel
from executor.models.description import Description
from executor.models.weights import WeightSource


class ReferenceBackend(Backend):
    name = "reference"
    kv_dtype = torch.float32

    def __init__(self, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else super().free_bytes()

    def _load(
        self,
        description: Description,
        weights: WeightSource,
        quantize: str | None,
        kernels: Choice,
        target: ReferenceModel | None,
    ) -> ReferenceModel:
        return ReferenceModel(description, weights, kernels, self.device, self.group, target)
