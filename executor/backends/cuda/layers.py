"""Interprets a description with FlashInfer's kernels. It never reads the device, so it can be captured."""

from collections.abc import Mapping, Sequence
from typing import Any, assert_never

import attrs
import torch
from torch import Tensor

from executor.backends.base import Outputs
from executor.backends.cuda.gpu import Gpu
from executor.backends.cuda.kernels import DTYPE
from executor.backends.cuda.linear_kernels import QuantizedLinear
from executor.backends.cuda.mixture import MixtureLayer
from executor.models import operations as op
from executor.models.description import Description
from executor.models.weights import Stored, Weight, WeightSource, as_floats
from phases.contract.kernels import GATE_UP
from phases.contract.reports import AttentionSettings

WORKSPACE_BYTES = 256 << 20  # This holds the partial results of split KV for `graphs.MAX_ROWS` rows.


@attrs.frozen(eq=False)
class Inputs:
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows] int32. Rope turns by these.
    slots: Tensor  # [rows] int32. Each row's KV goes to this place in the pool.
    logit_rows: Tensor | None  # These rows get logits; None stands for all.
    wrappers: Sequence[Any]  # Each of the description's attention groups has one, planned for this batch.
    states: Tensor | None  # [rows, state size]
    phase: str
    level: int
    capacity: int  # Every rank brings this many rows to a sharded mixture.


@attrs.frozen
class Launches:
    """A forward notes its launches here as it makes them. A graph keeps the notes of its capture.

    Both fields are sets that keep their order.
    """

    # Each key is a wrapper that ran, and the settings of the layer that it ran for.
    attentions: dict[tuple[Any, AttentionSettings], None] = attrs.field(factory=dict)
    # Each key names an expert or quantised kernel that ran, and the layout of the weights that it was given.
    kernels: dict[tuple[str, str], None] = attrs.field(factory=dict)


class Layers:
    def __init__(
        self,
        description: Description,
        weights: WeightSource,
        gpu: Gpu,
        mixtures: Sequence[MixtureLayer],
        kept: Mapping[tuple[Weight, ...], type[QuantizedLinear[Any]]],
    ) -> None:
        """`kept` has a kernel for each matrix that may stay quantised."""
        import flashinfer

        self.description, self.gpu, self.flashinfer = description, gpu, flashinfer
        self.workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=gpu.device)
        self._mixtures = mixtures
        self._fused: dict[tuple[Weight, ...], Tensor] = {}
        self.quantized: dict[tuple[Weight, ...], QuantizedLinear[Any]] = {}
        groups = (group for operation in description.operations for group in op.weight_groups(operation))
        for group in dict.fromkeys(groups):
            parts = [weights.read(weight) for weight in group]
            if (kernel := kept.get(group)) and all(map(kernel.takes, parts)):
                self.quantized[group] = kernel([part.to(gpu.device) for part in parts])
            else:
                self._fused[group] = self._widen(parts)

    def allocate(self, pages: int, page_size: int, max_context: int) -> None:
        d, device = self.description, self.gpu.device
        self.pages, self.page_size, self.max_context = pages, page_size, max_context
        shape = (d.layers, 2, pages, page_size, d.kv_heads, d.head_dim)
        self._pool = torch.zeros(shape, dtype=DTYPE, device=device)
        self._caches = [(keys, values) for keys, values in self._pool]
        # Appending sees the pool as one request that holds every page, so a position is a place in the pool.
        self._whole_pool = (
            torch.arange(pages, dtype=torch.int32, device=device),
            torch.tensor([0, pages], dtype=torch.int32, device=device),
            torch.tensor([page_size], dtype=torch.int32, device=device),
        )
        frequencies = torch.tensor(d.rope_frequencies, dtype=torch.float32, device=device)
        angles = torch.arange(max_context, device=device)[:, None] * frequencies
        self._rope = torch.cat([angles.cos(), angles.sin()], 1)  # [positions, head_dim]

    def move(self, source: Tensor, destination: Tensor) -> None:
        slots = self._pool.flatten(2, 3)
        slots.index_copy_(2, destination, slots.index_select(2, source))

    def serve(self, phase: str, capacity: int) -> None:
        """Runs the mixtures alone, with no rows of this rank's."""
        nothing = torch.empty(0, self.description.hidden_size, dtype=DTYPE, device=self.gpu.device)
        for mixture, layer in zip(self.description.mixtures, self._mixtures, strict=True):
            layer.forward(nothing, self._fused[mixture.router,], phase, capacity)

    def forward(self, inputs: Inputs, launches: Launches) -> Outputs:
        only_request = torch.zeros_like(inputs.slots)
        operations, mixtures, taps = self.description.operations, iter(self._mixtures), []
        for operation in operations:
            match operation:
                case op.Embed(table):
                    x = self._fused[table,].index_select(0, inputs.tokens)
                    residual = torch.zeros_like(x)
                case op.AddNorm(weight, eps):
                    self.flashinfer.fused_add_rmsnorm(x, residual, self._fused[weight,], eps)
                case op.Norm(weight, eps):
                    x = self._norm(x, weight, eps)
                case op.Bias(group):
                    x.add_(self._fused[group])
                case op.Scale(factor):
                    x.mul_(factor)
                case op.HeadNorm(query_norm, key_norm, eps):
                    for heads, weight in zip(self._heads(x), (query_norm, key_norm), strict=False):
                        heads.copy_(self._norm(heads, weight, eps))
                case op.Linear(group) if group in self.quantized:
                    x = self.quantized[group].multiply(x)
                    launches.kernels[self.quantized[group].name, GATE_UP] = None
                case op.Linear(group):
                    multiply = self.gpu.matmul_to_float if operation is operations[-1] else torch.mm
                    x = multiply(x, self._fused[group].T)
                case op.Attend():
                    x = self._attend(operation, x, inputs, only_request, launches)
                case op.SiluGate():
                    x = self.flashinfer.silu_and_mul(x)
                case op.GeluGate():
                    x = self.flashinfer.gelu_tanh_and_mul(x)
                case op.Mixture(router):
                    x, kernel = next(mixtures).forward(x, self._fused[router,], inputs.phase, inputs.capacity)
                    launches.kernels[kernel] = None
                case op.KeepLogitRows():
                    x = x if inputs.logit_rows is None else x.index_select(0, inputs.logit_rows)
                case op.Tap(source):  # Norms work in place.
                    taps.append((x if source is op.Register.X else residual).clone())
                case op.Overwrite(op.Register.X):
                    x = residual.clone()
                case op.Overwrite():
                    residual = x.clone()
                case op.TakeStates():
                    assert inputs.states is not None
                    x = inputs.states.clone() if inputs.level else self._project(operation, inputs.states)
                    residual = torch.zeros_like(x)
                case op.JoinEmbedding(table, norm, eps):
                    embedded = self._fused[table,].index_select(0, inputs.tokens)
                    x = torch.cat([self._norm(embedded, norm, eps), x], 1)
                case _:
                    assert_never(operation)
        if cap := self.description.logit_cap:
            x.div_(cap).tanh_().mul_(cap)
        return Outputs(x, torch.cat(taps, 1) if taps else None)

    def _norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        return torch.nn.functional.rms_norm(x, weight.shape, self._fused[weight,], eps)

    def _project(self, take: op.TakeStates, features: Tensor) -> Tensor:
        if take.norms:
            parts = zip(features.chunk(len(take.norms), 1), take.norms, strict=True)
            features = torch.cat([self._norm(part, norm, take.eps) for part, norm in parts], 1)
        return torch.mm(features, self._fused[take.projection,].T)

    def _heads(self, x: Tensor) -> list[Tensor]:
        """Gives views of the queries, keys and values."""
        d = self.description
        return list(x.view(len(x), -1, d.head_dim).split([d.heads, d.kv_heads, d.kv_heads], 1))

    def _attend(
        self, attend: op.Attend, x: Tensor, inputs: Inputs, only_request: Tensor, launches: Launches
    ) -> Tensor:
        d, cache = self.description, self._caches[attend.layer]
        queries, keys, values = self._heads(x)
        if attend.rotates:
            self.flashinfer.apply_rope_with_cos_sin_cache_inplace(
                inputs.positions, queries.flatten(1), keys.flatten(1), d.head_dim, self._rope
            )
        self.flashinfer.append_paged_kv_cache(
            keys, values, only_request, inputs.slots, cache, *self._whole_pool
        )
        # Left to itself, FlashInfer would spend a kernel on zeroing its output.
        output = x.new_empty(queries.shape)
        wrapper = inputs.wrappers[d.attention_groups.index(attend.settings)]
        wrapper.run(queries, cache, out=output)
        launches.attentions[wrapper, attend.settings] = None
        return output.flatten(1)

    def _widen(self, parts: Sequence[Stored]) -> Tensor:
        rows = [part.shape[0] for part in parts]
        fused = torch.empty(sum(rows), *parts[0].shape[1:], dtype=DTYPE, device=self.gpu.device)
        for part, place in zip(parts, fused.split(rows), strict=True):
            place.copy_(as_floats(part.to(self.gpu.device)))
        return fused
