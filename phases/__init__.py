"""This package decides what happens next, and with which shapes. It never imports torch."""

from phases.contract.kernels import Kernel
from phases.contract.lockstep import Load
from phases.contract.noise import noise_key
from phases.contract.reports import Attention, AttentionSettings, Forward, Report, SeedKey
from phases.errors import ContextLengthError, InvalidInputError, RankError, Rule, RuleViolationError
from phases.host.config import Config
from phases.host.params import PureProcessor, SamplingParams
from phases.host.results import Event, Result, Stats, TokenLogprob, ToolCall
from phases.host.shapes import Chain, DynamicTree, StaticTree
from phases.kv.pool import PoolUse
from phases.loop import Loop, Step
from phases.machine.expressions import Fact, Guard
from phases.machine.facts import Facts
from phases.machine.rows import Phase, Row, Table, Trigger
from phases.outcomes import (
    DecodeOutcome,
    DraftExtendOutcome,
    DraftOutcome,
    ExtendOutcome,
    IdleOutcome,
    MixedOutcome,
    Pick,
    TargetOutcome,
    VerifyOutcome,
)
from phases.plans import (
    DecodePlan,
    DraftExtendPlan,
    DraftPlan,
    Entry,
    ExtendPlan,
    IdlePlan,
    MixedPlan,
    Order,
    Proposal,
    StateUse,
    VerifyPlan,
)
from phases.protocol import Capabilities, DrafterCapabilities, Executor
from phases.requests import LIFECYCLE
from phases.table import TABLE

__all__ = [
    "LIFECYCLE",
    "TABLE",
    "Attention",
    "AttentionSettings",
    "Capabilities",
    "Chain",
    "Config",
    "ContextLengthError",
    "DecodeOutcome",
    "DecodePlan",
    "DraftExtendOutcome",
    "DraftExtendPlan",
    "DraftOutcome",
    "DraftPlan",
    "DrafterCapabilities",
    "DynamicTree",
    "Entry",
    "Event",
    "Executor",
    "ExtendOutcome",
    "ExtendPlan",
    "Fact",
    "Facts",
    "Forward",
    "Guard",
    "IdleOutcome",
    "IdlePlan",
    "InvalidInputError",
    "Kernel",
    "Load",
    "Loop",
    "MixedOutcome",
    "MixedPlan",
    "Order",
    "Phase",
    "Pick",
    "PoolUse",
    "Proposal",
    "PureProcessor",
    "RankError",
    "Report",
    "Result",
    "Row",
    "Rule",
    "RuleViolationError",
    "SamplingParams",
    "SeedKey",
    "StateUse",
    "StaticTree",
    "Stats",
    "Step",
    "Table",
    "TargetOutcome",
    "TokenLogprob",
    "ToolCall",
    "Trigger",
    "VerifyOutcome",
    "VerifyPlan",
    "noise_key",
]  # fmt: skip
