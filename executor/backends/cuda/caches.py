"""Holds the paged KV caches, and rotates, appends and attends with FlashInfer's kernels."""

from collections import defaultdict
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from executor.backends.base import Pools
from executor.backends.batch import Batch, pool_slots
from executor.backends.cuda.kernels import DTYPE, padded_size
from executor.models.description import Description
from executor.models.operations import Attend, Rope
from phases.contract.reports import AttentionSettings


class AttentionGroup(NamedTuple):
    """The layers that agree on these share a wrapper and its plan."""

    settings: AttentionSettings
    heads: int
    kv_heads: int
    head_dim: int

    @classmethod
    def of(cls, attend: Attend) -> "AttentionGroup":
        return cls(attend.settings, attend.heads, attend.kv_heads, padded_size(attend.head_dim))


def row_slots(batch: Batch, window: int | None, page_size: int) -> list[int]:
    """Lists the place of each row's KV in a window's pool."""
    requests = zip(batch.tables(window), batch.rows, batch.kv_lens, strict=True)
    return [slot for pages, rows, end in requests for slot in pool_slots(pages, page_size, end - rows, end)]


class Caches:
    def __init__(self, description: Description, pools: Pools, device: torch.device) -> None:
        import flashinfer

        self._flashinfer = flashinfer
        self.groups = list(dict.fromkeys(map(AttentionGroup.of, description.attentions)))
        alike = defaultdict[tuple[int | None, int, int], list[int]](list)
        for cache in description.caches:
            group = pools.group(cache.settings.window)
            alike[group, cache.kv_heads, padded_size(cache.head_dim)].append(cache.cache)
        # Caches of one page group and one shape are stacked, so that moving KV takes few launches.
        self._stacks: list[tuple[int | None, Tensor]] = []
        self._caches: dict[int, tuple[Tensor, ...]] = {}
        for (group, *head_shape), numbers in alike.items():
            shape = (len(numbers), 2, pools.pages_for(group), pools.page_size, *head_shape)
            self._stacks.append((group, stack := torch.zeros(shape, dtype=DTYPE, device=device)))
            self._caches |= {number: cache.unbind() for number, cache in zip(numbers, stack, strict=True)}
        # Appending sees a pool as one request that holds every page, so a position is a place in the pool.
        pages = max([pools.pages, *pools.window_pages.values()])
        self._whole_pool = (
            torch.arange(pages, dtype=torch.int32, device=device),
            torch.tensor([0, pages], dtype=torch.int32, device=device),
            torch.tensor([pools.page_size], dtype=torch.int32, device=device),
        )
        ropes = {_padded_rope(attend) for attend in description.attentions}
        self._ropes = {rope: _rope_table(rope, pools.max_context, device) for rope in ropes if rope}

    def share(self, other: "Caches") -> None:
        self._caches = other._caches

    def move(self, source: Tensor, destination: Tensor, group: int | None) -> None:
        for own_group, stack in self._stacks:
            if own_group == group:
                slots = stack.flatten(2, 3)
                slots.index_copy_(2, destination, slots.index_select(2, source))

    def append_alone(
        self, attend: Attend, x: Tensor, positions: Tensor, slots: Tensor, zeros: Tensor
    ) -> None:
        """x has no queries. FlashInfer cannot rotate keys without any, so one head stands in."""
        with_query = torch.cat([x[:, : attend.head_dim], x], 1)
        self.append(attrs.evolve(attend, heads=1), with_query, positions, slots, zeros)

    def append(self, attend: Attend, x: Tensor, positions: Tensor, slots: Tensor, zeros: Tensor) -> Tensor:
        """Rotates in place, writes any KV to `slots`, and gives the queries. The rest are [rows] int32."""
        heads = _with_size(x.view(len(x), -1, attend.head_dim), size := padded_size(attend.head_dim))
        queries, keys_and_values = heads.tensor_split([attend.heads], 1)
        # FlashInfer cannot rotate queries without keys.
        keys, values = keys_and_values.chunk(2, 1) if attend.writes else (queries[:, :1].clone(), None)
        if rope := _padded_rope(attend):
            self._flashinfer.apply_rope_with_cos_sin_cache_inplace(
                positions, queries.flatten(1), keys.flatten(1), size, self._ropes[rope]
            )
        if attend.writes:
            cache = self._caches[attend.cache]
            self._flashinfer.append_paged_kv_cache(keys, values, zeros, slots, cache, *self._whole_pool)
        return queries

    def attend(self, attend: Attend, wrapper: Any, queries: Tensor, sinks: Tensor | None) -> Tensor:
        # Left to itself, FlashInfer would spend a kernel on zeroing its output.
        output, cache = queries.new_empty(queries.shape), self._caches[attend.cache]
        if sinks is None:
            wrapper.run(queries, cache, out=output)
        else:
            # A sink only enlarges the softmax's denominator, so the ordinary kernel can serve.
            _, log_sums = wrapper.run(queries, cache, out=output, return_lse=True, lse_base="ln")
            output.mul_((log_sums - sinks).sigmoid_()[..., None])
        return _with_size(output, attend.head_dim).flatten(1)


def _with_size(heads: Tensor, size: int) -> Tensor:
    """Pads or cuts both halves of each head alike, so that the dimensions that turn together still do."""
    if not (change := size - heads.shape[-1]):
        return heads
    return torch.nn.functional.pad(heads.unflatten(-1, (2, -1)), (0, change // 2)).flatten(-2)


def _padded_rope(attend: Attend) -> Rope | None:
    if attend.rope is None or not (padding := padded_size(attend.head_dim) - attend.head_dim):
        return attend.rope
    return Rope(attend.rope.frequencies + (0.0,) * (padding // 2), attend.rope.factor)


def _rope_table(rope: Rope, positions: int, device: torch.device) -> Tensor:
    """Gives [positions, turned dimensions]. FlashInfer leaves the dimensions beyond its width alone."""
    frequencies = torch.tensor(rope.frequencies, dtype=torch.float32, device=device)
    angles = torch.arange(positions, device=device)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], 1).mul_(rope.factor)
