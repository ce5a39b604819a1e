"""Interprets a description one request at a time."""

import functools
import itertools
from typing import NamedTuple, assert_never

import attrs
import torch
from torch import Tensor

from executor.backends.base import Contents, Model, Outputs
from executor.backends.batch import Batch, pool_slots
from executor.backends.kernel_table import Choice
from executor.backends.reference.experts import route, run_held
from executor.backends.reporting import LayerAttention, merge_layers
from executor.models import operations as op
from executor.models.description import Description
from executor.models.weights import Weight, WeightSource, as_floats
from executor.ranks.exchange import Exchange
from executor.ranks.group import Group
from phases.contract.kernels import GATE_UP
from phases.contract.reports import AttentionSettings, Forward

KERNEL = "torch-float32"  # This is the kernel table's name for the products in this file.


@attrs.frozen
class _Request:
    """This is one request's part of a forward."""

    rows: int
    slots: Tensor  # [kv_len]. These are places in the pool, and this forward fills the last `rows` of them.
    tree_start: int | None

    def visible(self, mask: Tensor | None) -> Tensor:
        """Says which slots each row sees, as [rows, kv_len] bool."""
        kv_len = len(self.slots)
        everything = torch.ones(self.rows, kv_len, dtype=torch.bool, device=self.slots.device)
        if self.tree_start is None or mask is None:
            return everything.tril(kv_len - self.rows)
        return torch.cat([everything[:, : self.tree_start], mask[:, : kv_len - self.tree_start]], 1)


class _Attended(NamedTuple):
    """This is what one call of `_attention` really worked with."""

    queries: int
    keys: int
    settings: AttentionSettings


@attrs.frozen
class _Plan:
    requests: list[_Request]
    layers: list[LayerAttention]


class ReferenceModel(Model[_Plan]):
    def __init__(
        self,
        description: Description,
        weights: WeightSource,
        kernels: Choice,
        device: torch.device,
        group: Group | None,
    ) -> None:
        super().__init__(description, kernels)
        self._device = device
        self._weights = {w: as_floats(weights.read(w)).to(device, torch.float32) for w in description.weights}
        self._run_held = functools.partial(run_held, description, self._weights)
        self._exchange = Exchange(group, description, self._run_held) if group else None
        self._frequencies = torch.tensor(description.rope_frequencies, dtype=torch.float32, device=device)

    def allocate(self, pages: int, page_size: int, max_context: int) -> None:
        d = self.description
        self._page_size = page_size
        shape = (d.layers, 2, pages * page_size, d.kv_heads, d.head_dim)
        self._pool = torch.empty(shape, dtype=torch.float32, device=self._device)

    def move(self, source: Tensor, destination: Tensor) -> None:
        self._pool[:, :, destination] = self._pool[:, :, source]

    def serve(self, batch: Batch) -> None:
        assert self._exchange is not None
        self._exchange.serve(batch.load.rows)

    def _plan(self, batch: Batch) -> _Plan:
        starts = batch.tree_starts or [None] * len(batch.rows)
        requests = [
            _Request(
                rows, torch.tensor(pool_slots(pages, self._page_size, 0, kv_len)).to(self._device), start
            )
            for rows, kv_len, pages, start in zip(batch.rows, batch.kv_lens, batch.pages, starts, strict=True)
        ]
        layers = op.attention_settings(self.description.operations)
        return _Plan(requests, [LayerAttention(batch.rows, batch.kv_lens, settings) for settings in layers])

    def _run(self, batch: Batch, plan: _Plan, contents: Contents) -> tuple[Outputs, Forward]:
        tokens, mask, logit_rows, states = contents
        requests, rows, taps = plan.requests, list(batch.rows), []
        masks = [None] * len(rows) if mask is None else mask.split(rows)
        visible = [request.visible(part) for request, part in zip(requests, masks, strict=True)]
        mixtures = itertools.count()
        attended: list[LayerAttention] = []
        for operation in self.description.operations:
            match operation:
                case op.Embed(table):
                    x = self._weights[table][tokens]
                    residual = torch.zeros_like(x)
                case op.AddNorm(weight, eps):
                    residual = residual + x
                    x = self._norm(residual, weight, eps)
                case op.Norm(weight, eps):
                    x = self._norm(x, weight, eps)
                case op.Bias(weights):
                    x = x + torch.cat([self._weights[weight] for weight in weights])
                case op.Scale(factor):
                    x = x * factor
                case op.HeadNorm(query_norm, key_norm, eps):
                    queries, keys, values = self._heads(x)
                    normed = self._norm(queries, query_norm, eps), self._norm(keys, key_norm, eps)
                    x = torch.cat([*normed, values], 1).flatten(1)
                case op.Linear(weights):
                    x = torch.cat([x @ self._weights[weight].T for weight in weights], -1)
                case op.Attend():
                    parts = zip(requests, visible, x.split(rows), strict=True)
                    outputs, used = zip(*(self._attend(operation, *part) for part in parts), strict=True)
                    x = torch.cat(outputs)
                    query_counts, key_counts, settings = zip(*used, strict=True)
                    attended.append(LayerAttention(query_counts, key_counts, settings[0]))
                case op.SiluGate():
                    gate, up = x.chunk(2, -1)
                    x = torch.nn.functional.silu(gate) * up
                case op.GeluGate():
                    gate, up = x.chunk(2, -1)
                    x = torch.nn.functional.gelu(gate, approximate="tanh") * up
                case op.Mixture():
                    x = self._mix(next(mixtures), x, batch)
                case op.KeepLogitRows():
                    x = x if logit_rows is None else x[logit_rows]
                case op.Tap(source):
                    taps.append(x if source is op.Register.X else residual)
                case op.Overwrite(destination):
                    x = residual = residual if destination is op.Register.X else x
                case op.TakeStates():
                    assert states is not None
                    x = states.float() if batch.level else self._project(operation, states.float())
                    residual = torch.zeros_like(x)
                case op.JoinEmbedding(table, norm, eps):
                    x = torch.cat([self._norm(self._weights[table][tokens], norm, eps), x], -1)
                case _:
                    assert_never(operation)
        if cap := self.description.logit_cap:
            x = cap * (x / cap).tanh()
        planned, ran = merge_layers(zip(plan.layers, attended, strict=True))
        features = torch.cat(taps, -1) if taps else None
        return Outputs(x, features), Forward(KERNEL, planned, ran, layout=GATE_UP)

    def _norm(self, x: Tensor, weight: Weight, eps: float) -> Tensor:
        return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * self._weights[weight]

    def _project(self, take: op.TakeStates, features: Tensor) -> Tensor:
        if take.norms:
            parts = zip(features.chunk(len(take.norms), -1), take.norms, strict=True)
            features = torch.cat([self._norm(part, norm, take.eps) for part, norm in parts], -1)
        return features @ self._weights[take.projection].T

    def _mix(self, number: int, x: Tensor, batch: Batch) -> Tensor:
        mixture = self.description.mixtures[number]
        experts, weights = route(mixture, x @ self._weights[mixture.router].T)
        if mixture.is_sharded:
            assert self._exchange is not None
            outputs = self._exchange.run(batch.load.rows, number, x.cpu(), experts.cpu()).to(x)
        else:
            picks = x.repeat_interleave(mixture.top_k, 0)
            outputs = self._run_held(number, picks, experts.flatten()).unflatten(0, experts.shape)
        return (weights[..., None] * outputs).sum(1)

    def _heads(self, x: Tensor) -> list[Tensor]:
        """Splits x into queries, keys and values, each [rows, heads, head_dim]."""
        d = self.description
        return list(x.unflatten(1, (-1, d.head_dim)).split([d.heads, d.kv_heads, d.kv_heads], 1))

    def _attend(
        self, attend: op.Attend, request: _Request, visible: Tensor, x: Tensor
    ) -> tuple[Tensor, _Attended]:
        d, settings = self.description, attend.settings
        positions = visible.sum(1) - 1  # A row's own key is the last that it sees.
        queries, keys, values = self._heads(x)
        pool = self._pool[attend.layer]
        if attend.rotates:
            queries, keys = self._rotate(queries, positions), self._rotate(keys, positions)
        pool[:, request.slots[-request.rows :]] = torch.stack([keys, values])
        keys, values = pool[:, request.slots].repeat_interleave(d.heads // d.kv_heads, 2)
        return _attention(queries, keys, values, visible, settings.scale, settings.window, settings.soft_cap)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        angles = (positions[:, None] * self._frequencies)[:, None]  # [rows, 1, head_dim / 2]
        first, second = heads.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def _attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> tuple[Tensor, _Attended]:
    """`queries` is [rows, heads, head_dim], `keys` and `values` are [kv_len, heads, head_dim]."""
    if window is not None:
        key_positions = visible.cumsum(1)  # [rows, kv_len]
        visible = visible & (key_positions[:, -1:] - key_positions < window)
    scores = torch.einsum("rhd,khd->hrk", queries, keys) * scale
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    outputs = torch.einsum("hrk,khd->rhd", weights, values).flatten(1)
    return outputs, _Attended(len(queries), len(keys), AttentionSettings(scale, window, soft_cap))
