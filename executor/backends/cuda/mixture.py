"""Runs one layer's experts in shapes that do not depend on the routing, so that a graph can hold them."""

import copy
import itertools
from collections.abc import Mapping, Set

import attrs
import torch
from torch import Tensor

from executor.backends.cuda import invariant
from executor.backends.cuda.expert_kernels import EXPERT_KERNELS
from executor.backends.cuda.expert_weights import FloatExperts
from executor.backends.cuda.gpu import Gpu
from executor.backends.cuda.in_place import KeptForm, overwrite
from executor.backends.cuda.kernels import DTYPE
from executor.backends.kernel_table import BATCH_INVARIANT, Choice
from executor.backends.reference.experts import route
from executor.models.operations import Mixture
from executor.models.weights import Weight, WeightSource, as_floats
from executor.ranks.group import Group


class MixtureLayer:
    def __init__(
        self,
        mixture: Mixture,
        source: WeightSource,
        gpu: Gpu,
        kernels: Choice,
        for_floats: Choice,
        group: Group | None,
    ) -> None:
        """`for_floats` serves a layer that the checkpoint has stored otherwise, wholly or in part."""
        self._mixture, self._gpu, self._group = mixture, gpu, group
        stored = [(source.read(e.gate), source.read(e.up), source.read(e.down)) for e in mixture.experts]
        wanted = {EXPERT_KERNELS[kernel.name].form for kernel in kernels.values()}
        is_taken = all(form.takes(part) for form in wanted for parts in stored for part in parts)
        self.kernels = kernels if is_taken else for_floats
        forms = {EXPERT_KERNELS[kernel.name].form: kernel.layout for kernel in self.kernels.values()}
        self._held = {form: form.load(stored, layout, gpu.device) for form, layout in forms.items()}
        self.kept: KeptForm | None = None
        if quantized := [form for form in forms if form is not FloatExperts]:
            matrices = (matrix for expert in mixture.experts for matrix in expert.matrices)
            parts = dict(zip(matrices, itertools.chain(*stored), strict=True))
            self.kept = KeptForm(parts, lambda part: all(form.takes(part) for form in quantized))
        if mixture.experts[0].biases:  # The kernel table then allows only kernels for floats.
            gates, ups, downs = (
                torch.stack([as_floats(source.read(bias)) for bias in biases]).to(gpu.device, DTYPE)
                for biases in zip(*(expert.biases for expert in mixture.experts), strict=True)
            )
            floats = self._held[FloatExperts]
            assert isinstance(floats, FloatExperts)
            self._held[FloatExperts] = attrs.evolve(floats, biases=(torch.cat([gates, ups], 1), downs))

    def update(self, weights: Set[Weight], source: WeightSource) -> None:
        experts, device = self._mixture.experts, self._gpu.device
        for form, held in self._held.items():
            if isinstance(held, FloatExperts):
                for number, expert in enumerate(experts):
                    for weight, place in zip(
                        (*expert.matrices, *expert.biases), held.places(number), strict=True
                    ):
                        if weight in weights:
                            place.copy_(as_floats(source.read(weight).to(device)))
            elif experts[0].gate in weights:
                stored = [(source.read(e.gate), source.read(e.up), source.read(e.down)) for e in experts]
                overwrite(held, form.load(stored, held.layout, device))

    def with_kernels(self, kernels: Choice) -> "MixtureLayer | None":
        """Gives a layer on the same weights, unless these kernels need them in another form."""
        held = {(form, own.layout) for form, own in self._held.items()}
        if any((EXPERT_KERNELS[kernel.name].form, kernel.layout) not in held for kernel in kernels.values()):
            return None
        other = copy.copy(self)
        other.kernels = kernels
        return other

    def forward(
        self,
        x: Tensor,
        router_input: Tensor,
        router: Tensor,
        vectors: Mapping[Weight, Tensor],
        phase: str,
        capacity: int,
    ) -> tuple[Tensor, tuple[str, str]]:
        """Gives the outputs, with the name of the kernel that made them and the layout of its weights.

        Among several ranks, each brings `capacity` rows, of which the first `len(x)` are its own.
        """
        rows, group = len(x), self._group
        if group:
            x, router_input = (
                torch.nn.functional.pad(own, (0, 0, 0, capacity - rows)) for own in (x, router_input)
            )
        kernel = EXPERT_KERNELS[self.kernels[phase].name]
        if kernel.name == BATCH_INVARIANT:
            scores = invariant.multiply(router_input, router, to_float=True)
        else:
            scores = self._gpu.matmul_to_float(router_input, router.T)
        experts, weights = route(self._mixture, vectors, scores)
        inputs = [x, experts.int(), weights]
        held = self._held[kernel.form]
        outputs = kernel.multiply(self._mixture, held, *(_gather(group, inputs) if group else inputs))
        if group:
            received = torch.empty_like(outputs)
            group.all_to_all(received, outputs)
            outputs = received.view(group.size, capacity, -1)[:, :rows].sum(0)
        return outputs, (kernel.name, held.layout)


def _gather(group: Group, tensors: list[Tensor]) -> list[Tensor]:
    """Gathers every rank's rows of each tensor, in one collective."""
    own = [tensor.view(torch.uint8) for tensor in tensors]
    widths = [part.shape[1] for part in own]
    everyone = own[0].new_empty(group.size * len(own[0]), sum(widths))
    group.all_gather(everyone, torch.cat(own, 1))
    parts = zip(everyone.split(widths, 1), tensors, strict=True)
    return [part.contiguous().view(tensor.dtype) for part, tensor in parts]
