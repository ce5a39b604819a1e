"""A wrong block drafter leaves the text as it is, so these compare its guesses with its authors'."""

import functools
import importlib
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen3Config, Qwen3ForCausalLM

from executor import Engine, SamplingParams
from executor.backends.gumbel import noise
from executor.models.heads import block
from executor.runner.runner import Runner
from phases import Chain, DynamicTree, Phase
from phases.contract.noise import noise_key
from tests.executor.drafters import block_oracles as oracles
from tests.executor.drafters.block_guesses import record_blocks
from tests.executor.drafters.block_oracles import BLOCK, MASK, SECOND, SLIDING, SOME_TOKENS, randomized
from tests.executor.tiny import CONFIG, TREE, tokens

pytestmark = [pytest.mark.filterwarnings("ignore:flash_attn", "ignore:.*deprecated"), pytest.mark.slow]

TOLERANCE = 1e-3
PROMPT = [5, 9, 2, 7, 7, 30, 1, 44]
# A drafter shares the target's noise, so at a high temperature even a random one is often accepted.
HOT = SamplingParams(max_tokens=16, temperature=2.0, seed=3)
WINDOW = SLIDING | {"sliding_window": 6}
# In training, `speculators` counts a window from the first row of a block, so this one holds the whole text.
WIDE = SLIDING | {"sliding_window": 64}
SCALES = {"input_embedding_scale": 3.0, "output_multiplier": 0.7, "final_logit_softcapping": 2.0}
CONFIDENT = {"enable_confidence_head": True, "confidence_head_with_markov": True}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 3.0, "original_max_position_embeddings": 32}


def as_published(target, directory):
    """Published DFlash 2 files name the codebooks without a suffix."""
    run, path = oracles.dflash(target, directory, SECOND), directory / "model.safetensors"
    save_file({name.replace("codebook.weight", "codebook"): t for name, t in load_file(path).items()}, path)
    return run


def as_deepseeks(target, directory):
    """DeepSeek's configs have another name, and no nested object."""
    run, path = oracles.specforge_dspark(target, directory, CONFIDENT), directory / "config.json"
    config = json.loads(path.read_text())
    nested = {name: value for name, value in config.pop("dflash_config").items() if name != "projector_type"}
    path.write_text(json.dumps(config | nested | {"architectures": ["Qwen3DSparkModel"]}))
    return run


def making(make, *arguments, **settings):
    return lambda target, directory: make(target, directory, *arguments, **settings)


DRAFTERS = {
    "dflash": making(oracles.dflash, {}),
    "dflash-scales": making(oracles.dflash, SCALES, attention_bias=True, rope_parameters=YARN),
    "dflash-causal-window": making(oracles.dflash, {"target_layer_ids": [1, 3]}, **WINDOW),
    "dflash-two-way-window": making(oracles.dflash, {"block_size": 6}, **WINDOW, is_causal=False),
    "dflash-usual-layer": making(oracles.dflash, {"target_layer_ids": None}, num_hidden_layers=1),
    "dflash2": making(oracles.dflash, SECOND | SCALES, is_causal=True),
    "dflash2-published": as_published,
    "dspark-deepseek": as_deepseeks,
    "dspark-gated": making(
        oracles.specforge_dspark, {"markov_head_type": "gated", "confidence_head_alpha": 1}
    ),
    "dspark-rnn": making(oracles.specforge_dspark, {"markov_head_type": "rnn"}),
    "speculators-dflash": making(oracles.speculators, "dflash", WIDE, draft_vocab_size=len(SOME_TOKENS)),
    "speculators-dflash2": making(oracles.speculators, "dflash2", WIDE, **SECOND),
    "speculators-dspark": making(
        oracles.speculators,
        "dspark",
        {"model_type": "llama"},
        markov_rank=12,
        draft_vocab_size=len(SOME_TOKENS),
    ),
    "speculators-dspark-rnn": making(
        oracles.speculators, "dspark", markov_rank=12, markov_head_type="rnn", sample_from_anchor=False
    ),
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = randomized(Qwen3ForCausalLM(Qwen3Config(**CONFIG | {"num_hidden_layers": 4})))
    model.save_pretrained(directory := tmp_path_factory.mktemp("target"))
    return model.requires_grad_(False), directory


@pytest.fixture
def compare(target, tmp_path, monkeypatch):
    """Gives the worst difference of a logit or a confidence, and the count of chains that differ."""

    @torch.no_grad()
    def run(name, shape=Chain(8)):  # noqa: B008
        model, directory = target
        oracle, record = DRAFTERS[name](model, tmp_path), record_blocks(monkeypatch)
        options = {"backend": "reference", "shape": shape, "chunk_tokens": 3, "overlap": True}
        (result,) = Engine.from_pretrained(directory, draft=tmp_path, **options).generate([PROMPT], HOT)
        assert 0 < result.stats.accepted < result.stats.drafted
        states = model(torch.tensor([PROMPT + tokens([result])[0]]), output_hidden_states=True).hidden_states
        expect = functools.cache(lambda text, drafted: oracle(states, list(text), list(drafted)))
        worst = max(difference(guess, expect(guess.text, guess.drafted)) for guess in record.guesses)
        if not shape.is_chain:
            return worst, 0
        assert len(record.proposals[0][1]) >= BLOCK - 1
        return worst, sum(ours != chain(expect, entry, len(ours)) for entry, ours in record.proposals)

    return run


def difference(guess, expected):
    if guess.logits.isfinite().nonzero().flatten().tolist() != sorted(expected.tokens.tolist()):
        return torch.inf
    logits = guess.logits[expected.tokens]
    worst = float(
        ((logits.log_softmax(0) if expected.is_normalized else logits) - expected.logits).abs().max()
    )
    assert worst >= 0  # It is not NaN.
    assert (guess.confidence is None) == (expected.confidence is None)
    return (
        worst if guess.confidence is None else max(worst, abs(float(guess.confidence - expected.confidence)))
    )


def chain(expect, entry, length):
    """Draw from the oracle's logits with the target's noise."""
    drafted = ()
    for position in range(entry.start, entry.start + length):
        expected = expect(tuple(entry.tokens), drafted)
        noises = noise(torch.tensor([noise_key(entry.seed, position)]), expected.tokens[None])[0]
        drafted += (int(expected.tokens[(expected.logits / HOT.temperature + noises).argmax()]),)
    return list(drafted)


@pytest.mark.parametrize("name", DRAFTERS)
def test_logits_and_proposals_match_over_rounds_with_rejections(compare, name):
    worst, other_chains = compare(name)
    assert worst < TOLERANCE
    assert other_chains == 0


@pytest.mark.parametrize(("name", "shape"), [("dflash2", TREE), ("dspark-rnn", DynamicTree(4, 2, 8))])
def test_logits_match_at_every_node_of_a_tree(compare, name, shape):
    assert compare(name, shape)[0] < TOLERANCE


@pytest.mark.parametrize(
    ("function", "right", "wrong", "shape"),
    [
        (block._taps, "layer + 1 for", "layer for", Chain(4)),
        (block.BlockConfig._attend, "index in self.causal_layers", "True", Chain(4)),
        (Runner._compact, "if features is not None", "if False", TREE),
    ],
    ids=["a layer id off by one", "a causal mask within the block", "features of rejected tokens kept"],
)
def test_a_planted_mistake_shows(compare, plant, function, right, wrong, shape):
    plant(function, right, wrong)
    assert compare("dflash", shape)[0] > 30 * TOLERANCE


def test_a_fitted_drafter_reaches_the_accepted_length_of_its_authors_loop(target, tmp_path, monkeypatch):
    """SpecForge fits it to the target's greedy text, and the `dflash` package then generates with it."""
    model, directory = target
    training = importlib.import_module("specforge.algorithms.common.dflash_family_model")
    authors = importlib.import_module("dflash.model")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        texts = model.generate(torch.randint(MASK, (6, 4)), max_new_tokens=36, do_sample=False)
        states = model(texts, output_hidden_states=True).hidden_states
        draft = training.DFlashDraftModel(oracles.authors_config({}, num_hidden_layers=1))
        features = authors.extract_context_feature(states, draft.target_layer_ids)
        parts = draft, model.lm_head, model.get_input_embeddings()
        trainer = training.OnlineDFlashModel(*parts, MASK, BLOCK, "sdpa", 8, objective_chunk_blocks=0)
        optimizer = torch.optim.Adam(draft.parameters(), 0.01)
        for _ in range(80):
            optimizer.zero_grad()
            trainer(texts, features, torch.ones(texts.shape))[0].backward()
            optimizer.step()
    draft.save_pretrained(tmp_path)

    monkeypatch.setattr(authors, "_cuda_time", lambda: 0.0)
    loaded, rounds, prompts = authors.DFlashDraftModel.from_pretrained(tmp_path), 6, texts[:4, :4]
    theirs = [
        authors.dflash_generate(loaded, model, prompt[None], 2 + rounds * BLOCK, None, return_stats=True)
        for prompt in prompts
    ]
    engine = Engine.from_pretrained(directory, draft=tmp_path, backend="reference", shape=Chain(BLOCK - 1))
    engine.loop.observers.append((steps := []).append)
    tokens(engine.generate(prompts.tolist(), SamplingParams(max_tokens=2 + rounds * BLOCK, temperature=0)))
    verifies = [step for step in steps if step.plan.phase == Phase.VERIFY][:rounds]
    ours = sum(len(pick.tokens) for step in verifies for pick in step.picks) / (rounds * len(prompts))
    expected = sum(sum(run.acceptance_lengths[:rounds]) for run in theirs) / (rounds * len(prompts))
    print(f"tokens a round: {ours:.2f} here, and {expected:.2f} in dflash")
    assert 2 < expected < BLOCK - 0.5
    assert ours == pytest.approx(expected, rel=0.02)
