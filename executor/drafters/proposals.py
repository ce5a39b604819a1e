"""Checks what a drafter returned, and puts it into the planned buffers."""

from collections.abc import Mapping, Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.drafters.base import Drafter, Drafts
from phases.errors import InvalidInputError
from phases.host.shapes import MAX_DRAFT_TOKENS, ROOT
from phases.host.validation import real_number, whole_number
from phases.plans import DraftPlan, Proposal


@attrs.frozen(eq=False)
class Proposed:
    """What lies behind a proposal's handle."""

    rows: Mapping[int, int]  # By request.
    tokens: Tensor  # [batch, budget]
    parents: Tensor  # [batch, budget]
    may_branch: bool


def to_proposal(drafts: Drafts, plan: DraftPlan, backend: Backend, drafter: Drafter) -> Proposal:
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
    parents = torch.arange(ROOT, plan.budget - 1, device=backend.device).expand_as(tokens)
    if drafts.parents is not None:
        given = _buffer("parents", drafts.parents, plan, backend, counts, ROOT, range(ROOT, plan.budget - 1))
        parents = given.clamp(min=ROOT).minimum(parents)

    requests = [entry.request for entry in plan.entries]
    cached = [0] * plan.batch if drafts.cached is None else drafts.cached
    rows = {request: row for row, request in enumerate(requests)}
    on_host = not isinstance(drafts.tokens, Tensor) and not isinstance(drafts.parents, Tensor)
    listed = [range(ROOT, plan.budget)] * plan.batch if drafts.parents is None else drafts.parents
    known = zip(requests, listed, counts, strict=True) if on_host else ()
    return Proposal(
        counts=dict(zip(requests, counts, strict=True)),
        handle=Proposed(rows, tokens, parents, may_branch=drafts.parents is not None),
        cached={r: whole_number("cached", nodes, 0) for r, nodes in zip(requests, cached, strict=True)},
        expected={
            request: real_number("expected", nodes, 0, MAX_DRAFT_TOKENS)
            for request, nodes in zip(requests, drafts.expected or (), strict=False)
            if nodes is not None
        },
        parents={request: tuple(map(int, own[:count])) for request, own, count in known},
        sources=dict(zip(requests, drafts.sources or [drafter.name] * plan.batch, strict=True)),
    )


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
