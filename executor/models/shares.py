"""Under tensor parallelism a rank holds a share of a weight, which it reads from the whole model's source."""

from collections.abc import Sequence

import attrs
import torch

from executor.models.named_weights import NamedWeights
from executor.models.weights import Stored, Weight, WeightSource


@attrs.frozen
class Share(Weight):
    """It has the name of the whole weight, and a shape of its own."""

    whole: Weight = attrs.field(kw_only=True)
    axis: int = attrs.field(kw_only=True)  # Only floats can be cut along any axis but the first.
    runs: tuple[range, ...] = attrs.field(kw_only=True)  # It has these indices of that axis, side by side.


def runs_of(indices: Sequence[int]) -> tuple[range, ...]:
    breaks = [place for place in range(1, len(indices)) if indices[place] != indices[place - 1] + 1]
    edges = zip([0, *breaks], [*breaks, len(indices)], strict=True)
    return tuple(range(indices[first], indices[end - 1] + 1) for first, end in edges)


def share_of(weight: Weight, indices: Sequence[int], axis: int = 0) -> Share:
    shape = (*weight.shape[:axis], len(indices), *weight.shape[axis + 1 :])
    return Share(weight.name, shape, whole=weight, axis=axis, runs=runs_of(indices))


@attrs.frozen
class Shares:
    """Files are mapped, so what a cut leaves out is never read."""

    source: WeightSource

    def read(self, weight: Weight) -> Stored:
        if not isinstance(weight, Share):
            return self.source.read(weight)
        runs = weight.runs
        span = range(min(run.start for run in runs), max(run.stop for run in runs))
        if weight.axis:
            whole = self.source.read(weight.whole)
            assert isinstance(whole, torch.Tensor)
            return torch.cat([whole.narrow(weight.axis, run.start, len(run)) for run in runs], weight.axis)
        if isinstance(self.source, NamedWeights):
            spanned = self.source.read_outputs(weight.whole, span)
        else:
            spanned = self.source.read(weight.whole)[span.start : span.stop]
        # Indexing copies, so that no view keeps the whole weight alive.
        return spanned[torch.cat([torch.arange(run.start, run.stop) for run in runs]) - span.start]
