"""Builds a forward's report from what its layers say, so that a mistake in a single layer still shows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from phases.contract.reports import Attention, AttentionSettings


class LayerAttention(NamedTuple):
    """This is the attention of one layer, as it was planned or as it ran."""

    rows: tuple[int, ...]
    kv_lens: tuple[int, ...]
    settings: AttentionSettings


def merge_layers(layers: Iterable[tuple[LayerAttention, LayerAttention]]) -> tuple[Attention, Attention]:
    """Turns a (planned, ran) pair for each layer into one for the forward.

    Equal pairs count as one group. The lengths are those of the first layer that departed from its plan, if
    any did, so the two results are equal only when every pair is.
    """
    groups = sorted(dict.fromkeys(layers), key=lambda pair: pair[0] == pair[1])
    return _merge([planned for planned, _ in groups]), _merge([ran for _, ran in groups])


def _merge(groups: Sequence[LayerAttention]) -> Attention:
    if not groups:  # The model has no attention layer.
        return Attention((), (), ())
    return Attention(groups[0].rows, groups[0].kv_lens, tuple(group.settings for group in groups))
