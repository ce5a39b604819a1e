"""What a drafter returns is checked, and put into the planned buffers."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.drafters.base import Drafter, Drafts
from phases.errors import InvalidInputError
from phases.host.shapes import MAX_DRAFT_TOKENS, ROOT
from phases.host.validation import real_number, whole_number
from phases.plans import DraftPlan, Proposal

T = TypeVar("T")
Values = Sequence[Sequence[int]] | Tensor


def checked_drafts(drafts: Drafts, plan: DraftPlan, backend: Backend, drafter: Drafter) -> Drafts:
    """Return the same drafts with every field filled in. Lists are cut to their counts, and stay lists."""
    if not isinstance(drafts, Drafts):
        raise InvalidInputError(f"propose must return Drafts, not {type(drafts).__name__}")
    if drafts.parents is not None and not drafter.capabilities.supports_trees:
        raise InvalidInputError("a drafter that gives parents must declare supports_trees")
    counts = [entry.rows for entry in plan.entries]
    if drafts.counts is not None:
        counts = [
            min(whole_number("a count", n, 0), most) for n, most in zip(drafts.counts, counts, strict=True)
        ]
    if not isinstance(drafts.tokens, Tensor):
        counts = [min(len(row), count) for row, count in zip(_rows(drafts.tokens, plan), counts, strict=True)]

    tokens: Values
    if isinstance(drafts.tokens, Tensor):
        tokens = _tensor("draft_tokens", drafts.tokens, plan, backend).clamp(0, plan.vocab_size - 1)
    else:
        tokens = _lists("draft_tokens", drafts.tokens, plan, counts, 0, [plan.vocab_size - 1] * plan.budget)
    parents: Values | None = None
    if isinstance(drafts.parents, Tensor):
        highest = torch.arange(ROOT, plan.budget - 1, device=backend.device)
        parents = _tensor("parents", drafts.parents, plan, backend).clamp(min=ROOT).minimum(highest)
    elif drafts.parents is not None:
        parents = _lists("parents", drafts.parents, plan, counts, ROOT, range(ROOT, plan.budget - 1))

    cached = [whole_number("cached", nodes, 0) for nodes in _each(drafts.cached, 0, plan)]
    expected = [
        None if nodes is None else real_number("expected", nodes, 0, MAX_DRAFT_TOKENS)
        for nodes in _each(drafts.expected, None, plan)
    ]
    sources, free = _each(drafts.sources, drafter.name, plan), _each(drafts.free, False, plan)
    return Drafts(tokens, parents, counts, cached, expected, sources, drafts.forwards, free)


def to_buffer(values: Values, filler: int, plan: DraftPlan, backend: Backend) -> Tensor:
    """Return checked tokens or parents as [batch, budget], on the device."""
    if isinstance(values, Tensor):
        return values
    return backend.upload([[*row, *[filler] * (plan.budget - len(row))] for row in values])


def to_proposal(drafts: Drafts, tokens: Tensor, parents: Tensor | None, plan: DraftPlan) -> Proposal:
    """The buffers go behind the handle. Traces get the parents too, if the checked `drafts` are lists."""
    requests = [entry.request for entry in plan.entries]

    def by_request(values: Iterable[T] | None) -> dict[int, T]:
        return dict(zip(requests, values or (), strict=True))

    counts, listed = by_request(drafts.counts), {}
    if not isinstance(drafts.tokens, Tensor) and not isinstance(drafts.parents, Tensor):
        listed = by_request(map(tuple, drafts.parents or map(chain_parents, counts.values())))
    expected = {request: nodes for request, nodes in by_request(drafts.expected).items() if nodes is not None}
    handle, cached, sources = Drafts(tokens, parents), by_request(drafts.cached), by_request(drafts.sources)
    free = frozenset(request for request, is_free in by_request(drafts.free).items() if is_free)
    return Proposal(counts, handle, cached, expected, sources, listed, free)


def chain_parents(nodes: int) -> list[int]:
    return list(range(ROOT, nodes - 1))


def _each(values: Sequence[T] | None, default: T, plan: DraftPlan) -> Sequence[T]:
    return [default] * plan.batch if values is None else values


def _rows(values: Sequence[Sequence[int]], plan: DraftPlan) -> Sequence[Sequence[int]]:
    if not isinstance(values, Sequence) or len(values) != plan.batch:
        raise InvalidInputError(f"expected a draft for each of {plan.batch} request(s), not {values!r:.60}")
    return values


def _tensor(name: str, values: Tensor, plan: DraftPlan, backend: Backend) -> Tensor:
    if values.shape != (shape := plan.buffer_shapes[name]) or values.dtype != torch.int64:
        raise InvalidInputError(f"{name} must be int64 {shape}, not {values.dtype} {tuple(values.shape)}")
    return values.to(backend.device)


def _lists(
    name: str,
    values: Sequence[Sequence[int]],
    plan: DraftPlan,
    counts: Sequence[int],
    lowest: int,
    highest: Sequence[int],
) -> list[list[int]]:
    checked = []
    for row, count in zip(_rows(values, plan), counts, strict=True):
        if len(row) < count:
            raise InvalidInputError(f"{name} has {len(row)} values for {count} nodes")
        checked.append([whole_number(f"{name}[{n}]", row[n], lowest, highest[n]) for n in range(count)])
    return checked
