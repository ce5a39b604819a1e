"""Interprets a description one request at a time."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import assert_never

import attrs
import torch
from torch import Tensor

from executor.backends.base import Contents, Model, Outputs, Pools
from executor.backends.batch import Batch, pool_slots
from executor.backends.kernel_table import Choice
from executor.backends.reference.activations import activate, gated
from executor.backends.reference.attention import Caches
from executor.backends.reference.experts import route, run_held
from executor.backends.reference.recurrence import States
from executor.backends.reporting import LayerAttention, merge_layers
from executor.models import operations as op
from executor.models.description import Description
from executor.models.weights import Weight, WeightSource, as_floats
from executor.ranks.exchange import Exchange
from executor.ranks.group import Group
from phases.contract.kernels import GATE_UP
from phases.contract.reports import Forward

KERNEL = "torch-float32"  # This is the kernel table's name for the products in this file.


@attrs.frozen
class _Request:
    """This is one request's part of a forward."""

    rows: int
    kv_len: int
    # Each window has [kv_len] places in its pool, and this forward fills the last `rows` of them.
    slots: Mapping[int | None, Tensor]
    tree_start: int | None

    def visible(self, mask: Tensor | None, device: torch.device) -> Tensor:
        """Says which slots each row sees, as [rows, kv_len] bool."""
        everything = torch.ones(self.rows, self.kv_len, dtype=torch.bool, device=device)
        if self.tree_start is None or mask is None:
            return everything.tril(self.kv_len - self.rows)
        return torch.cat([everything[:, : self.tree_start], mask[:, : self.kv_len - self.tree_start]], 1)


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
        target: "ReferenceModel | None",
    ) -> None:
        super().__init__(description, kernels)
        self._device, self._target, self._group = device, target, group
        self._weights: dict[Weight, Tensor] = {
            w: as_floats(weights.read(w)).to(device, torch.float32, copy=True) for w in description.weights
        }
        if target:
            self._weights |= {own: target._weights[theirs] for own, theirs in description.borrowed.items()}
        self._run_held = functools.partial(run_held, description, self._weights)
        self._exchange = Exchange(group, description, self._run_held) if group else None

    def _allocate(self, pools: Pools) -> None:
        self._page_size = pools.page_size
        self._caches = Caches(self.description, self._weights, pools, self._device)
        if self._target and self.description.reads_target_kv:
            self._caches.share(self._target._caches)
        self._states = States(self.description, self._weights, pools, self._device)

    def move(self, source: Tensor, destination: Tensor, group: int | None = None) -> None:
        self._caches.move(source, destination, group)

    def commit(self, slots: Sequence[int], paths: Tensor, lengths: Tensor) -> None:
        for slot, path, length in zip(slots, paths, lengths.tolist(), strict=True):
            self._states.commit(slot, path[:length])

    def copy_states(self, source: Sequence[int], destination: Sequence[int]) -> None:
        self._states.copy(source, destination)

    def update(self, weights: Sequence[Weight], source: WeightSource) -> None:
        for weight in weights:
            self._weights[weight].copy_(as_floats(source.read(weight)))

    def serve(self, batch: Batch) -> None:
        assert self._exchange is not None
        self._exchange.serve(batch.load.rows)

    def _plan(self, batch: Batch) -> _Plan:
        starts, requests = batch.tree_starts or [None] * len(batch.rows), []
        for index, (rows, kv_len, start) in enumerate(zip(batch.rows, batch.kv_lens, starts, strict=True)):
            tables = {window: batch.tables(window)[index] for window in self.description.windows}
            slots = {
                window: torch.tensor(pool_slots(pages, self._page_size, 0, kv_len), device=self._device)
                for window, pages in tables.items()
            }
            requests.append(_Request(rows, kv_len, slots, start))
        layers = op.attention_settings(self.description.operations_at(batch.level))
        return _Plan(requests, [LayerAttention(batch.rows, batch.kv_lens, settings) for settings in layers])

    def _run(self, batch: Batch, plan: _Plan, contents: Contents) -> tuple[Outputs, Forward]:
        tokens, mask, logit_rows, states = contents
        requests, rows, taps = plan.requests, list(batch.rows), []
        masks = [None] * len(rows) if mask is None else mask.split(rows)
        visible = [request.visible(part, self._device) for request, part in zip(requests, masks, strict=True)]
        positions = [own.sum(1) - 1 for own in visible]
        if batch.positions is not None:
            positions = list(torch.tensor(batch.positions, device=self._device).split(rows))
        uses = batch.state_uses() if self.description.recurrences else []
        state_lens = tuple(self._states.begin(use.slot, use.start, use.advance) for use in uses)
        mixtures = itertools.count()
        attended: list[LayerAttention] = []
        buffers: dict[int, Tensor] = {}
        for operation in self.description.operations_at(batch.level):
            match operation:
                case op.Embed(table):
                    x = self._weights[table][tokens]
                    buffers[op.RESIDUAL] = torch.zeros_like(x)
                case op.AddNorm(weight, eps):
                    buffers[op.RESIDUAL] = buffers[op.RESIDUAL] + x
                    x = self._norm(buffers[op.RESIDUAL], weight, eps)
                case op.Norm(weight, eps):
                    x = self._norm(x, weight, eps)
                case op.HeadNorm():
                    x = self._norm_heads(operation, x)
                case op.Linear(weights):
                    x = torch.cat([x @ self._weights[weight].T for weight in weights], -1)
                case op.Bias(weights):
                    x = x + torch.cat([self._weights[weight] for weight in weights])
                case op.Scale(factor):
                    x = x * factor
                case op.ScaleStream(weight):
                    x, buffers[op.RESIDUAL] = (y * self._weights[weight] for y in (x, buffers[op.RESIDUAL]))
                case op.SiluGate() | op.GeluGate():
                    x = gated(operation, *x.chunk(2, -1))
                case op.Save(buffer):
                    buffers[buffer] = x
                case op.Restore(buffer, columns):
                    x = buffers[buffer][:, list(itertools.chain(*columns))] if columns else buffers[buffer]
                case op.Split(buffer, width):
                    x, buffers[buffer] = x[:, :-width], x[:, -width:]
                case op.Add(buffer):
                    x = x + buffers[buffer]
                case op.Multiply(buffer, activation):
                    x = x * activate(activation, buffers[buffer])
                case op.Attend():
                    slots = [request.slots[operation.settings.window] for request in requests]
                    parts = zip(slots, visible, positions, x.split(rows), strict=True)
                    outputs, used = zip(*(self._caches.attend(operation, *p) for p in parts), strict=True)
                    x = torch.cat(outputs)
                    query_counts, key_counts, settings = zip(*used, strict=True)
                    attended.append(LayerAttention(query_counts, key_counts, settings[0]))
                case op.Append(layer):
                    for request, own, part in zip(requests, positions, x.split(rows), strict=True):
                        self._caches.append(layer, request.slots[layer.settings.window], own, part)
                case op.StartBlock():
                    pass
                case op.ConvolveBlock(weight, _, buffer):
                    blocks = zip(x.split(rows), buffers[buffer].split(rows), strict=True)
                    x = torch.cat([_convolve_block(operation, self._weights[weight], *b) for b in blocks])
                case op.Convolve() | op.DeltaRule():
                    x = self._recur(operation, batch, visible, x)
                case op.Mixture(router_input=buffer):
                    x = self._mix(next(mixtures), x, x if buffer is None else buffers[buffer], batch)
                case op.AllGather() | op.AllReduce():
                    assert self._group is not None
                    shares = self._group.stacked(x.cpu()).to(x)
                    x = shares.sum(0) if isinstance(operation, op.AllReduce) else torch.cat(list(shares), 1)
                case op.KeepLogitRows():
                    if logit_rows is not None:
                        x, buffers = x[logit_rows], {number: y[logit_rows] for number, y in buffers.items()}
                case op.Tap(buffer):
                    taps.append(x if buffer is None else buffers[buffer])
                case op.TakeStates():
                    assert states is not None
                    x = states.float() if batch.level else self._project(operation, states.float())
                    buffers[op.RESIDUAL] = torch.zeros_like(x)
                case op.JoinEmbedding(table, norm, eps, scale):
                    embedded = self._weights[table][tokens]
                    x = torch.cat([self._norm(embedded, norm, eps) if norm else embedded * scale, x], -1)
                case _:
                    assert_never(operation)
        if cap := self.description.logit_cap:
            x = cap * (x / cap).tanh()
        planned, ran = merge_layers(zip(plan.layers, attended, strict=True))
        features = torch.cat(taps, -1) if taps else None
        return Outputs(x, features), Forward(KERNEL, planned, ran, layout=GATE_UP, state_lens=state_lens)

    def _norm(self, x: Tensor, weight: Weight | None, eps: float) -> Tensor:
        x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
        return x * self._weights[weight] if weight else x

    def _norm_heads(self, norm: op.HeadNorm, x: Tensor) -> Tensor:
        parts = []
        for count, weight in norm.runs:
            run, x = x.tensor_split([count * norm.head_dim], 1)
            parts.append(self._norm(run.unflatten(1, (count, -1)), weight, norm.eps).flatten(1))
        return torch.cat([*parts, x], 1)

    def _project(self, take: op.TakeStates, features: Tensor) -> Tensor:
        if take.norms:
            parts = zip(features.chunk(len(take.norms), -1), take.norms, strict=True)
            features = torch.cat([self._norm(part, norm, take.eps) for part, norm in parts], -1)
        return features @ self._weights[take.projection].T if take.projection else features

    def _recur(self, recurrence: op.Recurrence, batch: Batch, visible: list[Tensor], x: Tensor) -> Tensor:
        x, rest = x.tensor_split([recurrence.input_size], 1)
        outputs = [
            self._states.advance(recurrence, use.slot, inputs)
            if use.advance
            else self._states.branch(recurrence, use.slot, own[:, use.start :], inputs)
            for use, own, inputs in zip(batch.state_uses(), visible, x.split(list(batch.rows)), strict=True)
        ]
        return torch.cat([torch.cat(outputs), rest], 1)

    def _mix(self, number: int, x: Tensor, router_input: Tensor, batch: Batch) -> Tensor:
        mixture = self.description.mixtures[number]
        experts, shares = route(mixture, self._weights, router_input @ self._weights[mixture.router].T)
        if mixture.is_sharded:
            assert self._exchange is not None
            outputs = self._exchange.run(batch.load.rows, number, x.cpu(), experts.cpu()).to(x)
        else:
            picks = x.repeat_interleave(mixture.top_k, 0)
            outputs = self._run_held(number, picks, experts.flatten()).unflatten(0, experts.shape)
        return (shares[..., None] * outputs).sum(1)


def _convolve_block(convolve: op.ConvolveBlock, weight: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    sides, taps, channels = weight.shape
    by_group = offsets.unflatten(1, (sides, taps, -1))[:, convolve.side]
    kernels: Tensor = weight[convolve.side] + by_group.repeat_interleave(channels // by_group.shape[2], 2)
    earlier = [torch.nn.functional.pad(x, (0, 0, tap, 0))[: len(x)] for tap in range(taps)]
    return (kernels * torch.stack(earlier, 1)).sum(1)
