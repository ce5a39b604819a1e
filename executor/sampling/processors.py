"""The options edit logits in vLLM's order, and each row is edited from its own history.

Only exactly rounded arithmetic is used, so a row's result does not depend on the other rows.
"""

import itertools
from collections.abc import Collection, Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.sampling.rows import Rows
from phases import Entry


@attrs.frozen(eq=False)
class _History:
    counts: Tensor  # [2, vocab] counts each token in the prompt, and in the committed output.
    length: int  # This many of the request's tokens are counted.


class Histories:
    """Requests with penalties keep running token counts, so that a step counts only the new tokens."""

    def __init__(self) -> None:
        self._requests: dict[int, _History] = {}

    def counts(self, entry: Entry, backend: Backend, logits: Tensor) -> Tensor:
        """Return the [2, vocab] counts of the entry's prompt and of its committed output."""
        vocab_size = logits.shape[1]
        history = self._requests.get(entry.request) or _History(logits.new_zeros(2, vocab_size), 0)
        if history.length < len(entry.tokens):
            new = enumerate(entry.tokens[history.length :], history.length)
            places = backend.upload([token + vocab_size * (at >= entry.prompt_len) for at, token in new])
            # A new tensor replaces the old one, so that an interrupt cannot count a token twice.
            counts = history.counts.flatten().index_add(0, places, logits.new_ones(len(places)))
            history = self._requests[entry.request] = _History(counts.view(2, -1), len(entry.tokens))
        return history.counts

    def release(self, request: int) -> None:
        self._requests.pop(request, None)


def process(logits: Tensor, rows: Rows, eos_token_ids: frozenset[int], histories: Histories) -> Tensor:
    """Return the edited [rows, vocab] logits. `logits` itself is left as it is, for logprobs."""
    return _penalize(_bias(_hold_endings(logits, rows, eos_token_ids), rows), rows, histories)


def _table(
    rows: Rows, logits: Tensor, ids: Sequence[Collection[int]], values: Sequence[float] | None = None
) -> Tensor:
    """Build a [rows, vocab] table with a value from `values`, or else 1, at each of an entry's `ids`."""
    vocab_size = logits.shape[1]
    places = rows.backend.upload(
        [index * vocab_size + token for index, own in enumerate(ids) for token in own]
    )
    amounts = logits.new_ones(len(places)) if values is None else rows.backend.upload(values, logits.dtype)
    return (
        logits.new_zeros(len(ids) * vocab_size).index_add_(0, places, amounts).view(len(ids), -1)[rows.owners]
    )


def _hold_endings(logits: Tensor, rows: Rows, eos_token_ids: frozenset[int]) -> Tensor:
    owed = [entry.params.min_tokens - (len(entry.tokens) - entry.prompt_len) for entry in rows.entries]
    if max(owed) <= 0:
        return logits
    endings = _table(rows, logits, [eos_token_ids.union(e.params.stop_token_ids) for e in rows.entries])
    too_early = rows.depths < rows.spread(owed)
    return logits.masked_fill((endings > 0) & too_early[:, None], -torch.inf)


def _bias(logits: Tensor, rows: Rows) -> Tensor:
    biases = [entry.params.logit_bias for entry in rows.entries]
    if not any(biases):
        return logits
    return logits + _table(rows, logits, biases, list(itertools.chain(*(bias.values() for bias in biases))))


def _penalize(logits: Tensor, rows: Rows, histories: Histories) -> Tensor:
    params = [entry.params for entry in rows.entries]
    penalized = [p.repetition_penalty != 1 or p.frequency_penalty or p.presence_penalty for p in params]
    if not any(penalized):
        return logits
    nothing = logits.new_zeros(2, logits.shape[1])
    pairs = zip(rows.entries, penalized, strict=True)
    counts = torch.stack([histories.counts(e, rows.backend, logits) if on else nothing for e, on in pairs], 1)
    in_prompt, in_output = counts[0][rows.owners], counts[1][rows.owners]  # Both are [rows, vocab].
    if rows.uncommitted is not None:
        in_output.scatter_add_(
            1, rows.uncommitted.tokens[rows.owners], rows.uncommitted.visible.to(logits.dtype)
        )

    repetition = rows.spread([p.repetition_penalty for p in params])[:, None]
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where(in_prompt + in_output > 0, repeated, logits)
    logits = logits - rows.spread([p.frequency_penalty for p in params])[:, None] * in_output
    return logits - rows.spread([p.presence_penalty for p in params])[:, None] * (in_output > 0)
