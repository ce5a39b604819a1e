import json
from fractions import Fraction

import pytest
import torch
from safetensors.torch import save_file

from executor import Checkpoint, Head
from executor.models.head import HeadWeights
from executor.models.weights import Weight
from phases import Chain, DynamicTree, InvalidInputError
from tests.executor.heads import HEAD, HEAD_CONFIG, HOT, TARGET, TARGET_CONFIG, record_guesses
from tests.executor.models.families import FAMILIES, SIZES
from tests.executor.tiny import tiny_engine

TAPS = "eagle_aux_hidden_state_layer_ids"


def saved(directory, settings=(), tensors=()):
    """A tensor of None is left out."""
    (directory / "config.json").write_text(json.dumps({"model_type": "llama"} | HEAD_CONFIG | dict(settings)))
    kept = {name: t for name, t in (HEAD.open_tensors() | dict(tensors)).items() if t is not None}
    save_file(kept, directory / "model.safetensors")
    return directory


def load(directory, target=TARGET, **options):
    """Nothing may be loaded before a refusal."""

    def progress(*arguments):
        pytest.fail("a weight was read")

    return tiny_engine("reference", target, draft=Head.open(directory), progress=progress, **options)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"hidden_size": 128}, "hidden size 64, and this has 128"),
        ({"vocab_size": 70}, "vocabulary size 61, and this has 70"),
        ({"num_hidden_layers": 4}, r"taps layers \[2, 2, 1\].*layer count of 4"),
    ],
)
def test_a_head_for_another_target_is_refused(tmp_path, target, message):
    with pytest.raises(InvalidInputError, match=message):
        load(saved(tmp_path), Checkpoint.random(TARGET_CONFIG | target))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eagle_config": {TAPS: [1, 15, 28]}}, r"taps layers \[2, 16, 29\].*layer count of 8"),
        ({TAPS: [1, -1]}, TAPS),
        ({TAPS: "2,4,5"}, TAPS),
        ({"parallel_drafting": True}, "parallel_drafting"),
        ({"eagle_config": {"use_mtp_layernorm": True}}, "use_mtp_layernorm"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"eagle_config": [1]}, "eagle_config must be"),
        ({"fc_norm": "false"}, "fc_norm must be true or false"),
        ({"fc_norm": True, "norm_before_fc": True}, "together"),
        ({"fc_norm": True}, r"lacks the tensor fc_norm\.0\.weight"),
        ({"attention_bias": True}, "attention_bias"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["sliding_attention"], "sliding_window": 8}, "sliding"),
        ({"num_hidden_layers": 2}, "num_hidden_layers=2"),
        ({"draft_vocab_size": 62}, "draft_vocab_size"),
        ({"draft_vocab_size": 40}, r"lm_head\.weight.*\(48, 64\).*\(40, 64\)"),
        ({"speculators_model_type": "medusa"}, "medusa"),
        ({"eagle_config": {"parallel_draft_step": 2}}, "parallel_draft_step"),
        ({"eagle_config": {"use_input_layernorm_in_first_layer": False}}, "first_layer=false"),
        ({"speculators_model_type": "eagle3", "transformer_layer_config": {"model_type": "lfm2"}}, "lfm2"),
    ],
)
def test_a_config_that_we_would_misread_is_refused(tmp_path, settings, message):
    with pytest.raises(InvalidInputError, match=message):
        load(saved(tmp_path, settings))


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"midlayer.hidden_norm.weight": None}, r"lacks the tensor midlayer\.hidden_norm\.weight"),
        ({"lm_head.weight": None}, r"lacks the tensor lm_head\.weight"),
        ({"d2t": None}, "lacks the tensor d2t"),
        ({"d2t": torch.full((48,), 20)}, "d2t"),
        ({"d2t": -torch.arange(48)}, "distinct"),
        ({"d2t": torch.zeros(48)}, "integer"),
        ({"fc.weight": torch.zeros(64, 192, dtype=torch.int8)}, r"fc\.weight.*int8"),
        (
            {"midlayer.self_attn.q_norm.weight": torch.ones(64)},
            r"q_norm\.weight, which its config has no use",
        ),
    ],
)
def test_bad_tensors_are_refused(tmp_path, tensors, message):
    with pytest.raises(InvalidInputError, match=message):
        load(saved(tmp_path, tensors=tensors))


def test_weights_that_are_absent_damaged_or_more_than_tensors_are_refused(tmp_path):
    weights = saved(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(InvalidInputError, match="damaged"):
        load(tmp_path)
    weights.unlink()
    with pytest.raises(InvalidInputError, match="neither"):
        load(tmp_path)
    torch.save({"fc.weight": Fraction(1, 2)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(InvalidInputError, match=r"more than tensors \(UnpicklingError\)"):
        load(tmp_path)


def test_a_tree_wider_than_the_heads_vocabulary_is_refused(tmp_path):
    with pytest.raises(InvalidInputError, match="more candidates than the vocabulary"):
        load(saved(tmp_path, {"draft_vocab_size": 3}), shape=DynamicTree(2, 4, 6))


def test_a_head_is_no_target(tmp_path):
    with pytest.raises(InvalidInputError, match="is a draft head"):
        Checkpoint.open(saved(tmp_path))


def test_what_a_head_leaves_out_is_the_targets(tmp_path, monkeypatch):
    theirs = {
        w.name.removeprefix("model."): TARGET.open_weights().read(w) for w in TARGET.description.weights
    }
    copied = {name: theirs[name] for name in ("embed_tokens.weight", "lm_head.weight")}
    guesses, runs = record_guesses(monkeypatch), []
    for tensors in (copied, dict.fromkeys(copied)):
        head = Head.open(saved(tmp_path, {"draft_vocab_size": 61}, tensors | {"d2t": None}))
        tiny_engine("reference", TARGET, draft=head, shape=Chain(2)).generate([[1, 2, 3]], HOT)
        runs.append(torch.stack([guess.logits for guess in guesses]))
        guesses.clear()
    assert torch.equal(*runs)


def test_a_head_borrows_the_main_embedding_of_a_target_with_two(tmp_path):
    target = Checkpoint.random(SIZES | FAMILIES["gemma4-small"] | {"hidden_size": 64})
    head = Head.open(saved(tmp_path, {}, {"embed_tokens.weight": None}))
    borrowed = HeadWeights(head, target.description).description.borrowed
    assert borrowed == {
        Weight("embed_tokens.weight", (61, 64)): Weight("model.embed_tokens.weight", (61, 64))
    }
