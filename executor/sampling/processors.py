"""The options that edit logits, in vLLM's order, each applied to every row from that row's own history.

Only exactly rounded arithmetic is used, so a row's result does not depend on the other rows.
"""

import itertools
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from executor.sampling.rows import Rows


def process(logits: Tensor, rows: Rows, eos_token_ids: frozenset[int]) -> Tensor:
    """[rows, vocab]. `logits` itself is left as it is, for logprobs."""
    return _penalize(_bias(_hold_endings(logits, rows, eos_token_ids), rows), rows)


def _table(
    rows: Rows, logits: Tensor, ids: Sequence[Collection[int]], values: Sequence[float] | None = None
) -> Tensor:
    """[rows, vocab]: for each entry, the sum of `values`, or else a count, at each of its `ids`."""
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


def _penalize(logits: Tensor, rows: Rows) -> Tensor:
    params = [entry.params for entry in rows.entries]
    penalized = [p.repetition_penalty != 1 or p.frequency_penalty or p.presence_penalty for p in params]
    if not any(penalized):
        return logits
    pairs = list(zip(rows.entries, penalized, strict=True))
    in_prompt = _table(rows, logits, [e.tokens[: e.prompt_len] if on else () for e, on in pairs])
    in_output = _table(rows, logits, [e.tokens[e.prompt_len :] if on else () for e, on in pairs])
    if rows.uncommitted is not None:
        in_output.scatter_add_(
            1, rows.uncommitted.tokens[rows.owners], rows.uncommitted.visible.to(logits.dtype)
        )

    repetition = rows.spread([p.repetition_penalty for p in params])[:, None]
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = torch.where(in_prompt + in_output > 0, repeated, logits)
    logits = logits - rows.spread([p.frequency_penalty for p in params])[:, None] * in_output
    return logits - rows.spread([p.presence_penalty for p in params])[:, None] * (in_output > 0)
