"""Users' logits processors and then constraints run on the host, row by row.

They need each row's draft tokens, so on a GPU a step with such a request waits for the device once more.
"""

import itertools

import torch
from torch import Tensor

from executor.sampling.constraints import Constraints
from executor.sampling.rows import Rows
from phases import Entry


def apply_hooks(logits: Tensor, rows: Rows, constraints: Constraints, failures: dict[int, str]) -> Tensor:
    """A row whose hook raises goes into `failures`: that matters only if its pick is ever used."""
    hooked = [bool(entry.params.logits_processors) or entry.params.is_constrained for entry in rows.entries]
    if not any(hooked):
        return logits
    logits = logits.clone()
    tokens, visible = (
        (None, None)
        if rows.uncommitted is None
        else (rows.uncommitted.tokens.tolist(), rows.uncommitted.visible.tolist())
    )
    firsts = list(itertools.accumulate(rows.counts, initial=0))
    for index, entry in itertools.compress(enumerate(rows.entries), hooked):
        for row in range(firsts[index], firsts[index + 1]):
            uncommitted = list(itertools.compress(tokens[index], visible[row])) if tokens and visible else []
            try:
                logits[row] = _edited(logits[row], entry, uncommitted, constraints)
            except Exception as error:  # Users' code may raise anything.
                failures[row] = f"{type(error).__name__}: {error}"
    return logits


def _edited(logits: Tensor, entry: Entry, uncommitted: list[int], constraints: Constraints) -> Tensor:
    row = logits
    for processor in entry.params.logits_processors:
        # Every argument is a copy, so that nothing that a processor does with it reaches another request.
        prompt, output = entry.tokens[: entry.prompt_len], [*entry.tokens[entry.prompt_len :], *uncommitted]
        logits = processor(prompt, output, logits.clone())
        if not isinstance(logits, Tensor) or logits.shape != row.shape:
            raise TypeError(f"a logits processor must return a tensor of shape {tuple(row.shape)}")
        logits = logits.detach().to(row)
    if entry.params.is_constrained and (allowed := constraints.allowed(entry, uncommitted)) is not None:
        logits = logits.masked_fill(torch.from_numpy(~allowed).to(logits.device), -torch.inf)
    if not logits.max().isfinite():
        raise ValueError("no token is left to choose, or a logit is NaN or infinite")
    return logits
