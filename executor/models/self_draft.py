"""A target can draft for itself with some of its layers, on the weights that it holds anyway."""

import itertools
import re

import attrs

from executor.models import operations as op
from executor.models.checkpoint import Checkpoint
from executor.models.decoder import numbered
from phases.errors import InvalidInputError

PREFIX = "self:"
_RANGE = re.compile(r"\s*(\d{1,6})(?:-(\d{1,6}))?\s*")


@attrs.frozen
class SelfDraft:
    name: str
    layers: tuple[range, ...]

    @classmethod
    def parse(cls, text: str) -> "SelfDraft":
        matches = [_RANGE.fullmatch(part) for part in text.removeprefix(PREFIX).split(",")]
        layers = tuple(range(int(match[1]), int(match[2] or match[1]) + 1) for match in matches if match)
        in_order = all(earlier.stop <= later.start for earlier, later in itertools.pairwise(layers))
        if not (all(matches) and all(layers) and in_order):
            raise InvalidInputError(
                f"expected layers in rising order, counted from 0, such as self:0-7,20-23, not {text!r:.60}"
            )
        return cls(text, layers)

    def pair_with(self, target: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
        """Return the target as it is, and a model that has the chosen layers between its two ends."""
        whole = target.description
        if self.layers[-1].stop > whole.layers:
            raise InvalidInputError(f"{self.name:.60}: the target's layers are 0 to {whole.layers - 1}")
        if whole.is_sharded and not whole.is_divided:  # Only ranks with the same rows draft together.
            raise InvalidInputError(f"{self.name:.60} cannot draft with experts that other ranks hold")
        norms = {at: own for at, own in enumerate(whole.operations) if isinstance(own, op.AddNorm)}
        starts = [*(at for at, norm in norms.items() if norm.starts_layer), max(norms)]
        operations = list(whole.operations[: starts[0]])
        for run in self.layers:
            operations += whole.operations[starts[run.start] : starts[run.stop]]
        operations += whole.operations[starts[-1] :]

        attends = [own for own in operations if isinstance(own, op.Attend)]
        if unwritten := {own.cache for own in attends} - {own.cache for own in attends if own.writes}:
            writer = whole.operations.index(whole.caches[min(unwritten)])
            layer = sum(start <= writer for start in starts) - 1
            raise InvalidInputError(f"{self.name:.60} needs layer {layer} too, since later ones read its KV")
        cut = attrs.evolve(whole, operations=tuple(numbered(operations)))
        cut = attrs.evolve(cut, borrowed={weight: weight for weight in cut.weights})
        return target, Checkpoint(self.name, cut, target.open_weights)
