"""Failures from production engines, rebuilt small. docs/failures.md explains each."""

import attrs
import pytest

from phases import (
    TABLE,
    Chain,
    DraftOutcome,
    DraftPlan,
    Loop,
    Phase,
    Proposal,
    Rule,
    RuleViolationError,
    SamplingParams,
    VerifyPlan,
)
from phases.contract.kernels import Kernel
from phases.fuzz import (
    Case,
    DrafterKind,
    DrafterSetup,
    FuzzFailureError,
    Setup,
    Submit,
    ToyTarget,
    replay,
    search,
    strategies,
)
from phases.stages import Draft, DraftExtend
from phases.toy import Aim, ToyExecutor


class WarmUpLeavesTheDepth(ToyExecutor):
    """TensorRT-LLM #15689: the draft length is a field, and warm-up skips the routine that refreshes it."""

    def __init__(self, config, *arguments):
        super().__init__(config, *arguments)
        self.runtime_draft_len, self.warming_up = config.shape.max_draft_len, True

    def buffers(self, plan):
        if not isinstance(plan, VerifyPlan):
            return super().buffers(plan)
        if not self.warming_up:
            self.runtime_draft_len = plan.runtime_draft_len
        self.warming_up = False
        return super().buffers(plan) | {"draft_tokens": (plan.batch, self.runtime_draft_len)}


class TreesForTwoModelsOnly(Draft):
    """TensorRT-LLM #15689: the tree guard asks which drafter this is, not what it can do."""

    def plan(self, scheduler):
        drafter = scheduler.capabilities.drafter
        if drafter.needs_target_features or not drafter.keeps_state:
            scheduler.shape = Chain(scheduler.shape.max_draft_len)
        return super().plan(scheduler)


class PlansBeforePadding(ToyExecutor):
    """SGLang: draft-extend plans its attention, and the batch is padded afterwards."""

    def plan_attention(self, plan, unpadded, padded):
        return unpadded if plan.phase == Phase.DRAFT_EXTEND else padded


class SkipsPlanning(ToyExecutor):
    """SGLang: a flag says that someone else has planned."""

    def plan_attention(self, plan, unpadded, padded):
        return None if plan.phase == Phase.DRAFT_EXTEND else padded


class IdleRankStaysIdle(Loop):
    """SGLang: a data-parallel rank with no requests does not walk the others' phases."""

    def advance(self, votes):
        alone = self.phase == Phase.IDLE and not self.has_requests
        return super().advance([votes[self.rank]] if alone and votes[1:] else votes)


class IdleRankTarget(ToyTarget):
    def loop(self, executor, config, rank):
        return IdleRankStaysIdle(executor, config, decode=self.decode, rank=rank)


class DraftExtendTakesTheDraftInput(DraftExtend):
    """SGLang #24860: draft-extend is handed the draft phase's input type."""

    def plan(self, scheduler):
        return DraftPlan(entries=super().plan(scheduler).entries, shape=scheduler.shape, **scheduler.sizes)


class DraftExtendReturnsTheDraftType(ToyExecutor):
    """SGLang #24860, on the way out."""

    def draft_extend(self, plan):
        return DraftOutcome(report=super().draft_extend(plan).report, proposal=Proposal({}))


class SeedCounter(ToyExecutor):
    """FastDeploy: a counter moves by one for each step, however many tokens the step drew."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.counters = {}

    def seed_key(self, plan, entry):
        key = super().seed_key(plan, entry)
        if plan.phase == Phase.DRAFT:
            return key
        self.counters[entry.request] = self.counters.get(entry.request, key.position - 1) + 1
        return attrs.evolve(key, position=self.counters[entry.request])


class PrefillKernelForDecode(ToyExecutor):
    """FastDeploy: one setting picks the kernel, whatever the phase."""

    def kernel(self, plan):
        return "toy-prefill" if plan.phase == Phase.DECODE else super().kernel(plan)


class OnlyAPrefillKernel(ToyExecutor):
    @property
    def capabilities(self):
        return attrs.evolve(super().capabilities, kernels=(Kernel("cutlass", frozenset({Phase.EXTEND})),))


def planning_with(**settings):
    class PlansWithOtherSettings(ToyExecutor):
        """TGI #2904: the plan is made outside the model, without what only the layers know."""

        def plan_attention(self, plan, unpadded, padded):
            return attrs.evolve(padded, settings=(attrs.evolve(self.model.attention, **settings),))

    return PlansWithOtherSettings


def executor(kind):
    return ToyTarget(executor_type=kind)


def table(phase, stage):
    return ToyTarget(table=attrs.evolve(TABLE, stages={phase: stage}))


FAILURES = {
    "warm-up": (
        executor(WarmUpLeavesTheDepth),
        Rule.BUFFER_SHAPE,
        r"\(1, 1\), but the plan declares \(1, 3\)",
    ),
    "tree guard": (table(Phase.DRAFT, TreesForTwoModelsOnly()), Rule.CAPABILITY, r"became Chain\(1\)"),
    "planned before padding": (
        executor(PlansBeforePadding),
        Rule.PLAN_BEFORE_RUN,
        "DRAFT_EXTEND, planned Att",
    ),
    "planning skipped": (executor(SkipsPlanning), Rule.PLAN_BEFORE_RUN, "DRAFT_EXTEND, planned nothing"),
    "idle rank": (IdleRankTarget(), Rule.LOCKSTEP, "EXTEND, IDLE"),
    "input type": (
        table(Phase.DRAFT_EXTEND, DraftExtendTakesTheDraftInput()),
        Rule.PHASE_TYPE,
        "expected DraftExtendPlan, got DraftPlan",
    ),
    "output type": (executor(DraftExtendReturnsTheDraftType), Rule.PHASE_TYPE, "got DraftOutcome"),
    "seed counter": (executor(SeedCounter), Rule.SEED_STREAM, "position=5.*position=6"),
    "prefill kernel": (executor(PrefillKernelForDecode), Rule.KERNEL_PHASE, "DECODE, toy-prefill"),
    "window": (executor(planning_with(window=4)), Rule.PLAN_BEFORE_RUN, "window=4.*window=None"),
    "soft cap": (executor(planning_with(soft_cap=None)), Rule.PLAN_BEFORE_RUN, "soft_cap=None.*soft_cap=30"),
    "scale": (executor(planning_with(scale=1.0)), Rule.PLAN_BEFORE_RUN, "scale=1.0.*scale=0.125"),
}
# One request under a head and a tree of depth 1 with 3 nodes, on the first of two ranks.
CASE = Case(
    Setup(
        ranks=2,
        tree=((0,), (1,), (2,)),
        batch_sizes=(2,),
        drafter=DrafterSetup(kind=DrafterKind.HEAD, aim=Aim.PERFECT),
    ),
    (Submit((1, 2, 3), SamplingParams(max_tokens=8, ignore_eos=True, temperature=1.0, seed=0)),),
)


@pytest.mark.parametrize(("target", "rule", "numbers"), FAILURES.values(), ids=FAILURES)
def test_it_is_rejected_under_its_rules_name(target, rule, numbers):
    with pytest.raises(FuzzFailureError, match=numbers) as caught:
        replay(target, CASE)
    assert caught.value.name == rule
    replay(ToyTarget(), CASE)


@pytest.mark.parametrize("name", FAILURES)
@pytest.mark.slow
def test_the_fuzzer_finds_it_unaided(name):
    target, rule, _ = FAILURES[name]
    assert search(target, examples=300, setups=strategies.setups()).failure.name == rule


def test_an_executor_with_only_a_prefill_kernel_is_refused_at_start_up():
    config = ToyTarget().config(Setup())
    with pytest.raises(RuleViolationError, match=r"kernel-phase broken in DECODE.*cutlass serves EXTEND"):
        Loop(OnlyAPrefillKernel(config), config)
