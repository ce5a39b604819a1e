"""Routes each forward to the eager runner or to a graph runner, and reports what that launched."""

import operator
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.base import Contents, Model, Outputs, Pools
from executor.backends.batch import Batch
from executor.backends.cuda.eager_runner import EagerRunner
from executor.backends.cuda.graph_runner import GraphKey, GraphRunner
from executor.backends.cuda.graphs import Graphs
from executor.backends.cuda.layers import Launches, Layers
from executor.backends.cuda.spans import freezes
from executor.backends.kernel_table import Choice, entry_named
from executor.backends.reporting import LayerAttention, merge_layers
from executor.models.weights import Weight, WeightSource
from phases.contract.buckets import Bucket
from phases.contract.kernels import GATE_UP
from phases.contract.reports import Forward
from phases.machine.rows import Phase

Runner = EagerRunner | GraphRunner

# Without experts or quantised kernels there is only `torch.mm`. FlashInfer's activations take the gate first.
_DENSE_KERNEL = "cublas", GATE_UP


class CudaModel(Model[Runner]):
    def __init__(self, layers: Layers, kernels: Choice, graphs: Graphs) -> None:
        super().__init__(layers.description, kernels)
        self._layers, self._graphs = layers, graphs

    @property
    def layers(self) -> Layers:
        return self._layers

    def _allocate(self, pools: Pools) -> None:
        self._layers.allocate(pools)
        self._eager_runner = EagerRunner(self._layers, self._graphs)
        self._graph_runners: dict[GraphKey, GraphRunner] = {}

    def move(self, source: Tensor, destination: Tensor, group: int | None = None) -> None:
        self._layers.caches.move(source, destination, group)

    def commit(self, slots: Sequence[int], paths: Tensor, lengths: Tensor) -> None:
        self._layers.states.commit(slots, paths, lengths)

    def copy_states(self, source: Sequence[int], destination: Sequence[int]) -> None:
        self._layers.states.copy(source, destination)

    def check_update(self, weights: Sequence[Weight], source: WeightSource) -> None:
        self._layers.check_update(set(weights), source)

    def update(self, weights: Sequence[Weight], source: WeightSource) -> None:
        self._layers.update(set(weights), source)

    def serve(self, batch: Batch) -> None:
        if isinstance(runner := self._runner(batch), EagerRunner):
            self._layers.serve(batch.phase, batch.load.rows)
        else:  # NCCL needs every rank to replay the same graph, so this one runs it on filler alone.
            no_tokens = torch.empty(0, dtype=torch.int64, device=self._layers.gpu.device)
            runner.plan(batch)
            runner.run(Contents(no_tokens, None, None, None))

    def _plan(self, batch: Batch) -> Runner:
        runner = self._runner(batch)
        runner.plan(batch)
        return runner

    def _run(self, batch: Batch, runner: Runner, contents: Contents) -> tuple[Outputs, Forward]:
        uses, states = batch.state_uses() if self.description.recurrences else [], self._layers.states
        states.empty([use.slot for use in uses if use.start == 0])
        outputs, launches = runner.run(contents)
        plans, padded = {own.wrapper: own.planned for own in runner.attentions}, runner.pad(batch)
        planned, ran = merge_layers(
            (plans[wrapper], LayerAttention(padded.rows, padded.kv_lens, settings))
            for wrapper, settings in launches.attentions
        )
        kernel, layout = self._kernel_to_report(batch.phase, launches)
        filler_rows = sum(padded.rows) - sum(batch.rows)
        return outputs, Forward(
            kernel, planned, ran, filler_rows, runner.filler_pages, layout, states.count(uses)
        )

    def _kernel_to_report(self, phase: str, launches: Launches) -> tuple[str, str]:
        """A report names one kernel, but the layers that a checkpoint leaves as floats run another.

        A kernel that does not serve the phase is never passed over. Otherwise the model's own one is named.
        """
        for name, layout in launches.kernels:
            if not entry_named(name).kernel.serves(phase, layout):
                return name, layout
        own = [used for used in launches.kernels if used[0] == self.kernels[phase].name]
        return next(iter(own or launches.kernels), _DENSE_KERNEL)

    def _runner(self, batch: Batch) -> Runner:
        """With `batch.padding`, nothing here depends on the rank's own rows, so all ranks choose alike."""
        buckets, load = self._graphs.buckets, batch.load
        if block := self.description.block:  # Its draft has the block's width, whatever the shape.
            buckets = attrs.evolve(buckets, widths={**buckets.widths, Phase.DRAFT: (block.rows,)})
        bucket, columns = buckets.fit(batch.phase, load), 0
        if batch.tree_starts is not None:
            # Only a graph-mode wrapper takes a mask without a wait, so a tree is padded even with no graph.
            bucket = bucket or Bucket(_round_up(load.requests), _round_up(load.width))
            tree_lens = map(operator.sub, batch.kv_lens, batch.tree_starts)
            columns = _round_up(max(load.width, *buckets.widths.get(Phase.VERIFY, ()), *tree_lens))
        elif bucket is None or any(kv_len < bucket.width for kv_len in batch.kv_lens):
            # A causal row needs a key of its own.
            return self._eager_runner
        # A rank with no rows freezes no state, but must take the graph that the others take.
        is_frozen = freezes(batch) if batch.rows else batch.phase == Phase.VERIFY
        key = GraphKey(
            batch.phase, batch.level, bucket, columns, is_frozen and bool(self.description.recurrences)
        )
        if key not in self._graph_runners:
            self._graph_runners[key] = GraphRunner(self._layers, self._graphs, key)
        return self._graph_runners[key]


def _round_up(count: int) -> int:
    """Rounds up to a power of two, so that there are few runners."""
    return 1 << (count - 1).bit_length()
