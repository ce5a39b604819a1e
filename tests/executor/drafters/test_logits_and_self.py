"""Transformers gives the logits here, so every draft is held against a model that we did not write."""

import copy

import attrs
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.tiny_model import write_tiny_model
from executor import Checkpoint, LogitsDrafter, SamplingParams
from executor.backends.cpu.model import CpuModel
from executor.models.self_draft import SelfDraft
from phases import Chain, DraftOutcome, DynamicTree, InvalidInputError
from tests.executor.models.families import FAMILIES, SIZES
from tests.executor.tiny import CONFIG, PROMPTS, TARGET, TREE, every_backend, tiny_engine, tokens

SAMPLED = SamplingParams(max_tokens=12, temperature=1.0, seed=5, ignore_eos=True)


class Transformers(LogitsDrafter):
    def __init__(self, model):
        self.model = model

    def logits(self, nodes):
        return torch.stack(
            [self.model(torch.tensor([n.tokens]), use_cache=False).logits[0, -1] for n in nodes]
        )


class Fixed(LogitsDrafter):
    def __init__(self, answer):
        self.answer = answer

    def logits(self, nodes):
        return self.answer(len(nodes))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = write_tiny_model(tmp_path_factory.mktemp("tiny"))
    return Checkpoint.open(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def proposals(engine, params):
    seen = []

    def note(step):
        if isinstance(step.outcome, DraftOutcome):
            drafts, counts = step.outcome.proposal.handle, step.outcome.proposal.counts.values()
            for buffer in (drafts.tokens, drafts.tokens if drafts.parents is None else drafts.parents):
                seen.append([row[:count] for row, count in zip(buffer.tolist(), counts, strict=True)])

    engine.observe(note)
    tokens(engine.generate(PROMPTS[:2], params))
    return seen


@pytest.mark.parametrize("filters", [{}, {"top_p": 0.8, "repetition_penalty": 1.5}])
def test_the_target_as_a_users_drafter_is_always_accepted_when_sampling(models, filters):
    engine = tiny_engine("reference", models[0], draft=Transformers(models[1]), shape=Chain(4))
    for result in engine.generate(PROMPTS, attrs.evolve(SAMPLED, **filters)):
        assert (result.stats.accepted, result.stats.drafted, result.stats.drafter_failures) == (8, 8, 0)


@pytest.mark.parametrize("shape", [TREE, DynamicTree(3, 2, 5)], ids=["static", "dynamic"])
def test_the_targets_own_layer_proposes_what_transformers_does_with_that_layer_alone(models, shape):
    cut = copy.deepcopy(models[1])
    del cut.model.layers[0]
    ours, theirs = (
        proposals(
            tiny_engine("reference", models[0], draft=draft, shape=shape), attrs.evolve(SAMPLED, max_tokens=8)
        )
        for draft in ("self:1", Transformers(cut))
    )
    assert ours == theirs != []


def test_the_planner_learns_what_a_users_logits_cost():
    engine = tiny_engine(draft=Fixed(lambda rows: torch.zeros(rows, 50, dtype=torch.float64)), shape=None)
    (result,) = engine.generate(PROMPTS[:1], attrs.evolve(SAMPLED, temperature=100.0))
    assert result.stats.accepted > 0
    assert engine.loop.scheduler.costs.drafter(1) > 0


@pytest.mark.drafter_fails
@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (lambda rows: rows / 0, ZeroDivisionError, "division"),
        (lambda rows: [[0.0] * 61] * rows, InvalidInputError, "not list"),
        (lambda rows: torch.zeros(rows + 1, 61), InvalidInputError, r"\(2, 61\)"),
        (lambda rows: torch.full((rows, 61), torch.nan), InvalidInputError, "NaN"),
    ],
)
def test_a_failure_is_counted_or_else_raised(answer, error, message):
    (result,) = tiny_engine(draft=Fixed(answer)).generate(PROMPTS[:1], SAMPLED)
    assert (result.stats.drafter_failures, result.stats.drafted) == (1, 0)
    strict = tiny_engine(draft=Fixed(answer), raise_drafter_errors=True)
    with pytest.raises(error, match=message):
        strict.generate(PROMPTS[:1], SAMPLED)
    assert tokens(strict.generate(PROMPTS[:1], attrs.evolve(SAMPLED, speculate=False))) == tokens([result])


@every_backend
@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.slow
def test_a_target_that_drafts_for_itself_reads_no_matrix_twice(backend, experts):
    mixture = {
        "model_type": "qwen3_moe",
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
    }
    target, read = Checkpoint.random(CONFIG | mixture) if experts else TARGET, []
    source = target.open_weights()

    class Noting:
        def read(self, weight):
            read.extend([weight] * (len(weight.shape) > 1))
            return source.read(weight)

    engine = tiny_engine(backend, attrs.evolve(target, open_weights=Noting), draft="self:0,1", max_batch=1)
    assert len(read) == len(set(read)) > 0
    (result,) = engine.generate(PROMPTS[:1], attrs.evolve(SAMPLED, max_tokens=7))
    assert attrs.astuple(result.stats.by_drafter["self"]) == (1, 5, 5)
    if isinstance(model := engine.loop.executor._drafter._model, CpuModel):
        assert model.weight_bytes == 0


@pytest.mark.parametrize(("family", "layers"), [("qwen3_5", "0,2"), ("lfm2", "1-2"), ("gemma4-small", "0-1")])
def test_some_layers_of_a_hybrid_draft_without_changing_the_output(family, layers):
    engine = tiny_engine(
        "cpu", Checkpoint.random(SIZES | FAMILIES[family]), draft=f"self:{layers}", shape=TREE
    )
    plain, drafted = (
        engine.generate(PROMPTS[:1], attrs.evolve(SAMPLED, speculate=on)) for on in (False, True)
    )
    assert tokens(plain) == tokens(drafted)


@pytest.mark.parametrize("layers", ["", "1-0", "1,0", "0-1,1", "a", "-1", "2", "0-999999"])
def test_wrong_layers_are_refused(layers):
    with pytest.raises(InvalidInputError, match="layers"):
        tiny_engine(draft=f"self:{layers}")


def test_a_layer_that_shares_kv_needs_the_one_that_writes_it():
    target = Checkpoint.random(SIZES | FAMILIES["gemma4-small"])
    with pytest.raises(InvalidInputError, match=r"needs layer \d too"):
        SelfDraft.parse(f"self:{target.description.layers - 1}").pair_with(target)
