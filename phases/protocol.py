"""The loop needs an executor to follow this protocol."""

from typing import Protocol

import attrs

from phases.contract.buckets import Buckets
from phases.contract.kernels import GATE_UP, Kernel
from phases.errors import InvalidInputError
from phases.host.shapes import Chain, DraftShape
from phases.host.validation import whole_number
from phases.outcomes import (
    DecodeOutcome,
    DraftExtendOutcome,
    DraftOutcome,
    ExtendOutcome,
    IdleOutcome,
    VerifyOutcome,
)
from phases.plans import DecodePlan, DraftExtendPlan, DraftPlan, ExtendPlan, IdlePlan, VerifyPlan


@attrs.frozen(kw_only=True)
class DrafterCapabilities:
    supports_trees: bool = False  # Without this, it drafts a chain as deep as the configured tree.
    keeps_state: bool = False  # It falls behind, and must catch up before it proposes.
    state_in_pages: bool = False  # That state is KV in the plans' pages, so the prefix cache can share it.
    feature_size: int = 0  # It takes target features of this width after every target forward.
    supports_overlap: bool = False  # It can catch up on tokens that the host has not read.
    cuts_by_confidence: bool = False  # It weighs each node against the planner's prices.
    max_context: int | None = None
    # Only `DRAFT_EXTEND` advances a recurrent drafter's state, and never by tokens that are in flight.
    recurrent: bool = False
    windows: tuple[int, ...] = ()  # See `Capabilities`.
    # One `DRAFT` forward with this many rows for each request, the root's included, gives every depth.
    block_rows: int = 0
    max_depth: int | None = None  # Any deeper shape is cut to this.
    # It has no KV of its own, so it takes only the newest token's features. It drafts every depth in `DRAFT`,
    # whose entries have the target's window pages.
    reads_target_kv: bool = False
    # Some of its drafts take no forward. So it is asked in every round in which it is not behind, whatever
    # the planner expects, and cuts those drafts by the planner's prices.
    drafts_for_free: bool = False
    # A user's drafter names its features: these of transformers' `hidden_states`, side by side.
    feature_layers: tuple[int, ...] = ()

    def __attrs_post_init__(self) -> None:
        if self.recurrent and self.feature_size:
            raise InvalidInputError("a drafter that takes the target's features cannot be recurrent")
        if self.reads_target_kv and (self.state_in_pages or self.windows):
            raise InvalidInputError("a drafter that reads the target's KV has no pages of its own")
        whole_number("block_rows", self.block_rows, 0)
        if self.feature_layers and not self.feature_size:
            raise InvalidInputError("a drafter with feature_layers must give their width as feature_size")
        if self.max_depth is not None:
            whole_number("max_depth", self.max_depth, 1)

    @property
    def needs_target_features(self) -> bool:
        return self.feature_size > 0

    @property
    def needs_every_feature(self) -> bool:
        """Such a drafter cannot catch up later, since the target's features are not kept."""
        return self.needs_target_features and not self.reads_target_kv

    def drafted_shape(self, shape: DraftShape) -> DraftShape:
        shape = shape if self.supports_trees else Chain(shape.max_draft_len)
        return shape.within(self.max_depth or shape.max_draft_len)

    def scratch_slots(self, shape: DraftShape, nodes: int) -> int:
        """Count the KV slots past the committed tokens that a draft writes. A block is always run whole."""
        if self.reads_target_kv:
            return 0
        return self.block_rows - 1 if self.block_rows else shape.scratch_slots(nodes)


@attrs.frozen(kw_only=True)
class Capabilities:
    vocab_size: int
    drafter: DrafterCapabilities | None = None
    kernels: tuple[Kernel, ...] = ()  # Without any, `kernel-phase` is not checked.
    weight_layout: str = GATE_UP
    # It can run a step on tokens that the host has not read, taking them from the plan's `carry`.
    supports_overlap: bool = False
    supports_mixed: bool = False  # It has a `mixed` method, from a `MixedPlan` to a `MixedOutcome`.
    recurrent: bool = False  # The target has a state that cannot be truncated, so entries get state slots.
    windows: tuple[int, ...] = ()  # The target's layers with each of these windows get a page group.
    scores_prompts: bool = False  # Its outcomes have `prompt_logprobs`.
    buckets: Buckets = attrs.field(factory=Buckets)  # It pads forwards to these, and the planner prices that.


class Executor(Protocol):
    """An executor carries plans out in the order given. Work may still be under way when a method returns.

    Any plan may be empty. An exception fails that step alone, unless it is a `RankError`.
    """

    @property
    def capabilities(self) -> Capabilities: ...

    def idle(self, plan: IdlePlan) -> IdleOutcome: ...

    def extend(self, plan: ExtendPlan) -> ExtendOutcome: ...

    def decode(self, plan: DecodePlan) -> DecodeOutcome: ...

    def draft(self, plan: DraftPlan) -> DraftOutcome: ...

    def verify(self, plan: VerifyPlan) -> VerifyOutcome: ...

    def draft_extend(self, plan: DraftExtendPlan) -> DraftExtendOutcome: ...

    def release(self, request: int) -> None:
        """The request's pages are gone: it has ended, or was preempted and will start again from nothing."""
