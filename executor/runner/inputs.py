"""Each kind of target plan becomes the inputs of one forward, on the device."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.runner.carry import carry_of, last_rows_of
from executor.runner.trees import DraftTrees
from executor.sampling.rows import Uncommitted
from phases.plans import DecodePlan, Entry, ExtendPlan, VerifyPlan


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
