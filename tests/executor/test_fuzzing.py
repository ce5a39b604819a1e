"""The fuzzer that drives the toy, on the real executor and all three back ends."""

import attrs
import pytest
from hypothesis import strategies as st

from executor.backends.cpu.model import CpuModel
from executor.drafters import dynamic_tree, static_tree
from executor.runner.runner import Runner
from executor.sampling.sampler import Sampler
from executor.testing import targets
from phases import SamplingParams
from phases.fuzz import (
    Case,
    DrafterKind,
    DrafterSetup,
    FuzzFailureError,
    Setup,
    Submit,
    replay,
    search,
    strategies,
)
from phases.toy.situations import Situation
from tests.executor.backends.cuda.stand_in import stand_in_backend


class StandInCuda(targets.Cuda):
    def backend(self, setup):
        return stand_in_backend(graphs=bool(setup.batch_sizes))


@pytest.mark.parametrize(
    ("target", "examples"), [(targets.Reference, 15), (targets.Cpu, 50), (StandInCuda, 5)]
)
@pytest.mark.slow
def test_nothing_is_found(target, examples):
    findings = search(target(), seed=0, examples=examples)
    assert findings.failure is None, findings.failure


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "gemma2", "sliding_window": 3, "attn_logit_softcapping": 2.0},
        {"model_type": "granitemoe", "num_local_experts": 5, "attention_multiplier": 0.2},
    ],
    ids=["windows", "experts"],
)
@pytest.mark.slow
def test_no_bit_changes_in_other_families(settings):
    findings = search(targets.Cpu(**settings), seed=1, examples=20)
    assert findings.failure is None, findings.failure


@pytest.mark.parametrize(
    ("target", "situations"),
    [
        (
            targets.CpuHybrid,
            {Situation.REJECTION, Situation.PLAIN_ROUND, Situation.CACHE_HIT, Situation.DRAFT},
        ),
        (targets.CpuWindowed, {Situation.FREED_WINDOW}),
    ],
)
@pytest.mark.slow
def test_no_bit_changes_with_states_or_windows(target, situations):
    def has_met_all(tally):
        return tally.examples >= 8 and situations <= set(tally.met)

    findings = search(target(), setups=strategies.hybrids(strategies.setups(max_ranks=1)), stop=has_met_all)
    assert findings.failure is None, findings.failure
    assert has_met_all(findings.tally)


@pytest.mark.slow
def test_a_plain_round_that_reads_a_stale_state_is_found(monkeypatch):
    """The accepted path is committed only as the next verify starts, which a decode does not do."""
    pending, commit, verify = [], CpuModel.commit, Runner.verify

    def commit_and_verify(runner, plan):
        while pending:
            commit(*pending.pop())
        return verify(runner, plan)

    def run(max_tokens):
        pending.clear()
        request = Submit((1, 2), SamplingParams(max_tokens=max_tokens, ignore_eos=True))
        replay(target, Case(Setup(drafter=DrafterSetup(kind=DrafterKind.MODEL)), (request,)))

    target = targets.CpuHybrid()
    monkeypatch.setattr(CpuModel, "commit", lambda *arguments: pending.append(arguments))
    monkeypatch.setattr(Runner, "verify", commit_and_verify)
    run(7)  # Two verifies give six tokens after the first, and no decode follows.
    with pytest.raises(FuzzFailureError, match=r"state-commit .* in DECODE, the states cover \[5\] tokens"):
        run(8)


@pytest.mark.parametrize(
    ("target", "change"),
    [
        (targets.CpuHybrid, (Runner._run_target, "paths[: len(slots)]", "paths[: len(slots)].clamp(max=1)")),
        (targets.CpuWindowed, (Runner._compact, "(None, *self.capabilities.windows)", "(None,)")),
    ],
    ids=["a state takes a rejected sibling", "a window keeps a rejected sibling"],
)
@pytest.mark.slow
def test_a_mistake_that_keeps_the_lengths_right_is_found(plant, target, change):
    plant(*change)
    setup = Setup(drafter=DrafterSetup(kind=DrafterKind.MODEL), tree=BUSHY)
    failure = search(target(), setups=st.just(setup), examples=20).failure
    assert failure.name in ("same-tokens", "same-logprobs", "never-rejected")


@pytest.mark.slow
def test_a_path_whose_kv_is_not_moved_is_found(monkeypatch):
    monkeypatch.setattr(Runner, "_compact", lambda *arguments: None)
    assert search(targets.Cpu(), seed=0, examples=400, setups=strategies.setups()).failure is not None


BUSHY = ((0,), (1,), (2,), (0, 0), (1, 0), (2, 0))
SIBLINGS = "(trees.parents[:, :, None] == trees.parents[:, None]).tril()"
MISTAKES = {
    "a head's features ignore the accepted path": (
        ("same-drafts", DrafterKind.HEAD, None),
        (Runner._compact, "paths[indices, steps]", "steps"),
    ),
    "a static tree's nodes see their siblings in the drafter": (
        ("same-drafts", DrafterKind.MODEL, None),
        (
            static_tree.levels,
            "sees[1 + node][other] for",
            "(other < node and shape.parents[node] == shape.parents[other]) or sees[1 + node][other] for",
        ),
    ),
    "a dynamic tree's nodes see their siblings in the drafter": (
        ("same-drafts", DrafterKind.MODEL, (2, 3, 12)),
        (
            dynamic_tree.grow,
            "states_of(above), mask,",
            "states_of(above), mask | (torch.arange(mask.shape[1]) < slot[:, None]),",
        ),
    ),
    "nodes see their siblings in the target": (
        ("same-tokens same-logprobs", DrafterKind.HEAD, None),
        (Runner._run_target, "inputs.mask if", f"inputs.mask | {SIBLINGS}.flatten(0, 1)[trees.filled] if"),
    ),
    "no run applies a bias or a penalty": (
        ("same-tokens", DrafterKind.STATELESS, None),
        (Sampler._edited, "process(logits, rows, self.eos_token_ids, self.histories)", "logits"),
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.drafts_nothing
@pytest.mark.slow
def test_a_planted_mistake_is_found(plant, mistake):
    """The set-ups all have the drafter and a tree that the mistake needs, to keep the search short."""
    (names, kind, dynamic), change = MISTAKES[mistake]
    plant(*change)
    fixed = {
        "drafter": DrafterSetup(kind=kind),
        "tree": BUSHY,
        "dynamic": dynamic,
        "timings": 0,
        "mixed": False,
    }
    setups = st.builds(lambda setup: attrs.evolve(setup, **fixed), strategies.setups(max_ranks=1))
    assert search(targets.Cpu(), examples=100, setups=setups).failure.name in names.split()
