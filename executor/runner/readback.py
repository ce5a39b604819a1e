"""Reading a target forward's picks back is the one wait of a round."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.sampling.sampler import Samples
from phases.host.results import TokenLogprob
from phases.outcomes import Pick
from phases.plans import Entry

NOT_FINITE = "the model gave logits that are NaN or infinite: its weights may be damaged"


def logprob_columns(backend: Backend, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Return ids and logprobs, both [rows, 1 + top]: each row's token, and then the likeliest tokens."""
    ids = tokens[:, None]
    if most := min(top, logits.shape[1]):
        ids = torch.cat([ids, backend.choose(logits, None, most)], 1)
    return ids, logits.gather(1, ids) - backend.log_normalizers(logits)[:, None]


def token_logprob(ids: Sequence[int], logprobs: Sequence[float], top: int) -> TokenLogprob:
    """A token that the filters ruled out is no alternative."""
    chosen, *likeliest = zip(ids, logprobs, strict=True)
    return TokenLogprob(chosen[0], chosen[1], tuple(pair for pair in likeliest[:top] if pair[1] > -math.inf))


def read_back(
    backend: Backend,
    entries: Sequence[Entry],
    counts: Sequence[int],
    logits: Tensor,
    samples: Samples,
    lengths: Tensor | None,
    paths: Tensor | None,
) -> Callable[[], list[Pick]]:
    """Entry i has `counts[i]` rows of logits, root first. `lengths` and `paths` are from `accepted_paths`."""
    to_read = {"tokens": samples.tokens, "keys": samples.noise_keys, "lengths": lengths, "paths": paths}
    to_read["finite"] = backend.finite_rows(logits)
    if alternatives := [entry.params.logprobs for entry in entries if entry.params.logprobs is not None]:
        ids, logprobs = logprob_columns(backend, samples.logits, samples.tokens, max(alternatives))
        to_read |= {"ids": ids, "logprobs": logprobs}
    tensors = {name: tensor for name, tensor in to_read.items() if tensor is not None}
    download = backend.download(*tensors.values())

    def wait() -> list[Pick]:
        host = dict(zip(tensors, download(), strict=True))
        failures = {
            **samples.failures,
            **{row: NOT_FINITE for row, ok in enumerate(host["finite"]) if not ok},
        }

        def logprob(row: int, top: int) -> TokenLogprob:
            return token_logprob(host["ids"][row], host["logprobs"][row], top)

        picks, first = [], 0
        for index, (entry, count) in enumerate(zip(entries, counts, strict=True)):
            cells = [0] if paths is None else host["paths"][index][: 1 + host["lengths"][index]]
            rows, top = [first + cell for cell in cells], entry.params.logprobs
            # A path ends at the first row whose token could not be chosen.
            rows = rows[: next((depth + 1 for depth, row in enumerate(rows) if row in failures), None)]
            picks.append(
                Pick(
                    tokens=tuple(host["tokens"][row] for row in rows),
                    path=tuple(row - first - 1 for row in rows[1:]),
                    logprobs=None if top is None else tuple(logprob(row, top) for row in rows),
                    error=failures.get(rows[-1]),
                    noise_keys=None if entry.params.greedy else tuple(host["keys"][row] for row in rows),
                )
            )
            first += count
        return picks

    return wait
