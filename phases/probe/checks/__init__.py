"""A check sends a case's requests, and raises `FaultError` if the replies break its rule."""

from collections.abc import Callable

from phases.probe.cases import Case
from phases.probe.checks import context, endings, equality, records, sampling
from phases.probe.session import Session

CHECKS: dict[str, Callable[[Session, Case], None]] = {
    "plain": equality.same_as_plain,
    "max-tokens": endings.max_tokens,
    "stop": endings.stop_strings,
    "stream": equality.stream,
    "logprobs": records.logprobs,
    "usage": records.usage,
    "seed": sampling.seed,
    "sampling": sampling.distribution,
    "top-p": sampling.top_p,
    "penalty": sampling.penalty,
    "schema": records.schema,
    "batch": equality.batch_mates,
    "cache": equality.cache_hit,
    "disconnect": equality.disconnect,
    "context": context.edge,
}
