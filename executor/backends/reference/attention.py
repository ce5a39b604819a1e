"""Holds the paged KV caches, and attends for one request at a time."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from executor.backends.base import Pools
from executor.models.description import Description
from executor.models.operations import Attend, Rope
from executor.models.weights import Weight
from phases.contract.reports import AttentionSettings


class Attended(NamedTuple):
    """This is what one call of `_attention` really worked with."""

    queries: int
    keys: int
    settings: AttentionSettings


class Caches:
    def __init__(
        self, description: Description, weights: Mapping[Weight, Tensor], pools: Pools, device: torch.device
    ) -> None:
        self._weights, self._groups, self._caches = weights, list[int | None](), list[Tensor]()
        for cache in description.caches:
            slots = pools.pages_for(cache.settings.window) * pools.page_size
            shape = (2, slots, cache.kv_heads, cache.head_dim)
            self._caches.append(torch.empty(shape, dtype=torch.float32, device=device))
            self._groups.append(pools.group(cache.settings.window))

    def share(self, other: "Caches") -> None:
        self._caches = other._caches

    def move(self, source: Tensor, destination: Tensor, group: int | None) -> None:
        for cache, own_group in zip(self._caches, self._groups, strict=True):
            if own_group == group:
                cache[:, destination] = cache[:, source]

    def append(self, attend: Attend, slots: Tensor, positions: Tensor, x: Tensor) -> None:
        """x is [keys | values], and goes to the last of the request's `slots`."""
        keys, values = x.unflatten(1, (2, -1, attend.head_dim)).unbind(1)
        turned = _rotate(attend.rope, keys, positions)
        self._caches[attend.cache][:, slots[-len(x) :]] = torch.stack([turned, values])

    def attend(
        self, attend: Attend, slots: Tensor, visible: Tensor, positions: Tensor, x: Tensor
    ) -> tuple[Tensor, Attended]:
        """`slots` has the request's [kv_len] places in the pool, and `visible` is [rows, kv_len] bool."""
        cache, settings = self._caches[attend.cache], attend.settings
        heads = x.unflatten(1, (-1, attend.head_dim))
        if attend.writes:
            self.append(attend, slots, positions, heads[:, attend.heads :].flatten(1))
        queries = _rotate(attend.rope, heads[:, : attend.heads], positions)
        sinks = self._weights[attend.sinks] if attend.sinks else None
        used = AttentionSettings(settings.scale, settings.window, settings.soft_cap, settings.causal)
        return _attention(queries, cache, slots, visible, sinks, used)


def _rotate(rope: Rope | None, heads: Tensor, positions: Tensor) -> Tensor:
    if rope is None:
        return heads
    half = len(rope.frequencies)
    angles = (positions[:, None] * heads.new_tensor(rope.frequencies))[:, None]  # [rows, 1, half]
    first, second, rest = heads.tensor_split([half, 2 * half], -1)
    cos, sin = angles.cos() * rope.factor, angles.sin() * rope.factor
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _attention(
    queries: Tensor,
    cache: Tensor,
    slots: Tensor,
    visible: Tensor,
    sinks: Tensor | None,
    settings: AttentionSettings,
) -> tuple[Tensor, Attended]:
    """`queries` is [rows, heads, head_dim], and `cache` is [keys and values, slots, kv heads, head_dim]."""
    later = torch.zeros_like(visible) if settings.causal else ~visible
    if settings.window is not None:
        key_positions = visible.cumsum(1)  # [rows, kv_len]
        visible = visible & (key_positions[:, -1:] - key_positions < settings.window)
    visible = visible | later
    seen = visible.any(0)  # The other slots may lie in pages that were freed.
    keys, values = cache[:, slots[seen]].repeat_interleave(queries.shape[1] // cache.shape[2], 2)
    scores = torch.einsum("rhd,khd->hrk", queries, keys) * settings.scale
    if cap := settings.soft_cap:
        scores = cap * (scores / cap).tanh()
    scores = scores.masked_fill(~visible[:, seen], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(queries), 1)], -1)
    outputs = torch.einsum("hrk,khd->rhd", scores.softmax(-1)[..., : len(keys)], values).flatten(1)
    return outputs, Attended(len(queries), len(slots), settings)
