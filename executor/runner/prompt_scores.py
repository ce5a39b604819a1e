"""A request with `prompt_logprobs` gets logits for the rows of its prompt too, after those that pick."""

import attrs
import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.runner.carry import first_rows_of
from executor.runner.inputs import Inputs
from executor.runner.readback import logprob_columns, token_logprob
from phases.host.results import TokenLogprob
from phases.plans import Plan


def with_scored_rows(inputs: Inputs, plan: Plan, backend: Backend) -> Inputs:
    entries = zip(plan.entries, first_rows_of(plan.entries), strict=True)
    if not (rows := [first + row for entry, first in entries for row in range(entry.scored_rows)]):
        return inputs
    assert inputs.logit_rows is not None
    return attrs.evolve(inputs, logit_rows=torch.cat([inputs.logit_rows, backend.upload(rows)]))


def take_scores(logits: Tensor, plan: Plan, backend: Backend) -> tuple[Tensor, dict[int, list[TokenLogprob]]]:
    """Return the logits that pick, and the logprobs by request. On a GPU, reading them waits for the step."""
    scores = {}
    for entry in reversed(plan.entries):
        if rows := entry.scored_rows:
            logits, own = logits[:-rows], logits[-rows:]
            following = backend.upload(entry.tokens[entry.start + 1 : entry.start + 1 + rows])
            top = entry.params.prompt_logprobs or 0
            ids, logprobs = backend.download(*logprob_columns(backend, own, following, top))()
            scores[entry.request] = [token_logprob(*row, top) for row in zip(ids, logprobs, strict=True)]
    return logits, scores
