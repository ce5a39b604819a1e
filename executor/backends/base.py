"""What every back end provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from executor.backends.batch import Batch
from executor.models.description import Description, WeightSource
from executor.sampling import gumbel
from executor.sampling.gumbel import Draws
from phases.invariants import check_planned
from phases.reports import Attention, Forward

Metadata = TypeVar("Metadata")


class Model(ABC, Generic[Metadata]):
    """A description, its weights and its KV pool on one back end.

    As in FlashInfer, `plan` takes host lengths and `run` takes device contents. A plan serves one run.
    """

    kernel: ClassVar[str]

    def __init__(self, description: Description) -> None:
        self.description = description
        self._held: tuple[Attention, Metadata] | None = None

    def plan(self, batch: Batch) -> None:
        self._held = self._attention(batch), self._plan(batch)

    def run(
        self, batch: Batch, tokens: Tensor, mask: Tensor | None = None, wanted: Tensor | None = None
    ) -> tuple[Tensor, Forward]:
        """Float32 logits [wanted, vocab], which the caller owns.

        tokens: [rows] int64. mask: [rows, tree columns] bool, given with `batch.tree_starts`.
        wanted: [any number] int64 row indices, or None for every row.
        """
        held, self._held = self._held, None
        forward = self._forward(batch, held[0] if held else None)
        check_planned(batch.phase, forward)
        assert held is not None
        return self._run(held[1], tokens, mask, wanted), forward

    def _attention(self, batch: Batch) -> Attention:
        return Attention(batch.rows, batch.kv_lens, self.description.attention_groups)

    def _forward(self, batch: Batch, planned: Attention | None) -> Forward:
        return Forward(self.kernel, planned, self._attention(batch))

    @abstractmethod
    def allocate(self, pages: int, page_size: int, max_context: int) -> None:
        """Make the KV pool, pages 0 to `pages - 1`. No position will reach `max_context`."""

    @abstractmethod
    def move(self, source: Tensor, destination: Tensor) -> None:
        """Copy KV in every layer, as if all were read before any is written.

        Both are [slots] int64, as `page * page_size + offset`.
        """

    @abstractmethod
    def _plan(self, batch: Batch) -> Metadata: ...

    @abstractmethod
    def _run(
        self, metadata: Metadata, tokens: Tensor, mask: Tensor | None, wanted: Tensor | None
    ) -> Tensor: ...


class Backend(ABC):
    name: ClassVar[str]
    kv_dtype: ClassVar[torch.dtype]
    device: torch.device

    @abstractmethod
    def load(self, description: Description, weights: WeightSource) -> Model[Any]: ...

    def choose(self, logits: Tensor, draws: Draws | None, count: int) -> Tensor:
        """[rows, count] int64: each row's best tokens, best first, after noise unless `draws` is None."""
        return gumbel.choose(logits, draws, count)

    def log_normalizers(self, logits: Tensor) -> Tensor:
        """[rows] float32: what a row's logits exceed its log-probabilities by."""
        return logits.logsumexp(-1)

    def upload(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=self.device)

    def download(self, *tensors: Tensor) -> Callable[[], list[Any]]:
        """Start a copy to the host. Calling the result waits for it and gives nested lists."""
        return lambda: [tensor.tolist() for tensor in tensors]

    def close(self) -> None:  # noqa: B027 - Most back ends hold nothing beyond their models.
        """Give back threads and workspaces."""
