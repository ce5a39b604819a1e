"""Each phase has one frozen outcome, which is the same with and without overlap."""

from collections.abc import Callable, Mapping, Sequence

import attrs

from phases.contract.reports import Report
from phases.host.results import TokenLogprob
from phases.plans import Handle, Proposal


@attrs.frozen
class Pick:
    """A pick is one request's tokens from one target forward: the accepted drafts, and one more."""

    tokens: tuple[int, ...]
    path: tuple[int, ...] = ()  # These nodes were accepted, from depth 1 down.
    logprobs: tuple[TokenLogprob, ...] | None = None
    error: str | None = None  # It says why the last token could not be chosen. That token then means nothing.
    noise_keys: tuple[int, ...] | None = None  # The sampler drew each token with these, if it says.


@attrs.frozen(kw_only=True)
class Outcome:
    report: Report = attrs.field(factory=Report)


@attrs.frozen(kw_only=True)
class TargetOutcome(Outcome):
    # The loop calls this once, maybe a step later, for a pick per entry of `plan.picking`. It is the only
    # place where the loop itself waits for the device.
    wait: Callable[[], Sequence[Pick]] = tuple
    carry: Handle = None  # It keeps the picks and features on the device, for the next plan.
    # Each request with `scored_rows` has one record for each of them.
    prompt_logprobs: Mapping[int, Sequence[TokenLogprob]] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class IdleOutcome(Outcome):
    pass


@attrs.frozen(kw_only=True)
class ExtendOutcome(TargetOutcome):
    pass


@attrs.frozen(kw_only=True)
class DecodeOutcome(TargetOutcome):
    pass


@attrs.frozen(kw_only=True)
class VerifyOutcome(TargetOutcome):
    """The accepted path's KV is in its final slots, and a state covers that path, when the next step runs."""


@attrs.frozen(kw_only=True)
class MixedOutcome(TargetOutcome):
    """A mixed step promises what a `VerifyOutcome` does."""


@attrs.frozen(kw_only=True)
class DraftOutcome(Outcome):
    proposal: Proposal


@attrs.frozen(kw_only=True)
class DraftExtendOutcome(Outcome):
    pass
