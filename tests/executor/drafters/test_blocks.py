"""Block drafters inside the engine, on every back end. `test_blocks_against_authors.py` has their oracles."""

import attrs
import pytest
import torch

from executor import Checkpoint, Head, SamplingParams
from executor.backends.cpu.loading import build_program
from executor.backends.cuda.attention import PagedAttention
from executor.backends.cuda.convolution import convolve_block
from executor.backends.reference import ReferenceBackend
from executor.drafters import block_heads
from executor.drafters.frontier import Frontier
from executor.models import operations as op
from executor.models.random import RandomWeights
from executor.testing.shadow import ShadowedBackend
from phases import Chain, DynamicTree, InvalidInputError, Phase, RuleViolationError
from phases.planner import Prices
from tests.executor.drafters.block_guesses import record_blocks
from tests.executor.models.families import FAMILIES, SIZES
from tests.executor.tiny import BACKENDS, CONFIG, TARGET, TREE, tiny_engine, tokens

DFLASH = CONFIG | {
    "model_type": "qwen3", "architectures": ["DFlashDraftModel"], "block_size": 5, "mask_token_id": 60,
    "target_layer_ids": [0, 1],
}  # fmt: skip
# Its window has a page group, and is not causal.
DFLASH_2 = DFLASH | {
    "architectures": ["DFlash2DraftModel"], "selector_rank": 8, "selector_top_k": 40, "conv_kernel_size": 3,
    "layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 6,
    "is_causal": False, "attention_bias": True,
}  # fmt: skip
DSPARK = DFLASH | {
    "architectures": ["Qwen3DSparkModel"], "markov_rank": 8, "markov_head_type": "rnn",
    "enable_confidence_head": True, "confidence_head_with_markov": True, "block_size": 4,
}  # fmt: skip
PROMPTS = [[1, 2, 3, 4, 5, 1, 2, 3], [7], [9, 8] * 6]
HOT = SamplingParams(max_tokens=14, temperature=2.0, seed=3, logprobs=1)
TIGHT = {"chunk_tokens": 5, "kv_tokens": 28}  # Prompts go in chunks, and a request is preempted.


def observed(engine):
    engine.loop.observers.append((steps := []).append)
    return steps


@pytest.mark.parametrize(("settings", "shape"), [(DFLASH_2, TREE), (DSPARK, Chain(4))])
def test_on_cpu_no_bit_of_a_guess_depends_on_chunks_preemption_or_a_cache_hit(settings, shape, monkeypatch):
    record, head = record_blocks(monkeypatch), Head.random(settings)
    alone = tiny_engine(draft=head, shape=shape, prefix_cache=False, max_batch=1)
    text = tokens(alone.generate(PROMPTS, HOT))
    assert text == tokens(tiny_engine().generate(PROMPTS, HOT))
    expected = {(guess.text, guess.drafted): guess.logits for guess in record.guesses}

    record.guesses.clear()
    steps = observed(tight := tiny_engine(draft=head, shape=shape, overlap=True, **TIGHT))
    assert tokens(tight.generate(PROMPTS, HOT)) == text
    extends = [entry for step in steps if step.plan.phase == Phase.EXTEND for entry in step.plan.entries]
    assert any(len(entry.tokens) > entry.prompt_len for entry in extends), "nothing was preempted"
    shared = [guess for guess in record.guesses if (guess.text, guess.drafted) in expected]
    assert len(shared) > len(record.guesses) / 2
    assert all(guess.logits.equal(expected[guess.text, guess.drafted]) for guess in shared)

    cached, long = tiny_engine(draft=head, shape=shape), [[9, 8, 7] * 10]
    runs = []
    for _ in range(2):
        record.guesses.clear()
        (result,) = cached.generate(long, HOT)
        runs.append(torch.stack([guess.logits for guess in record.guesses]))
    assert result.stats.cached_tokens > 0
    assert runs[0].equal(runs[1])


def worst_error(backend):
    """The second prompt runs into the context's end, which cuts its blocks. A block spans tasks on cpu."""
    head = Head.random(DFLASH_2 | {"block_size": 6, "num_attention_heads": 16, "max_position_embeddings": 28})
    shadowed = ShadowedBackend(BACKENDS[backend](), ReferenceBackend())
    steps = observed(engine := tiny_engine(shadowed, draft=head, shape=Chain(3), max_batch=2))
    tokens(engine.generate([[7], [9, 8] * 10], attrs.evolve(HOT, max_tokens=10)))
    scratches = [{o.scratch for o in step.plan.orders} for step in steps if step.plan.phase == Phase.DRAFT]
    assert any(len(own) > 1 for own in scratches)
    assert shadowed.errors.keys() >= {Phase.DRAFT, Phase.VERIFY}
    return max(shadowed.errors.values())


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
@pytest.mark.slow
def test_a_back_end_computes_what_the_reference_does(backend):
    assert worst_error(backend) < 0.05


def test_a_convolution_that_reaches_into_another_request_shows(plant):
    plant(convolve_block, "offsets[:, None] >= tap", "offsets[:, None] >= 0")
    assert worst_error("cuda") > 0.1


@pytest.mark.parametrize(
    ("backend", "function", "right", "wrong"),
    [
        ("cpu", build_program, "settings.causal", "True"),
        ("cuda", PagedAttention.plan, "self._settings.causal and ", ""),
    ],
)
@pytest.mark.drafts_nothing
def test_a_back_end_that_masks_the_block_breaks_a_rule(plant, backend, function, right, wrong):
    plant(function, right, wrong)
    with pytest.raises(RuleViolationError, match=r"plan-before-run.*causal=True"):
        worst_error(backend)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (op.ConvolveBlock, lambda own: attrs.evolve(own, side=0, buffer=1), "sides, taps, groups"),
        (op.Append, lambda own: op.Append(attrs.evolve(own.layer, kv_heads=1)), "keys and values"),
        (op.Embed, lambda own: op.StartBlock(5), "only once"),
        (op.Embed, lambda own: op.Restore(1), "before it is filled"),
    ],
)
def test_cpu_refuses_a_block_whose_operations_do_not_fit_together(kind, change, message):
    description = Head.random(DFLASH_2).config.describe()
    operations = tuple(change(own) if isinstance(own, kind) else own for own in description.operations)
    with pytest.raises(ValueError, match=message):
        BACKENDS["cpu"]().load(attrs.evolve(description, operations=operations), RandomWeights())


@pytest.mark.slow
def test_on_cuda_a_round_replays_one_graph_for_the_block_and_waits_once():
    engine = tiny_engine("cuda", draft=Head.random(DSPARK), shape=DynamicTree(3, 2, 5), max_batch=1)
    backend, steps = engine.backend, observed(engine)
    backend.gpu.waits = 0
    tokens(engine.generate([[1] * 12], HOT))
    assert backend.eager == {Phase.EXTEND: 1, Phase.DRAFT_EXTEND: 1}  # The prompt, for each model.
    assert backend.replayed[Phase.DRAFT] == sum(step.plan.phase == Phase.DRAFT for step in steps)
    assert backend.gpu.waits == sum(bool(step.plan.picking) for step in steps)


@pytest.mark.parametrize(("family", "shape"), [("qwen3_5", TREE), ("gemma4-small", Chain(4)), ("lfm2", None)])
def test_with_lookup_on_recurrent_and_windowed_targets_no_bit_changes(family, shape):
    target = Checkpoint.random(SIZES | FAMILIES[family])
    head = Head.random(DSPARK | {"hidden_size": SIZES["hidden_size"]})
    options = {"draft_quantize": "auto", "shape": shape, "overlap": True, **TIGHT}
    plain = tiny_engine(target=target).generate(PROMPTS, HOT)
    steps = observed(engine := tiny_engine(target=target, draft=["lookup", head], **options))
    drafted = engine.generate(PROMPTS, HOT)
    assert (tokens(drafted), [r.logprobs for r in drafted]) == (tokens(plain), [r.logprobs for r in plain])
    sources = {
        s for step in steps if step.plan.phase == Phase.VERIFY for s in step.plan.proposal.sources.values()
    }
    assert shape is None or "dspark" in sources


def test_beside_the_cheap_head_only_a_shortlist_gets_its_markov_bias(monkeypatch):
    wide, record = {"vocab_size": 8192}, record_blocks(monkeypatch)
    target, head = Checkpoint.random(CONFIG | wide), Head.random(DSPARK | wide)
    roots = []
    for quantize in (None, "int8"):
        record.guesses.clear()
        tiny_engine(target=target, draft=head, draft_quantize=quantize).generate(PROMPTS[:1], HOT)
        roots.append(record.guesses[0].logits)
    exact, cheap = roots
    assert exact.isfinite().all()
    assert cheap.isfinite().sum() == block_heads.CHEAP_SHORTLIST
    best = exact.topk(5).indices
    assert torch.allclose(cheap[best], exact[best], atol=0.1)


def test_the_embedding_and_the_head_are_held_once():
    _, drafter = Head.random(DFLASH).pair_with(TARGET)
    assert set(drafter.description.borrowed.values()) == {
        TARGET.description.embedding,
        TARGET.description.output_head,
    }


@pytest.mark.parametrize(("bias", "nodes"), [(20.0, 4), (0.85, 2), (-20.0, 1)])
def test_as_much_of_a_block_is_verified_as_its_confidence_pays_for(bias, nodes, monkeypatch):
    """Each node costs 0.4 tokens. At a confidence of 0.7, the first three are worth 0.7, 0.49 and 0.34."""
    head = Head.random(DSPARK)
    sure = {
        "confidence_head.proj.weight": torch.zeros(1, 72),
        "confidence_head.proj.bias": torch.tensor([bias]),
    }
    tensors = {**head.open_tensors(), **sure}
    engine = tiny_engine(draft=attrs.evolve(head, open_tensors=lambda: tensors), shape=DynamicTree(4, 1, 4))
    drafter, prices = engine.loop.executor._drafter, Prices((0.4, 0.8, 1.2, 1.6), 0.0)
    propose = drafter.propose

    def priced(plan):
        return propose(attrs.evolve(plan, orders=tuple(attrs.evolve(o, prices=prices) for o in plan.orders)))

    monkeypatch.setattr(drafter, "propose", priced)
    steps = observed(engine)
    tokens(engine.generate(PROMPTS[:1], HOT))
    assert next(step.plan.runtime_draft_len for step in steps if step.plan.phase == Phase.VERIFY) == nodes


def test_a_nodes_other_children_share_what_its_confidence_leaves():
    chances = torch.tensor([[0.5, 0.25, 0.125], [1.0, 0.0, 0.0]])
    weighed = Frontier(chances, confidence=torch.tensor([0.8, 0.4])).weigh(chances.log()).exp()
    assert torch.allclose(weighed, torch.tensor([[0.8, 0.1, 0.05], [0.4, 0.0, 0.0]]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mask_token_id": None}, "mask_token_id"),
        ({"mask_token_id": 61}, "mask_token_id"),
        ({"block_size": 1}, "block_size"),
        ({"block_size": 10**9}, "block_size"),
        ({"target_layer_ids": [1, 0]}, "ascending"),
        ({"target_layer_ids": None}, "num_target_layers"),
        ({"target_layer_ids": [0, 2]}, "output of layer 2"),
        ({"hidden_size": 32}, "hidden size 32"),
        ({"model_type": "gemma4_text"}, "architecture 'gemma4_text'"),
        ({"is_causal": "no"}, "true or false"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"dflash_config": {"projector_type": "domino"}}, "domino"),
        ({"dflash_config": {"something_new": True}}, "something_new"),
        ({"markov_rank": 4, "markov_head_type": "lstm"}, "markov_head_type"),
        ({"enable_confidence_head": True, "confidence_head_with_markov": True}, "markov_rank"),
        (DFLASH_2 | {"conv_group_size": 7}, "conv_group_size"),
        (DFLASH_2 | {"selector_top_k": 62}, "selector_top_k"),
        (DFLASH_2 | {"sliding_window": 4}, "whole block"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(settings, message):
    with pytest.raises(InvalidInputError, match=message):
        Head.random(DFLASH | settings).pair_with(TARGET)
