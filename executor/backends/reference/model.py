"""Interprets a description one request at a time."""

import functools
import itertools

import attrs
import torch
from torch import Tensor

from executor.backends.base import Contents, Model, Outputs
from executor.backends.batch import Batch, pool_slots
from executor.backends.kernel_table import Choice
from executor.backends.reference.experts import route, run_held
from executor.models import operations as op
from executor.models.description import Description
from executor.models.weights import Weight, WeightSource, as_floats
from executor.ranks.exchange import Exchange
from executor.ranks.group import Group


@attrs.frozen
class _Request:
    rows: int
    slots: Tensor  # [kv_len] places in the pool; this forward fills the last `rows` of them.
    tree_start: int | None

    def visible(self, mask: Tensor | None) -> Tensor:
        """[rows, kv_len]: which slots each row sees."""
        kv_len = len(self.slots)
        everything = torch.ones(self.rows, kv_len, dtype=torch.bool, device=self.slots.device)
        if self.tree_start is None or mask is None:
            return everything.tril(kv_len - self.rows)
        return torch.cat([everything[:, : self.tree_start], mask[:, : kv_len - self.tree_start]], 1)


class ReferenceModel(Model[Batch]):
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

    def _plan(self, batch: Batch) -> Batch:
        return batch

    def _requests(self, batch: Batch) -> list[_Request]:
        starts = batch.tree_starts or [None] * len(batch.rows)
        return [
            _Request(
                rows, torch.tensor(pool_slots(pages, self._page_size, 0, kv_len)).to(self._device), start
            )
            for rows, kv_len, pages, start in zip(batch.rows, batch.kv_lens, batch.pages, starts, strict=True)
        ]

    def _run(self, metadata: Batch, contents: Contents) -> Outputs:
        tokens, mask, logit_rows, states = contents
        requests, rows, taps = self._requests(metadata), list(metadata.rows), []
        masks = [None] * len(rows) if mask is None else mask.split(rows)
        visible = [request.visible(part) for request, part in zip(requests, masks, strict=True)]
        mixtures = itertools.count()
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
                    x = torch.cat([self._attend(operation, *part) for part in parts])
                case op.SiluGate():
                    gate, up = x.chunk(2, -1)
                    x = torch.nn.functional.silu(gate) * up
                case op.GeluGate():
                    gate, up = x.chunk(2, -1)
                    x = torch.nn.functional.gelu(gate, approximate="tanh") * up
                case op.Mixture():
                    x = self._mix(next(mixtures), x, metadata)
                case op.KeepLogitRows():
                    x = x if logit_rows is None else x[logit_rows]
                case op.Tap(source):
                    taps.append(x if source is op.Register.X else residual)
                case op.Overwrite(destination):
                    x = residual = residual if destination is op.Register.X else x
                case op.TakeStates():
                    assert states is not None
                    x = states.float() if metadata.level else self._project(operation, states.float())
                    residual = torch.zeros_like(x)
                case op.JoinEmbedding(table, norm, eps):
                    x = torch.cat([self._norm(self._weights[table][tokens], norm, eps), x], -1)
        if cap := self.description.logit_cap:
            x = cap * (x / cap).tanh()
        return Outputs(x, torch.cat(taps, -1) if taps else None)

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
        """Queries, keys and values, each [rows, heads, head_dim]."""
        d = self.description
        return list(x.unflatten(1, (-1, d.head_dim)).split([d.heads, d.kv_heads, d.kv_heads], 1))

    def _attend(self, attend: op.Attend, request: _Request, visible: Tensor, x: Tensor) -> Tensor:
        d, settings = self.description, attend.settings
        key_positions = visible.cumsum(1) - 1  # [rows, kv_len]; a row's own key is the last that it sees.
        positions = key_positions[:, -1]
        if settings.window is not None:
            visible = visible & (positions[:, None] - key_positions < settings.window)

        queries, keys, values = self._heads(x)
        pool = self._pool[attend.layer]
        pool[:, request.slots[-request.rows :]] = torch.stack([self._rotate(keys, positions), values])
        keys, values = pool[:, request.slots].repeat_interleave(d.heads // d.kv_heads, 2)

        scores = torch.einsum("rhd,khd->hrk", self._rotate(queries, positions), keys) * settings.scale
        if settings.soft_cap:
            scores = settings.soft_cap * (scores / settings.soft_cap).tanh()
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return torch.einsum("hrk,khd->rhd", weights, values).flatten(1)

    def _rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        angles = (positions[:, None] * self._frequencies)[:, None]  # [rows, 1, head_dim / 2]
        first, second = heads.chunk(2, -1)
        cos, sin = angles.cos(), angles.sin()
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
