"""Gemma 4's assistant, as transformers saves and runs it, against our engine's drafts."""

import functools
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from executor import Checkpoint, Head, SamplingParams
from executor.drafters import assistant as drafter
from executor.models.heads import assistant
from executor.runner.carry import Carry
from phases import Chain, DynamicTree, InvalidInputError, Rule, RuleViolationError, stages
from tests.executor.drafters.guesses import (
    TOLERANCES,
    assert_same_bits_however_it_runs,
    drafted_errors,
    errors,
    guesses_of,
)
from tests.executor.heads import HOT
from tests.executor.models.families import FAMILIES, SIZES, build, randomized
from tests.executor.models.nvfp4_checkpoints import load, store
from tests.executor.models.test_checkpoints import edit
from tests.executor.tiny import TREE, tiny_engine, tokens

LAYERS = {
    "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 3, "num_kv_shared_layers": 0,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False,
}  # fmt: skip
CLUSTERED = {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 6}
VOCABULARY = {"vocab_size": 64, "vocab_size_per_layer_input": 64}


class Pair:
    def __init__(self, directory, family, model_type="gemma4_assistant", **settings):
        self.target, self.directory = build(family, **VOCABULARY), directory / "assistant"
        self.target.save_pretrained(directory / "target")
        text = SIZES | FAMILIES[family] | VOCABULARY | LAYERS
        config = AutoConfig.for_model(model_type, text_config=text, backbone_hidden_size=128, **settings)
        self.assistant = randomized(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
        if clusters := self.assistant.masked_embedding:
            clusters.token_ordering.copy_(torch.arange(64) * 27 % 64)
        self.assistant.save_pretrained(self.directory)
        self.ours = Checkpoint.open(directory / "target"), Head.open(self.directory)
        self._after = functools.cache(self._after)

    def _after(self, text, drafted):
        """Return the assistant's output, and the KV that it read."""
        if drafted:
            last, shared = self._after(text, drafted[:-1])
            state = last.last_hidden_state
        else:
            ran = self.target.model(torch.tensor([text[:-1]]), use_cache=False, return_shared_kv_states=True)
            state, shared = ran.last_hidden_state[:, -1:], dict(ran.shared_kv_states)
            shared["sliding_attention"] = [part[:, :, -5:] for part in shared["sliding_attention"]]
        embedded = self.target.get_input_embeddings()(torch.tensor([(text + drafted)[-1:]]))
        inputs, position = torch.cat([embedded, state], -1), torch.tensor([[len(text) - 1]])
        return self.assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared), shared

    def oracle(self, text, drafted):
        """Transformers gives the tokens of the other clusters the least logit, and we rule them out."""
        logits = self._after(text, drafted)[0].logits[0, 0]
        return (
            logits.masked_fill(logits == logits.min(), -torch.inf)
            if self.assistant.masked_embedding
            else logits
        )


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("gemma"), "gemma4-small")


@pytest.mark.parametrize(
    ("backend", "shape", "overlap"),
    [("reference", DynamicTree(3, 2, 6), False), ("cpu", Chain(3), False), ("cuda", TREE, True)],
)
@pytest.mark.slow
def test_every_guess_is_the_oracles(pair, backend, shape, overlap):
    found = drafted_errors(backend, *pair.ours, pair.oracle, shape=shape, overlap=overlap)
    assert found[-1] < TOLERANCES[backend]


def test_clusters_of_tokens_and_keys_that_are_values_too(tmp_path):
    pair = Pair(
        tmp_path, "gemma4_unified", "gemma4_unified_assistant", tie_word_embeddings=False, **CLUSTERED
    )
    engine = tiny_engine("reference", pair.ours[0], draft=pair.ours[1], shape=TREE)
    guesses, *_ = guesses_of(engine, [[9, 8] * 6], HOT)
    assert errors(guesses, pair.oracle)[-1] < TOLERANCES["reference"]
    assert {int(guess.logits.isfinite().sum()) for guess in guesses.values()} == {48}

    store(pair.directory, load(pair.directory) | {assistant.TOKEN_ORDER: torch.zeros(64, dtype=torch.int64)})
    with pytest.raises(InvalidInputError, match="must list each token once"):
        tiny_engine("reference", pair.ours[0], draft=pair.ours[1])


def test_a_chain_is_the_one_that_transformers_proposes_after_a_decode(pair):
    engine = tiny_engine("reference", pair.ours[0], draft=pair.ours[1], shape=Chain(3))
    guesses, *_ = guesses_of(engine, [list(range(12))], SamplingParams(max_tokens=5, temperature=0))
    (text, drafted), guess = next(item for item in guesses.items() if len(item[0][1]) == 2)
    ids, settings = torch.tensor([text]), GenerationConfig(max_length=99, num_assistant_tokens=3)
    cache = pair.target(ids[:, :-2]).past_key_values
    ran = pair.target(ids[:, -2:-1], cache=cache, output_hidden_states=True, return_shared_kv_states=True)
    pair.assistant.generation_config = settings
    theirs = SinglePositionMultiTokenCandidateGenerator(
        pair.assistant, pair.target.get_input_embeddings(), settings
    )
    candidates, logits = theirs.get_candidates(ids, {}, ran, is_first_iteration=False, n_last_matches=0)
    assert candidates[0].tolist() == [*text, *drafted, guess.greedy_pick]
    torch.testing.assert_close(guess.logits, logits[0, -1], atol=1e-3, rtol=0)


def test_no_guess_depends_on_how_the_request_runs(pair):
    assert_same_bits_however_it_runs(*pair.ours, TREE)


SWAP = 'op.Save(1), op.Restore(1, (range(outer, 2 * outer), range(outer))), op.Linear((Weight("pre'
MISTAKES = {
    "the unnormed state is fed back": (
        assistant.AssistantConfig.describe,
        "op.Save(_HIDDEN),",
        "op.Save(_HIDDEN), op.Restore(0),",
    ),
    "the halves are swapped": (assistant.AssistantConfig.describe, 'op.Linear((Weight("pre', SWAP),
    "the layer is off by one": (assistant._cache_for, "alike[-1].cache", "alike[0].cache"),
    "the position is off by one": (drafter._row_by_row, "positions=kv_lens", "positions=None"),
    "the feature of a rejected token is kept": (
        Carry.last_rows_for,
        "self.lengths[indices].add(first_rows)",
        "self.backend.upload(last_rows_of(plan.entries))",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_shows(pair, plant, mistake):
    plant(*MISTAKES[mistake])
    engine = tiny_engine("cpu", pair.ours[0], draft=pair.ours[1], shape=Chain(3), overlap=True)
    assert errors(guesses_of(engine, [[9, 8] * 6], HOT)[0], pair.oracle)[-1] > 2 * TOLERANCES["cpu"]


def test_a_draft_without_the_targets_window_pages_breaks_a_rule(pair, plant):
    plant(stages._draft_entry, "if scheduler.drafter_reads_target_kv:", "if False:")
    with pytest.raises(RuleViolationError, match=Rule.PAGE_LEDGER):
        tokens(tiny_engine("cpu", pair.ours[0], draft=pair.ours[1]).generate([[9, 8] * 6], HOT))


@pytest.mark.parametrize(
    ("settings", "text", "message"),
    [
        ({"backbone_hidden_size": 64}, {}, "hidden size 64, and this has 128"),
        ({}, {"sliding_window": 7}, "with window 7, and the target has 1 KV head.* with window 5"),
        ({}, {"num_key_value_heads": 2}, "reads 2 KV head"),
        ({}, {"enable_moe_block": True}, "enable_moe_block"),
        (CLUSTERED | {"num_centroids": 7}, {}, "must divide"),
        (CLUSTERED, {}, "lacks the tensor masked_embedding"),
    ],
)
def test_an_assistant_that_does_not_fit_is_refused(pair, tmp_path, settings, text, message):
    spoiled = shutil.copytree(pair.directory, tmp_path / "spoiled")
    edit(spoiled / "config.json", text_config=pair.assistant.config.text_config.to_dict() | text, **settings)
    with pytest.raises(InvalidInputError, match=message):
        tiny_engine("cpu", pair.ours[0], draft=Head.open(spoiled))
