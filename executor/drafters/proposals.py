"""What a drafter returns is checked, and put into the planned buffers."""

from collections.abc import Sequence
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


def checked_drafts(drafts: Drafts, plan: DraftPlan, backend: Backend, drafter: Drafter) -> Drafts:
    """Return the same drafts with every field filled in, and with tensors in the planned shapes."""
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

    highest = [plan.vocab_size - 1] * plan.budget
    tokens = _buffer("draft_tokens", drafts.tokens, plan, backend, counts, 0, highest).clamp(0, highest[0])
    parents = None
    if drafts.parents is not None:
        given = _buffer("parents", drafts.parents, plan, backend, counts, ROOT, range(ROOT, plan.budget - 1))
        parents = given.clamp(min=ROOT).minimum(torch.arange(ROOT, plan.budget - 1, device=backend.device))

    cached = [whole_number("cached", nodes, 0) for nodes in _each(drafts.cached, 0, plan)]
    expected = [
        None if nodes is None else real_number("expected", nodes, 0, MAX_DRAFT_TOKENS)
        for nodes in _each(drafts.expected, None, plan)
    ]
    return Drafts(
        tokens, parents, counts, cached, expected, _each(drafts.sources, drafter.name, plan), drafts.forwards
    )


def to_proposal(drafts: Drafts, given: Drafts, plan: DraftPlan) -> Proposal:
    """The checked `drafts` are the handle. Traces get the parents too, if the drafter gave them as lists."""

    def by_request(values: Sequence[T] | None) -> dict[int, T]:
        return dict(zip((entry.request for entry in plan.entries), values or (), strict=True))

    counts, parents = by_request(drafts.counts), {}
    if not isinstance(given.tokens, Tensor) and not isinstance(given.parents, Tensor):
        listed = by_request(_each(given.parents, range(ROOT, plan.budget), plan))
        parents = {request: tuple(map(int, listed[request][:nodes])) for request, nodes in counts.items()}
    expected = {request: nodes for request, nodes in by_request(drafts.expected).items() if nodes is not None}
    return Proposal(counts, drafts, by_request(drafts.cached), expected, by_request(drafts.sources), parents)


def _each(values: Sequence[T] | None, default: T, plan: DraftPlan) -> Sequence[T]:
    return [default] * plan.batch if values is None else values


def _rows(values: Sequence[Sequence[int]], plan: DraftPlan) -> Sequence[Sequence[int]]:
    if not isinstance(values, Sequence) or len(values) != plan.batch:
        raise InvalidInputError(f"expected a draft for each of {plan.batch} request(s), not {values!r:.60}")
    return values


def _buffer(
    name: str,
    values: Sequence[Sequence[int]] | Tensor,
    plan: DraftPlan,
    backend: Backend,
    counts: Sequence[int],
    lowest: int,
    highest: Sequence[int],
) -> Tensor:
    shape = plan.buffer_shapes[name]
    if isinstance(values, Tensor):
        if values.shape != shape or values.dtype != torch.int64:
            raise InvalidInputError(f"{name} must be int64 {shape}, not {values.dtype} {tuple(values.shape)}")
        return values.to(backend.device)
    padded = []
    for row, count in zip(_rows(values, plan), counts, strict=True):
        if len(row) < count:
            raise InvalidInputError(f"{name} has {len(row)} values for {count} nodes")
        checked = [whole_number(f"{name}[{node}]", row[node], lowest, highest[node]) for node in range(count)]
        padded.append(checked + [lowest] * (shape[1] - count))
    return backend.upload(padded)
