"""Brings a target forward's picks to the host: the one wait of a round."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.runner.trees import Accepted
from phases.host.results import TokenLogprob
from phases.outcomes import Pick
from phases.plans import Entry


def read_back(
    backend: Backend,
    entries: Sequence[Entry],
    counts: Sequence[int],
    logits: Tensor,
    picked: Tensor,
    failures: Mapping[int, str],
    accepted: Accepted | None = None,
) -> Callable[[], list[Pick]]:
    """`logits` [rows, vocab] and `picked` [rows] have `counts[i]` rows of entry i, its root first."""
    alternatives = [entry.params.logprobs for entry in entries if entry.params.logprobs is not None]
    tensors = {"picked": picked}
    if accepted is not None:
        tensors |= {"lengths": accepted.lengths, "rows": accepted.rows}
    if alternatives:
        ids = picked[:, None]
        if most := min(max(alternatives), logits.shape[1]):
            ids = torch.cat([ids, backend.choose(logits, None, most)], 1)
        tensors |= {"ids": ids, "logprobs": logits.gather(1, ids) - backend.log_normalizers(logits)[:, None]}
    download = backend.download(*tensors.values())

    def wait() -> list[Pick]:
        host = dict(zip(tensors, download(), strict=True))

        def record(row: int, top: int) -> TokenLogprob:
            chosen, *likeliest = zip(host["ids"][row], host["logprobs"][row], strict=True)
            return TokenLogprob(chosen[0], chosen[1], tuple(likeliest[:top]))

        picks, first = [], 0
        for index, (entry, count) in enumerate(zip(entries, counts, strict=True)):
            path = [0] if accepted is None else host["rows"][index][: 1 + host["lengths"][index]]
            failed = next((depth for depth, row in enumerate(path) if first + row in failures), len(path))
            path, top = path[: failed + 1], entry.params.logprobs
            picks.append(
                Pick(
                    tokens=tuple(host["picked"][first + row] for row in path),
                    path=tuple(row - 1 for row in path[1:]),
                    logprobs=None if top is None else tuple(record(first + row, top) for row in path),
                    error=failures.get(first + path[-1]),
                )
            )
            first += count
        return picks

    return wait
