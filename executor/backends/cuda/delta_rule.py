"""Computes the gated delta rule in torch operations of fixed shapes, for many tokens at once.

A state is [value heads, value_dim, key_dim], as FlashInfer holds it. With G the sum of the log decays along
a token's path, token i adds outer(u_i, k_i) to the state, where, over its ancestors j,

    u_i = beta_i * (v_i - exp(G_i) * S @ k_i - sum(exp(G_i - G_j) * (k_j @ k_i) * u_j))

That is one triangular system for a whole chain or tree, so no token needs a state of its own.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from executor.backends.cuda.spans import Branches, Spans
from executor.models.operations import L2_EPS, DeltaRule

CHUNK = 64  # A longer span is solved in parts of this many tokens.


class Tokens(NamedTuple):
    """Each is [..., value heads, size]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    betas: Tensor
    log_decays: Tensor

    @classmethod
    def of(cls, rule: DeltaRule, x: Tensor) -> "Tokens":
        """Splits an operation's input, or what `prepared` made of it."""
        queries, keys, *others = x.split(list(rule.input_sizes), -1)
        heads, sharing = torch.arange(rule.value_heads, device=x.device), rule.value_heads // rule.key_heads
        key_heads = heads % rule.key_heads if rule.tiled else heads // sharing
        return cls(
            *(
                part.unflatten(-1, (rule.key_heads, -1)).index_select(-2, key_heads)
                for part in (queries, keys)
            ),
            *(part.unflatten(-1, (rule.value_heads, -1)) for part in others),
        )


def prepared(rule: DeltaRule, x: Tensor, log_rates: Tensor, time_biases: Tensor) -> Tensor:
    """Normalises the queries and keys, and turns b and a into beta and the log decay, all in float32."""
    heads = rule.value_heads
    both, values, b, a = x.float().tensor_split([2 * rule.input_sizes[0], -2 * heads, -heads], 1)
    both = both.unflatten(1, (-1, rule.key_dim))
    both = both * (both.square().sum(2, keepdim=True) + L2_EPS).rsqrt()
    log_decays = -log_rates.exp() * torch.nn.functional.softplus(a + time_biases)
    return torch.cat([both.flatten(1), values, b.sigmoid(), log_decays], 1)


def advance(rule: DeltaRule, states: Tensor, spans: Spans, x: Tensor) -> Tensor:
    """Takes the spans' states through their rows of the prepared `x`, and gives the rows' outputs."""
    state = states[spans.slots]
    outputs = x.new_zeros(len(x) + 1, rule.input_sizes[2])  # What lies beyond a span goes to the spare row.
    for start in range(0, spans.width, CHUNK):
        offsets = torch.arange(start, min(start + CHUNK, spans.width), device=x.device)
        rows, is_real = spans.firsts[:, None] + offsets, offsets < spans.counts[:, None]
        # A token of zeros leaves the state as it is.
        inputs = x[rows.where(is_real, 0)].where(is_real[..., None], 0)
        chunk_outputs, last_decay, updates, last_keys = _solve(
            rule, state, inputs, offsets[:, None] >= offsets
        )
        state = last_decay * state + updates.mT @ last_keys
        outputs[rows.where(is_real, len(x))] = chunk_outputs
    states[spans.slots] = state
    return outputs[:-1]


def branch(rule: DeltaRule, states: Tensor, branches: Branches, kept: Tensor) -> Tensor:
    """Gives the outputs of rows of frozen states, from the requests' kept [requests, columns, inputs]."""
    outputs, *_ = _solve(rule, states[branches.slots], kept, branches.ancestors[:, None])
    return outputs[branches.owners, branches.columns]


def _solve(rule: DeltaRule, state: Tensor, x: Tensor, seen: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`x` is [requests, tokens, inputs], and `seen` ends in [tokens, tokens] bool.

    It gives the outputs, and what makes the last token's state: exp(G), every u, and every key as decayed.
    """
    queries, keys, values, betas, log_decays = (part.transpose(1, 2) for part in Tokens.of(rule, x))
    totals = seen.float() @ log_decays  # [requests, heads, tokens, 1]
    from_state, between = totals.exp(), (totals - totals.mT).where(seen, -torch.inf).exp()
    inverse = _inverse((betas * between * (keys @ keys.mT)).tril(-1))
    updates = inverse @ (betas * (values - from_state * (keys @ state.mT)))
    outputs = from_state * (queries @ state.mT) + (between * (queries @ keys.mT)) @ updates
    outputs = outputs.transpose(1, 2).flatten(2) * rule.key_dim**-0.5
    return outputs, from_state[:, :, -1:], updates, keys * between[:, :, -1:].mT


def _inverse(lower: Tensor) -> Tensor:
    """Inverts the identity plus a strictly lower triangle, with products alone, by doubling its blocks."""
    index = torch.arange(lower.shape[-1], device=lower.device)
    differing = index[:, None] ^ index
    inverse = (differing == 0).float()
    for bit in range((len(index) - 1).bit_length()):
        inverse = inverse - inverse @ (lower * (differing >> bit == 1)) @ inverse
    return inverse
