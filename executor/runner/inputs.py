"""Each kind of target plan becomes the inputs of one forward, on the device."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.runner.carry import carry_of, last_rows_of
from executor.runner.trees import DraftTrees
from executor.sampling.rows import Uncommitted
from phases.plans import DecodePlan, Entry, ExtendPlan, MixedPlan, VerifyPlan


@attrs.frozen(eq=False)
class Inputs:
    tokens: Tensor  # [rows]
    logit_rows: Tensor | None = None  # None gives every row logits.
    uncommitted: Uncommitted | None = None  # The sampler needs to know what each row of logits follows.
    trees: DraftTrees | None = None
    mask: Tensor | None = None  # [rows, columns] comes with the trees.


def committed_tokens(entries: Sequence[Entry], backend: Backend) -> Tensor:
    return backend.upload([token for entry in entries for token in entry.tokens[entry.start : entry.end]])


def extend_inputs(plan: ExtendPlan, backend: Backend) -> Inputs:
    return Inputs(committed_tokens(plan.entries, backend), backend.upload(_rows_that_end_a_prompt(plan)))


def decode_inputs(plan: DecodePlan, backend: Backend) -> Inputs:
    if not plan.entries[0].tokens_in_flight:
        return Inputs(committed_tokens(plan.entries, backend))
    tokens = carry_of(plan).tokens_for(plan)
    column = tokens[:, None]
    return Inputs(tokens, uncommitted=Uncommitted(column, torch.ones_like(column, dtype=torch.bool)))


def verify_inputs(plan: VerifyPlan, backend: Backend) -> Inputs:
    return _tree_inputs(DraftTrees.of(plan, plan.entries, backend))


def mixed_inputs(plan: MixedPlan, backend: Backend) -> Inputs:
    """Logits are those of a verify in which the last token of each prompt that ends is one more root."""
    verify = _tree_inputs(DraftTrees.of(plan.round, plan.picking, backend))
    assert verify.mask is not None
    rows, width = plan.round.rows, max(entry.rows for entry in plan.entries)
    ends = [rows + row for row in _rows_that_end_a_prompt(plan.chunk)]
    # Among trees, a chunk is a chain: each of its rows sees the columns up to its own.
    columns = backend.upload([column for entry in plan.chunk.entries for column in range(entry.rows)])
    chains = torch.arange(width, device=backend.device) <= columns[:, None]
    return attrs.evolve(
        verify,
        tokens=torch.cat([verify.tokens[:rows], committed_tokens(plan.chunk.entries, backend)]),
        logit_rows=backend.upload([*range(rows), *ends]),
        mask=torch.cat([torch.nn.functional.pad(verify.mask[:rows], (0, width - plan.width)), chains]),
    )


def _tree_inputs(trees: DraftTrees) -> Inputs:
    mask = trees.mask.flatten(0, 1)[trees.filled]
    return Inputs(
        tokens=trees.tokens.flatten()[trees.filled],
        uncommitted=Uncommitted(trees.tokens[:, 1:], mask[:, 1:]),
        trees=trees,
        mask=mask,
    )


def _rows_that_end_a_prompt(plan: ExtendPlan) -> list[int]:
    rows = zip(plan.entries, last_rows_of(plan.entries), strict=True)
    return [row for entry, row in rows if entry.end == len(entry.tokens)]
