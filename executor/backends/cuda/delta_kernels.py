"""Advances gated delta states with FlashInfer's kernels. They take no trees, and no lengths from a verify."""

import torch
from torch import Tensor

from executor.backends.cuda.delta_rule import Tokens
from executor.backends.cuda.kernels import DTYPE
from executor.backends.cuda.spans import Spans
from executor.backends.kernel_table import Capability
from executor.models.operations import DeltaRule

HEAD_SIZE = 128


def can_decode(rule: DeltaRule, gpu: Capability) -> bool:
    return rule.key_dim == rule.value_dim == HEAD_SIZE and gpu >= (9, 0)


def can_prefill(rule: DeltaRule, gpu: Capability) -> bool:
    has_cuda_13 = int((torch.version.cuda or "0").split(".")[0]) >= 13
    return rule.key_dim == rule.value_dim == HEAD_SIZE and (gpu[0] not in (10, 11) or has_cuda_13)


def decode(
    rule: DeltaRule, states: Tensor, spans: Spans, x: Tensor, log_rates: Tensor, time_biases: Tensor
) -> Tensor:
    """Each request has one row of `x`, which is the operation's own input."""
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose

    # A copy is aligned, which a view of a single row need not be.
    queries, keys, values, b, a = (
        part[:, None].clone(memory_format=torch.contiguous_format) for part in Tokens.of(rule, x)
    )
    outputs: Tensor
    outputs, _ = gated_delta_rule_decode_pretranspose(
        q=queries,
        k=keys,
        v=values,
        state=None,
        A_log=log_rates,
        a=a.squeeze(3),
        dt_bias=time_biases,
        b=b.squeeze(3),
        initial_state=states,
        initial_state_indices=spans.slots.int(),
        backend="flashinfer",
    )
    return outputs.flatten(1)


def prefill(rule: DeltaRule, states: Tensor, spans: Spans, x: Tensor) -> Tensor:
    """The spans have no filler between them, and `x` is prepared."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    tokens = Tokens.of(rule, x)
    outputs: Tensor
    outputs, _ = chunk_gated_delta_rule(
        *(part.to(DTYPE).contiguous() for part in (tokens.queries, tokens.keys, tokens.values)),
        g=tokens.log_decays.flatten(1).exp(),
        beta=tokens.betas.flatten(1).clone(memory_format=torch.contiguous_format),
        initial_state=states,
        output_final_state=True,
        output_state=states,
        state_indices=spans.slots.int(),
        cu_seqlens=torch.nn.functional.pad(spans.counts.cumsum(0), (1, 0)),
        use_cp=False,
        backend="flashinfer",
    )
    return outputs.flatten(1)
