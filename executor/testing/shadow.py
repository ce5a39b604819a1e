"""Every forward of an engine runs on a second back end too, which shows how far the logits differ."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from executor.backends.base import Backend, Contents, Model, Outputs, Pools
from executor.backends.batch import Batch
from executor.backends.gumbel import Draws
from executor.backends.kernel_table import MODEL_PHASES, Choice
from executor.models.description import Description
from executor.models.weights import Weight, WeightSource
from executor.ranks.peers import Peers
from phases.contract.buckets import Buckets
from phases.contract.reports import Forward
from phases.host.shapes import DraftShape


class ShadowedBackend(Backend):
    """The engine sees `primary` alone. Both back ends must be on one device."""

    name = "shadowed"
    kv_dtype = torch.float32

    def __init__(self, primary: Backend, oracle: Backend) -> None:
        self.primary, self.oracle, self.device = primary, oracle, primary.device
        self.supports_mixed, self.fused_sampler = primary.supports_mixed, primary.fused_sampler
        # Each phase has its worst |row - oracle's| / |oracle's| of logits and features. A NaN counts as inf.
        self.errors: dict[str, float] = {}

    def prepare(self, descriptions: Sequence[Description]) -> None:
        self.primary.prepare(descriptions)
        self.oracle.prepare(descriptions)

    def weight_bytes(self, description: Description, quantize: str | None) -> int:
        return self.primary.weight_bytes(description, None) + self.oracle.weight_bytes(description, None)

    def free_bytes(self) -> int:
        return self.primary.free_bytes()

    def connect(self, peers: Peers) -> None:
        self.primary.connect(peers)
        self.oracle.connect(peers)

    def choose_kernels(
        self,
        description: Description,
        phases: Sequence[str] = MODEL_PHASES,
        allowed: Collection[str] | None = None,
    ) -> Choice:
        return self.primary.choose_kernels(description, phases, allowed)

    def _load(
        self,
        description: Description,
        weights: WeightSource,
        quantize: str | None,
        kernels: Choice,
        target: Any,
    ) -> Model[None]:
        primary, oracle = target._models if target else (None, None)
        models = (
            self.primary.load(description, weights, kernels=kernels, target=primary),
            self.oracle.load(description, weights, target=oracle),
        )
        return _ShadowedModel(*models, self.errors)

    @property
    def buckets(self) -> Buckets:
        return self.primary.buckets

    @contextlib.contextmanager
    def warming_up(
        self, shape: DraftShape | None, max_batch: int, narrower: Sequence[DraftShape] = ()
    ) -> Iterator[Sequence[int]]:
        with self.primary.warming_up(shape, max_batch, narrower) as batch_sizes:
            yield batch_sizes
        self.errors.clear()

    def choose(self, logits: Tensor, draws: Draws | None, count: int) -> Tensor:
        return self.primary.choose(logits, draws, count)

    def log_normalizers(self, logits: Tensor) -> Tensor:
        return self.primary.log_normalizers(logits)

    def finite_rows(self, logits: Tensor) -> Tensor:
        return self.primary.finite_rows(logits)

    def upload(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        return self.primary.upload(values, dtype)

    def download(self, *tensors: Tensor) -> Callable[[], list[Any]]:
        return self.primary.download(*tensors)

    def close(self) -> None:
        self.primary.close()
        self.oracle.close()


class _ShadowedModel(Model[None]):
    def __init__(self, primary: Model[Any], oracle: Model[Any], errors: dict[str, float]) -> None:
        super().__init__(primary.description, primary.kernels)
        self._models, self._errors = (primary, oracle), errors

    def _allocate(self, pools: Pools) -> None:
        for model in self._models:
            model._allocate(pools)

    def move(self, source: Tensor, destination: Tensor, group: int | None = None) -> None:
        for model in self._models:
            model.move(source, destination, group)

    def commit(self, slots: Sequence[int], paths: Tensor, lengths: Tensor) -> None:
        for model in self._models:
            model.commit(slots, paths, lengths)

    def copy_states(self, source: Sequence[int], destination: Sequence[int]) -> None:
        for model in self._models:
            model.copy_states(source, destination)

    def check_update(self, weights: Sequence[Weight], source: WeightSource) -> None:
        for model in self._models:
            model.check_update(weights, source)

    def update(self, weights: Sequence[Weight], source: WeightSource) -> None:
        for model in self._models:
            model.update(weights, source)

    def serve(self, batch: Batch) -> None:
        for model in self._models:
            model.serve(batch)

    def _plan(self, batch: Batch) -> None:
        for model in self._models:
            model.plan(batch)

    def _run(self, batch: Batch, metadata: None, contents: Contents) -> tuple[Outputs, Forward]:
        primary, oracle = self._models
        outputs, forward = primary.run_with_features(batch, contents)
        expected, _ = oracle.run_with_features(batch, contents)
        for ours, theirs in zip(outputs, expected, strict=True):
            if ours is not None and theirs is not None and len(theirs):
                error = ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).nan_to_num(torch.inf).max().item()
                self._errors[batch.phase] = max(error, self._errors.get(batch.phase, 0.0))
        return outputs, forward
