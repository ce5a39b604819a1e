"""Each rule, and each failure of docs/failures.md, fires for a mistake that is made in the real source."""

import functools
import itertools

import pytest

from executor import Checkpoint, Drafter, Drafts, SamplingParams
from executor.backends.base import Model
from executor.backends.cpu import loading
from executor.backends.cuda.attention import PagedAttention
from executor.backends.cuda.graph_runner import GraphRunner
from executor.backends.cuda.mixture import MixtureLayer
from executor.drafters.frontier import level_batch
from executor.drafters.model import ModelDrafter
from executor.runner.readback import read_back
from executor.runner.runner import Runner
from executor.runner.trees import DraftTrees
from executor.sampling import sampler
from executor.testing.targets import Cpu
from phases import Chain, DrafterCapabilities, Loop, Rule, RuleViolationError, decision, stages
from phases.fuzz import Case, DrafterKind, DrafterSetup, FuzzFailureError, Setup, Submit, replay
from phases.kv.ledger import Ledger
from phases.kv.windows import WindowGroup
from phases.scheduler import Scheduler
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.models.families import FAMILIES, SIZES
from tests.executor.tiny import PROMPTS, TARGET, tiny_engine, tokens, windowed
from tests.speculation import drafters_must_work

PARAMS = SamplingParams(max_tokens=10, temperature=1.0, seed=1, ignore_eos=True)


def generating(backend="cpu", target=TARGET, prompts=PROMPTS, **options):
    def run():
        own = backend() if callable(backend) else backend
        return tokens(tiny_engine(own, target, **options).generate(prompts, PARAMS))

    return run


class TwoRight(Drafter):
    """Proposes the next two tokens, whatever its budget, without the sampler."""

    def __init__(self, text):
        self.text = text

    def propose(self, plan):
        return Drafts([self.text[entry.start : entry.start + 2] for entry in plan.entries])


@functools.cache
def first_text():
    return PROMPTS[0] + generating(prompts=PROMPTS[:1])()[0]


def short_drafts():
    generating(prompts=PROMPTS[:1], draft=TwoRight(first_text()))()


def one_idle_rank():
    loops = [tiny_engine(draft=TARGET).loop for _ in range(2)]
    loops[1].rank = 1
    loops[0].submit(PROMPTS[0], PARAMS)
    while loops[0].busy:
        votes = [loop.vote() for loop in loops]
        for loop in loops:
            loop.advance(votes)


def fuzzing_a_tree():
    setup = Setup(tree=((0,), (1,), (2,)), drafter=DrafterSetup(kind=DrafterKind.MODEL))
    replay(Cpu(), Case(setup, (Submit((1, 2, 3), PARAMS),)))


drafting = generating(draft=TARGET, shape=Chain(2), chunk_tokens=4)
on_cuda = generating("cuda", windowed(TARGET), draft=TARGET, shape=Chain(2))
experts = generating(
    functools.partial(stand_in_backend, capability=(8, 0)), Checkpoint.random(SIZES | FAMILIES["qwen3_moe"])
)
hybrid = Checkpoint.random(SIZES | FAMILIES["qwen3_5"])
recurrent = generating(target=hybrid, draft=hybrid, shape=Chain(2), chunk_tokens=4)


def resuming():
    engine = tiny_engine(target=hybrid, draft=hybrid, shape=Chain(2))
    for _ in range(2):
        tokens(engine.generate(PROMPTS[2:], PARAMS))


# A name that starts with a digit is that failure of docs/failures.md.
MISTAKES = {
    "1: the depth stands for the number of nodes": (
        Rule.BUFFER_SHAPE,
        short_drafts,
        DraftTrees.of.__func__,
        "plan.runtime_draft_len",
        "plan.max_draft_len",
    ),
    "1: only one kind of drafter gets trees": (
        Rule.CAPABILITY,
        fuzzing_a_tree,
        DrafterCapabilities.drafted_shape,
        "self.supports_trees",
        "self.supports_trees and self.needs_target_features",
    ),
    "2: draft-extend skips planning": (
        Rule.PLAN_BEFORE_RUN,
        drafting,
        ModelDrafter.forward,
        "self._model.plan(batch)",
        "batch.phase == 'DRAFT_EXTEND' or self._model.plan(batch)",
    ),
    "2: attention runs on metadata that was made for other lengths": (
        Rule.PLAN_BEFORE_RUN,
        on_cuda,
        GraphRunner.plan,
        "attention.plan(padded)",
        "attention.plan(vars(self).setdefault('first_batch', padded))",
    ),
    "2: an idle rank stays idle": (
        Rule.LOCKSTEP,
        one_idle_rank,
        Loop._take_row,
        "agree(votes)",
        "agree(votes if self.has_requests else [votes[self.rank]])",
    ),
    "3: draft-extend takes the draft's plan": (
        Rule.PHASE_TYPE,
        drafting,
        stages.DraftExtend.plan,
        "self.plan_type(entries=entries, carry=scheduler.carry,",
        "DraftPlan(entries=entries, shape=scheduler.shape,",
    ),
    "3: verify gives the outcome of decode": (
        Rule.PHASE_TYPE,
        drafting,
        Runner.verify,
        "inputs, VerifyOutcome",
        "inputs, DecodeOutcome",
    ),
    "4: a counter moves by one for each step": (
        Rule.SEED_STREAM,
        short_drafts,
        sampler.Sampler._draws,
        "keys = [[noise_key(e.seed, self._position(e)",
        "step = next(STEPS); keys = [[noise_key(e.seed, e.prompt_len + step",
    ),
    "4: the tokens of one verify share their noise": (
        Rule.SEED_STREAM,
        short_drafts,
        sampler.Sampler._draws,
        "rows.owners, rows.depths",
        "rows.owners, 0",
    ),
    "4: decode takes the prefill kernel": (
        Rule.KERNEL_PHASE,
        experts,
        MixtureLayer.forward,
        "self.kernels[phase]",
        "self.kernels['EXTEND']",
    ),
    "5: a plan is made without its window": (
        Rule.PLAN_BEFORE_RUN,
        on_cuda,
        PagedAttention.plan,
        "window_left=-1 if window is None else window - 1,",
        "",
    ),
    "5: the kernel never gets the soft cap": (
        Rule.PLAN_BEFORE_RUN,
        generating(target=windowed(TARGET)),
        loading.build_program,
        "settings.soft_cap",
        "None",
    ),
    "a batch draws with its first request's noise": (
        Rule.SEED_STREAM,
        generating(),
        sampler.Sampler._draws,
        "rows.owners, rows.depths",
        "0, rows.depths",
    ),
    "a prompt counts as running": (
        Rule.LEGAL_TRANSITION,
        drafting,
        decision.derive_facts,
        "running=bool(running)",
        "running=bool(scheduler.active)",
    ),
    "a draft runs past the token limit": (
        Rule.DRAFT_LEN,
        drafting,
        Scheduler.draft_room,
        "len(request.tokens) - 1",
        "len(request.tokens) + 2",
    ),
    "filler rows write to a request's page": (
        Rule.PADDING,
        on_cuda,
        GraphRunner.plan,
        "[RESERVED_PAGE * page_size]",
        "[batch.pages[0][0] * page_size]",
    ),
    "a freed page is lost": (
        Rule.PAGE_LEDGER,
        drafting,
        Ledger._give_back,
        "self.free.append(page)",
        "pass",
    ),
    "a request drafts before the drafter has its prompt": (
        Rule.CAUGHT_UP,
        generating(prompts=[[7], [9, 8] * 3], draft=TARGET, shape=Chain(1), chunk_tokens=3),
        stages.Draft.plan,
        " if not scheduler.is_behind(budget.request)",
        "",
    ),
    "the commit leaves out the root": (
        Rule.STATE_COMMIT,
        recurrent,
        Runner._run_target,
        "lengths[: len(slots)] + 1",
        "lengths[: len(slots)]",
    ),
    "a round is not committed when a chunk rides in it": (
        Rule.STATE_COMMIT,
        recurrent,
        Runner._run_target,
        "if entry.state]",
        "if entry.state and not plan.parts[1:]]",
    ),
    "the drafter takes a cache hit without its state": (
        Rule.STATE_COMMIT,
        resuming,
        ModelDrafter.catch_up,
        "self._model.load_and_save_states(plan.entries)",
        "pass",
    ),
    "a draft advances the drafter's state": (
        Rule.STATE_COMMIT,
        recurrent,
        level_batch,
        "[True]",
        "[False]",
    ),
    "a cache hit does not load its saved state": (
        Rule.STATE_COMMIT,
        resuming,
        Model.load_and_save_states,
        "if use.load]",
        "if False]",
    ),
    "a page goes back while the window still sees it": (
        Rule.PAGE_LEDGER,
        generating(target=windowed(TARGET, 20), prompts=[[9, 8] * 20]),
        WindowGroup.slide,
        "first - self.reach",
        "first",
    ),
    "the token after the accepted path is dropped": (
        Rule.ONE_COMMIT,
        short_drafts,
        read_back,
        '["tokens"][row] for row in rows',
        '["tokens"][row] for row in rows[:-1] or rows',
    ),
}


def test_the_mistakes_cover_every_rule_and_every_failure():
    assert {rule for rule, *_ in MISTAKES.values()} == set(Rule)
    assert {name[0] for name in MISTAKES} >= set("12345")


@pytest.mark.parametrize("run", dict.fromkeys(run for _, run, *_ in MISTAKES.values()))
@pytest.mark.slow
def test_the_runs_are_sound_without_a_mistake(run):
    run()


@pytest.mark.drafts_nothing
@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.slow
def test_the_rule_fires(name, plant, monkeypatch):
    rule, run, function, right, wrong = MISTAKES[name]
    first_text()
    monkeypatch.setattr(sampler, "STEPS", itertools.count(), raising=False)
    plant(function, right, wrong)
    with pytest.raises((RuleViolationError, FuzzFailureError)) as caught:
        run()
    error = caught.value
    assert (error.rule if isinstance(error, RuleViolationError) else error.name) == rule


@pytest.mark.drafter_fails
@pytest.mark.parametrize(
    ("wrong", "message"),
    [("1 / 0", "a drafter failed: ZeroDivisionError"), ("Drafts([[]] * plan.batch)", "nothing was drafted")],
)
def test_a_test_that_speculates_fails_with_a_broken_drafter(plant, wrong, message):
    plant(ModelDrafter.grow, "static_tree.grow(plan, levels, roots, self.forward, self._sampler)", wrong)
    with pytest.raises(AssertionError, match=message), drafters_must_work():
        drafting()
