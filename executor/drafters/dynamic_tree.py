"""Dynamic trees grow on the device. Every count is fixed beforehand, so nothing is read back."""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from executor.drafters.base import Drafts
from executor.drafters.frontier import Expand, Frontier, level_batch
from executor.sampling.rows import Uncommitted
from executor.sampling.sampler import Sampler
from phases.contract.reports import Forward
from phases.host.shapes import ROOT
from phases.plans import DraftPlan, Order

SUREST = 0.99  # A child is always less likely than its parent, so sorting keeps parents first.


@attrs.frozen(eq=False)
class _Candidates:
    """One frontier's children lie in [batch, top_k * top_k] tensors. A cell with no child scores -inf."""

    tokens: Tensor
    scores: Tensor  # A score is the log-probability of the whole path.
    parents: Tensor  # They are columns of all levels' candidates, laid side by side.
    rows: Tensor  # Each parent has this row in its frontier.


def grow(plan: DraftPlan, top_k: int, frontier: Frontier, expand: Expand, sampler: Sampler) -> Drafts:
    backend, orders, cells = sampler.backend, plan.orders, top_k * top_k
    scratch = torch.zeros(
        plan.batch, max(o.scratch for o in orders), dtype=torch.int64, device=backend.device
    )
    widths, used, found = [1] * plan.batch, [0] * plan.batch, [0] * plan.batch
    # Each row of the frontier has its path's score, its column, and a mask of its path's scratch slots.
    scores, columns = torch.zeros(plan.batch, device=backend.device), backend.upload([ROOT] * plan.batch)
    mask = torch.zeros_like(scratch, dtype=torch.bool)
    members = list(range(plan.batch))
    levels: list[_Candidates] = []
    forwards: list[Forward] = []
    while True:
        entries, counts = [plan.entries[index] for index in members], [widths[index] for index in members]
        uncommitted = Uncommitted(
            scratch if len(members) == plan.batch else scratch[backend.upload(members)], mask
        )
        tokens, log_chances = sampler.rank(frontier.logits, entries, counts, uncommitted, top_k)
        log_chances = frontier.weigh(log_chances).clamp_(max=math.log(SUREST))
        children = backend.upload(_child_grid(widths, top_k))  # These flat indices have -1 for no child.
        rows = children // top_k
        path_scores = (scores[:, None] + log_chances).take(children).masked_fill_(children < 0, -torch.inf)
        levels.append(level := _Candidates(tokens.take(children), path_scores, columns.take(rows), rows))
        found = [count + width * top_k for count, width in zip(found, widths, strict=True)]

        widths = _next_widths(orders, len(levels), top_k, used)
        places = [(i, rank, used[i] + rank) for i, width in enumerate(widths) for rank in range(width)]
        if not places:
            break
        members = [i for i, width in enumerate(widths) if width]
        used = [slots + width for slots, width in zip(used, widths, strict=True)]
        owner, rank, slot = backend.upload(places).T
        chosen = level.scores.topk(top_k).indices[owner, rank]
        flat = owner * cells + chosen
        tokens, scores, above = level.tokens.take(flat), level.scores.take(flat), level.rows.take(flat)
        columns, mask = (len(levels) - 1) * cells + chosen, mask[above].scatter_(1, slot[:, None], True)
        scratch[owner, slot] = tokens
        counts, slots = [widths[index] for index in members], [used[index] for index in members]
        batch = level_batch(plan, len(levels), members, counts, slots, tree=True)
        frontier, forward = expand(batch, tokens, frontier.states_of(above), mask, None)
        forwards.append(forward)
    return _keep_best(plan, levels, found, forwards)


def _child_grid(widths: Sequence[int], top_k: int) -> list[list[int]]:
    grid, first = [], 0
    for width in widths:
        grid.append([*range(first, first + width * top_k), *[-1] * ((top_k - width) * top_k)])
        first += width * top_k
    return grid


def _next_widths(orders: Sequence[Order], depth: int, top_k: int, used: Sequence[int]) -> list[int]:
    """Count how many of each request's best nodes at `depth` get children."""
    return [
        min(top_k, order.scratch - slots)
        if depth < min(order.depth, order.nodes) and (slots or depth == 1)
        else 0
        for order, slots in zip(orders, used, strict=True)
    ]


def _keep_best(
    plan: DraftPlan, levels: Sequence[_Candidates], found: Sequence[int], forwards: Sequence[Forward]
) -> Drafts:
    # Every node of the budget needs a column, even if the tree stopped short of that many.
    scores = torch.nn.functional.pad(
        torch.cat([level.scores for level in levels], 1), (0, plan.budget), value=-torch.inf
    )
    kept = scores.argsort(dim=1, descending=True, stable=True)[:, : plan.budget]
    kept = kept.clamp(max=len(levels) * levels[0].scores.shape[1] - 1)
    tokens = torch.cat([level.tokens for level in levels], 1).gather(1, kept)
    above = torch.cat([level.parents for level in levels], 1).gather(1, kept)
    is_parent = above[:, :, None] == kept[:, None, :]  # [batch, node, its parent]
    parents = torch.where(above == ROOT, ROOT, is_parent.to(torch.uint8).argmax(2))
    counts = [min(entry.rows, count) for entry, count in zip(plan.entries, found, strict=True)]
    return Drafts(tokens, parents, counts=counts, forwards=forwards)
