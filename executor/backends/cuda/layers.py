"""Interprets a description with FlashInfer's kernels. It never reads the device, so it can be captured."""

import itertools
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, assert_never

import attrs
import torch
from torch import Tensor

from executor.backends.base import Outputs, Pools
from executor.backends.cuda import invariant
from executor.backends.cuda.caches import AttentionGroup, Caches
from executor.backends.cuda.convolution import convolve_block
from executor.backends.cuda.gpu import Gpu
from executor.backends.cuda.in_place import KeptForm, overwrite
from executor.backends.cuda.kernels import DTYPE
from executor.backends.cuda.linear_kernels import QuantizedLinear
from executor.backends.cuda.mixture import MixtureLayer
from executor.backends.cuda.spans import Branches, Spans
from executor.backends.cuda.states import States
from executor.backends.kernel_table import BATCH_INVARIANT, Choice
from executor.backends.reference.activations import activate
from executor.models import operations as op
from executor.models.description import Description
from executor.models.weights import Stored, Weight, WeightSource, as_floats
from executor.ranks.group import Group
from phases.contract.kernels import GATE_UP
from phases.contract.reports import AttentionSettings

WORKSPACE_BYTES = 256 << 20  # This holds the partial results of split KV for `graphs.MAX_ROWS` rows.


@attrs.frozen(eq=False)
class Inputs:
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows] int32. Rope turns by these.
    offsets: Tensor  # [rows] int32. Each row has this place among its request's.
    # Each window has [rows] int32. A row's KV goes to this place in the window's pool.
    slots: Mapping[int | None, Tensor]
    logit_rows: Tensor | None  # These rows get logits; None stands for all.
    wrappers: Mapping[AttentionGroup, Any]  # They are planned for this batch.
    state_rows: Spans | Branches | None  # Only a recurrent model has these.
    is_padded: bool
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
    is_invariant = False  # A row's bits do not depend on the other rows.

    def __init__(
        self,
        description: Description,
        weights: WeightSource,
        gpu: Gpu,
        mixtures: Sequence[MixtureLayer],
        kept: Mapping[Weight, type[QuantizedLinear[Any]]],
        target: "Layers | None",
        ranks: Group | None,
    ) -> None:
        """`kept` has a kernel for each matrix that may stay quantised."""
        import flashinfer

        self.description, self.gpu, self.flashinfer = description, gpu, flashinfer
        self.workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=gpu.device)
        self._mixtures, self._target, self._ranks = mixtures, target, ranks
        self._fused: dict[tuple[Weight, ...], Tensor] = {}
        self.quantized: dict[tuple[Weight, ...], QuantizedLinear[Any]] = {}
        self._kept: dict[tuple[Weight, ...], KeptForm] = {}  # It says what each of those was made from.
        # A fused matrix is cut into runs of parts that are all quantised, or all floats.
        self._runs: dict[tuple[Weight, ...], list[tuple[Weight, ...]]] = {}
        self._exact: dict[Weight, Tensor] = {
            weight: target._exact[description.borrowed[weight]]
            if target and weight in description.borrowed
            else as_floats(weights.read(weight)).to(gpu.device, torch.float32, copy=True)
            for operation in description.operations
            for weight in _in_float32(operation)
        }
        groups = (group for operation in description.operations for group in op.weight_groups(operation))
        for group in dict.fromkeys(group for group in groups if group[0] not in self._exact):
            if target and group[0] in description.borrowed:
                self._runs[group] = list(self._borrow(group, target))
            else:
                self._runs[group] = list(self._load(group, weights, kept))

    def _borrow(self, group: tuple[Weight, ...], target: "Layers") -> Iterator[tuple[Weight, ...]]:
        own = {self.description.borrowed[weight]: weight for weight in group}
        for theirs in target._runs[tuple(own)]:
            run = tuple(own[weight] for weight in theirs)
            if theirs in target.quantized:
                self.quantized[run] = target.quantized[theirs]
            else:
                self._fused[run] = target._fused[theirs]
            yield run

    def lend_experts(self, mixture: op.Mixture, *choices: Choice) -> MixtureLayer | None:
        """Gives the layer that holds these experts, with the first choice of kernels that can read them."""
        layer = dict(zip(self.description.mixtures, self._mixtures, strict=True))[mixture]
        return next(filter(None, map(layer.with_kernels, choices)), None)

    def _load(
        self,
        group: tuple[Weight, ...],
        source: WeightSource,
        kept: Mapping[Weight, type[QuantizedLinear[Any]]],
    ) -> Iterator[tuple[Weight, ...]]:
        stored = {weight: source.read(weight) for weight in group}
        takers = {w: kept[w] for w in group if w in kept and kept[w].takes(stored[w])}
        for kernel, members in itertools.groupby(group, takers.get):
            run = tuple(members)
            if kernel:
                self.quantized[run] = kernel([stored[weight].to(self.gpu.device) for weight in run])
                self._kept[run] = KeptForm({weight: stored[weight] for weight in run}, kernel.takes)
            else:
                self._fused[run] = self._widen([stored[weight] for weight in run])
            yield run

    def check_update(self, weights: Set[Weight], source: WeightSource) -> None:
        for form in (*self._kept.values(), *(layer.kept for layer in self._mixtures)):
            if form:
                form.check(weights, source)

    def update(self, weights: Set[Weight], source: WeightSource) -> None:
        """Graphs hold addresses, so every tensor is written where it lies."""
        for group, fused in (*self._fused.items(), *(((w,), own) for w, own in self._exact.items())):
            for weight, place in zip(group, fused.split([w.shape[0] for w in group]), strict=True):
                if weight in weights:
                    place.copy_(as_floats(source.read(weight).to(self.gpu.device)))
        for run, kernel in self.quantized.items():
            if not weights.isdisjoint(run):
                overwrite(kernel, type(kernel)([source.read(weight).to(self.gpu.device) for weight in run]))
        for mixture in self._mixtures:
            mixture.update(weights, source)

    def allocate(self, pools: Pools) -> None:
        self.pools = pools
        self.caches: Caches = Caches(self.description, pools, self.gpu.device)
        if self._target and self.description.reads_target_kv:
            self.caches.share(self._target.caches)
        self.states = States(self.description, self._exact, pools, self.gpu)

    def serve(self, phase: str, capacity: int) -> None:
        """Runs the mixtures alone, with no rows of this rank's."""
        nothing = torch.empty(0, self.description.hidden_size, dtype=DTYPE, device=self.gpu.device)
        for mixture, layer in zip(self.description.mixtures, self._mixtures, strict=True):
            layer.forward(nothing, nothing, self._fused[mixture.router,], self._exact, phase, capacity)

    def forward(self, inputs: Inputs, launches: Launches) -> Outputs:
        """Many kernels work in place, so x never shares memory with a buffer or a tap."""
        only_request = torch.zeros_like(inputs.positions)
        operations, mixtures, taps = self.description.operations, iter(self._mixtures), []
        buffers: dict[int, Tensor] = {}
        for operation in self.description.operations_at(inputs.level):
            match operation:
                case op.Embed(table):
                    x = self._fused[table,].index_select(0, inputs.tokens)
                    buffers[op.RESIDUAL] = torch.zeros_like(x)
                case op.AddNorm(weight, eps):
                    add_norm = invariant.add_norm if self.is_invariant else self.flashinfer.fused_add_rmsnorm
                    add_norm(x, buffers[op.RESIDUAL], self._fused[weight,], eps)
                case op.Norm(weight, eps):
                    x = self._norm(x, weight, eps)
                case op.HeadNorm():
                    self._norm_heads(operation, x)
                case op.Bias(group):
                    x.add_(self._fused[group])
                case op.Scale(factor):
                    x.mul_(factor)
                case op.ScaleStream(weight):
                    x.mul_(self._exact[weight])
                    buffers[op.RESIDUAL].mul_(self._exact[weight])
                case op.Save(buffer):
                    buffers[buffer] = x.clone()
                case op.Restore(buffer, columns):
                    runs = [buffers[buffer][:, run.start : run.stop] for run in columns]
                    x = torch.cat(runs, 1) if runs else buffers[buffer].clone()
                case op.Split(buffer, width):
                    x, buffers[buffer] = x[:, :-width].contiguous(), x[:, -width:]
                case op.Add(buffer):
                    x.add_(buffers[buffer])
                case op.Multiply(buffer, activation):
                    x.mul_(activate(activation, buffers[buffer]))
                case op.Convolve() | op.DeltaRule():
                    assert inputs.state_rows is not None
                    x = self.states.forward(operation, inputs.state_rows, x, inputs.is_padded)
                case op.Linear(group):
                    is_head = operation is operations[-1]
                    products = [self._multiply(x, run, is_head, launches) for run in self._runs[group]]
                    x = products[0] if len(products) == 1 else torch.cat(products, 1)
                case op.Attend():
                    x = self._attend(operation, x, inputs, only_request, launches)
                case op.Append(layer):
                    slots = inputs.slots[layer.settings.window]
                    self.caches.append_alone(layer, x, inputs.positions, slots, only_request)
                case op.StartBlock():
                    pass
                case op.ConvolveBlock(weight, side, buffer):
                    x = convolve_block(self._fused[weight,], side, buffers[buffer], x, inputs.offsets)
                case op.SiluGate():
                    x = self.flashinfer.silu_and_mul(x)
                case op.GeluGate():
                    x = self.flashinfer.gelu_tanh_and_mul(x)
                case op.Mixture(router, router_input=buffer):
                    routed = x if buffer is None else buffers[buffer]
                    x, kernel = next(mixtures).forward(
                        x, routed, self._fused[router,], self._exact, inputs.phase, inputs.capacity
                    )
                    launches.kernels[kernel] = None
                    if self.description.is_divided:  # Each rank has summed its own experts.
                        x = self._combine(op.AllReduce(), x)
                case op.AllGather() | op.AllReduce():
                    x = self._combine(operation, x)
                case op.KeepLogitRows():
                    if (rows := inputs.logit_rows) is not None:
                        x = x.index_select(0, rows)
                        buffers = {number: own.index_select(0, rows) for number, own in buffers.items()}
                case op.Tap(buffer):
                    taps.append((x if buffer is None else buffers[buffer]).clone())
                case op.TakeStates():
                    assert inputs.states is not None
                    x = inputs.states.clone() if inputs.level else self._project(operation, inputs.states)
                    buffers[op.RESIDUAL] = torch.zeros_like(x)
                case op.JoinEmbedding(table, norm, eps, scale):
                    embedded = self._fused[table,].index_select(0, inputs.tokens)
                    x = torch.cat([self._norm(embedded, norm, eps) if norm else embedded.mul_(scale), x], 1)
                case _:
                    assert_never(operation)
        if cap := self.description.logit_cap:
            x.div_(cap).tanh_().mul_(cap)
        return Outputs(x, torch.cat(taps, 1) if taps else None)

    def _combine(self, collective: op.AllGather | op.AllReduce, x: Tensor) -> Tensor:
        assert self._ranks is not None
        if isinstance(collective, op.AllGather):
            return torch.cat(list(self._ranks.stacked(x)), 1)
        self._ranks.all_reduce(x := x.contiguous())
        return x

    def _multiply(self, x: Tensor, run: tuple[Weight, ...], is_head: bool, launches: Launches) -> Tensor:
        if run in self.quantized:
            launches.kernels[self.quantized[run].name, GATE_UP] = None
            return self.quantized[run].multiply(x)
        if self.is_invariant:
            launches.kernels[BATCH_INVARIANT, GATE_UP] = None
            return invariant.multiply(x, self._fused[run], to_float=is_head)
        multiply = self.gpu.matmul_to_float if is_head else torch.mm
        return multiply(x, self._fused[run].T)

    def _norm(self, x: Tensor, weight: Weight | None, eps: float) -> Tensor:
        if self.is_invariant:
            return invariant.norm(x, self._fused[weight,] if weight else None, eps)
        return torch.nn.functional.rms_norm(x, x.shape[-1:], self._fused[weight,] if weight else None, eps)

    def _norm_heads(self, norm: op.HeadNorm, x: Tensor) -> None:
        for count, weight in norm.runs:
            run, x = x.tensor_split([count * norm.head_dim], 1)
            heads = run.unflatten(1, (count, -1))
            heads.copy_(self._norm(heads, weight, norm.eps))

    def _project(self, take: op.TakeStates, features: Tensor) -> Tensor:
        if take.projection is None:
            return features.clone()
        if take.norms:
            parts = zip(features.chunk(len(take.norms), 1), take.norms, strict=True)
            features = torch.cat([self._norm(part, norm, take.eps) for part, norm in parts], 1)
        return torch.mm(features, self._fused[take.projection,].T)

    def _attend(
        self, attend: op.Attend, x: Tensor, inputs: Inputs, only_request: Tensor, launches: Launches
    ) -> Tensor:
        slots, wrapper = inputs.slots[attend.settings.window], inputs.wrappers[AttentionGroup.of(attend)]
        queries = self.caches.append(attend, x, inputs.positions, slots, only_request)
        launches.attentions[wrapper, attend.settings] = None
        return self.caches.attend(
            attend, wrapper, queries, self._exact[attend.sinks] if attend.sinks else None
        )

    def _widen(self, parts: Sequence[Stored]) -> Tensor:
        rows = [part.shape[0] for part in parts]
        fused = torch.empty(sum(rows), *parts[0].shape[1:], dtype=DTYPE, device=self.gpu.device)
        for part, place in zip(parts, fused.split(rows), strict=True):
            place.copy_(as_floats(part.to(self.gpu.device)))
        return fused


def _in_float32(operation: op.Operation) -> list[Weight]:
    """Lists the small weights that go into exponents, states or the routing, where rounding would tell."""
    if not isinstance(operation, op.Attend | op.Recurrence | op.Mixture | op.ScaleStream):
        return []
    router = operation.router if isinstance(operation, op.Mixture) else None
    return [weight for (weight,) in op.weight_groups(operation) if weight != router]
