"""Interprets a description with FlashInfer's kernels. It never reads the device, so it can be captured."""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from executor.backends.base import Outputs
from executor.backends.cuda.gpu import Gpu
from executor.backends.cuda.kernels import DTYPE
from executor.models.description import (
    AddNorm,
    Attend,
    Description,
    Embed,
    JoinEmbedding,
    KeepWanted,
    Linear,
    Overwrite,
    Register,
    SiluGate,
    TakeStates,
    Tap,
    Weight,
    WeightSource,
    weight_groups,
)
from phases.reports import AttentionSettings

WORKSPACE_BYTES = 256 << 20  # For the partial results of split KV; enough for `graphs.MAX_ROWS`.


@attrs.frozen(eq=False)
class Inputs:
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows] int32, for rope.
    slots: Tensor  # [rows] int32: where in the pool each row's KV goes.
    kept: Tensor | None  # The rows that get logits.
    wrappers: Mapping[AttentionSettings, Any]  # Planned for this batch.
    states: Tensor | None  # [rows, state size]
    level: int


class Layers:
    def __init__(self, description: Description, weights: WeightSource, gpu: Gpu) -> None:
        import flashinfer

        self.description, self.gpu, self.flashinfer = description, gpu, flashinfer
        self.workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=gpu.device)
        self._fused: dict[tuple[Weight, ...], Tensor] = {}
        for operation in description.operations:
            for group in weight_groups(operation):
                self._load(group, weights)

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

    def forward(self, inputs: Inputs) -> Outputs:
        only_request = torch.zeros_like(inputs.slots)
        operations, taps = self.description.operations, []
        for operation in operations:
            match operation:
                case Embed(table):
                    x = self._fused[table,].index_select(0, inputs.tokens)
                    residual = torch.zeros_like(x)
                case AddNorm(weight, eps):
                    self.flashinfer.fused_add_rmsnorm(x, residual, self._fused[weight,], eps)
                case Linear(group):
                    multiply = self.gpu.matmul_to_float if operation is operations[-1] else torch.mm
                    x = multiply(x, self._fused[group].T)
                case Attend():
                    x = self._attend(operation, x, inputs, only_request)
                case SiluGate():
                    x = self.flashinfer.silu_and_mul(x)
                case KeepWanted():
                    x = x if inputs.kept is None else x.index_select(0, inputs.kept)
                case Tap(source):  # Norms work in place.
                    taps.append((x if source is Register.X else residual).clone())
                case Overwrite(Register.X):
                    x = residual.clone()
                case Overwrite(Register.RESIDUAL):
                    residual = x.clone()
                case TakeStates():
                    assert inputs.states is not None
                    x = inputs.states.clone() if inputs.level else self._project(operation, inputs.states)
                    residual = torch.zeros_like(x)
                case JoinEmbedding(table, norm, eps):
                    embedded = self._fused[table,].index_select(0, inputs.tokens)
                    x = torch.cat([self._norm(embedded, norm, eps), x], 1)
        return Outputs(x, torch.cat(taps, 1) if taps else None)

    def _norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        return torch.nn.functional.rms_norm(x, weight.shape, self._fused[weight,], eps)

    def _project(self, take: TakeStates, features: Tensor) -> Tensor:
        if take.norms:
            parts = zip(features.chunk(len(take.norms), 1), take.norms, strict=True)
            features = torch.cat([self._norm(part, norm, take.eps) for part, norm in parts], 1)
        return torch.mm(features, self._fused[take.projection,].T)

    def _attend(self, attend: Attend, x: Tensor, inputs: Inputs, only_request: Tensor) -> Tensor:
        d, cache = self.description, self._caches[attend.layer]
        queries, keys, values = x.view(len(x), -1, d.head_dim).split([d.heads, d.kv_heads, d.kv_heads], 1)
        self.flashinfer.apply_rope_with_cos_sin_cache_inplace(
            inputs.positions, queries.flatten(1), keys.flatten(1), d.head_dim, self._rope
        )
        self.flashinfer.append_paged_kv_cache(
            keys, values, only_request, inputs.slots, cache, *self._whole_pool
        )
        # Left to itself, FlashInfer would spend a kernel on zeroing its output.
        output = x.new_empty(queries.shape)
        inputs.wrappers[attend.settings].run(queries, cache, out=output)
        return output.flatten(1)

    def _load(self, group: tuple[Weight, ...], weights: WeightSource) -> None:
        if group not in self._fused:
            rows = [weight.shape[0] for weight in group]
            fused = torch.empty(sum(rows), *group[0].shape[1:], dtype=DTYPE, device=self.gpu.device)
            for weight, part in zip(group, fused.split(rows), strict=True):
                part.copy_(weights.read(weight))
            self._fused[group] = fused
