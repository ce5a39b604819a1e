"""Random heads, saved and run by the two packages that train them, against our engine's drafts.

A wrong tap or flag leaves the text as it is, so these compare logits. The features come from transformers.
"""

import importlib
import json
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM

from executor import Engine
from phases import Chain, DynamicTree
from tests.executor.heads import HOT, TARGET_CONFIG, record_guesses
from tests.executor.tiny import CONFIG, tokens

pytestmark = pytest.mark.filterwarnings("ignore:flash_attn", "ignore:.*deprecated")  # Theirs.

TOLERANCE = 1e-3
USUAL_TAPS = (2, 4, 5)
TOKEN_IDS = torch.tensor([token for token in range(CONFIG["vocab_size"]) if token % 5 != 1])
# Unlike the target's, so that borrowing one of its settings would show.
LAYER = CONFIG | {"num_hidden_layers": 1, "head_dim": 32, "rope_theta": 500.0, "rms_norm_eps": 1e-3}
TAPS = "eagle_aux_hidden_state_layer_ids"

YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 32}
MODELOPT = {
    TAPS: [1, 3, 4], "use_aux_hidden_state": True, "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True, "use_mtp_layernorm": False, "next_layer_regular": True,
    "parallel_draft_step": 1,
}  # fmt: skip


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        parameter.data = 1 + values / 4 if values.dim() == 1 else values * values.shape[1] ** -0.5
        parameter.data *= not name.endswith("o_proj.bias")
    if hasattr(model, "d2t"):
        model.d2t.copy_(TOKEN_IDS - torch.arange(len(TOKEN_IDS)))
        model.t2d.zero_()[TOKEN_IDS] = True
    return model.eval()


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = randomized(LlamaForCausalLM(LlamaConfig(**TARGET_CONFIG, eos_token_id=None)))
    model.save_pretrained(directory := tmp_path_factory.mktemp("target"))
    return model, directory


def speculators_head(directory, layers=1, family="llama", layer=(), **flags):
    """Returns a function from features and shifted tokens to the last of some steps' logits."""
    # Its loader of training data, which no model uses, would need three more packages.
    sys.modules.setdefault("speculators.train.data", mock.MagicMock())
    theirs = importlib.import_module("speculators")
    greedy = importlib.import_module("speculators.proposals.greedy").GreedyTokenProposalConfig()
    config = theirs.Eagle3SpeculatorConfig(
        transformer_layer_config=AutoConfig.for_model(
            family, **LAYER | {"num_hidden_layers": layers} | dict(layer), attn_implementation="eager"
        ),
        draft_vocab_size=len(TOKEN_IDS),
        speculators_config=theirs.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[greedy],
            default_proposal_method="greedy",
            verifier=theirs.VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
        ),
        **flags,
    )
    model = randomized(theirs.Eagle3DraftModel(config))
    model.save_pretrained(directory)
    seen = []
    model.lm_head.register_forward_hook(lambda module, inputs, logits: seen.append(logits))

    def run(features, ids, steps):
        model(features, ids, torch.zeros_like(ids), ttt_steps=steps)
        return seen[-1]

    return run


def specforge_head(directory, **flags):
    theirs = importlib.import_module("specforge.modeling.draft.llama3_eagle")
    model = randomized(
        theirs.LlamaForCausalLMEagle3(LlamaConfig(**LAYER | flags, draft_vocab_size=len(TOKEN_IDS)))
    )
    model.save_pretrained(directory)

    def run(features, ids, steps):
        length, cache = ids.shape[1], [[], []]
        mask, positions = torch.full((1, 1, length, length), -torch.inf).triu(1), torch.arange(length)[None]
        with torch.compiler.set_stance("force_eager"):
            state = model.project_hidden_states(features)
            for step in range(steps):
                state = model.backbone(
                    model.embed_input_ids(ids.roll(-step, 1)), state, cache, mask, positions
                )
            return model.compute_logits(state)

    return run


def original_head(directory):
    """SpecForge's defaults are the original computation: only the name and the file differ."""
    run = specforge_head(directory)
    config, weights = directory / "config.json", directory / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": ["LlamaForCausalLM"]}))
    torch.save(load_file(weights), directory / "pytorch_model.bin")
    weights.unlink()
    return run


def respelled(directory, change, rename=lambda name: name):
    """A tensor that is renamed to None is left out."""
    config, weights = directory / "config.json", directory / "model.safetensors"
    config.write_text(json.dumps(change(json.loads(config.read_text()))))
    save_file({rename(name): t.clone() for name, t in load_file(weights).items() if rename(name)}, weights)


def modelopt_head(directory, layers=1):
    """ModelOpt computes what `speculators` does by default, and exports it with SpecForge's keys."""
    run = speculators_head(directory, layers, layer={"rope_scaling": dict(YARN)})
    own = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "eagle_config": MODELOPT}
    own |= {
        "num_hidden_layers": layers,
        "draft_vocab_size": len(TOKEN_IDS),
        "rope_scaling": YARN,
        "mlp_bias": None,
    }
    respelled(directory, lambda _: LAYER | own)
    return run


def qwen2_head(directory):
    """This is Llama's layer with biases, but none on the output of attention."""
    run = speculators_head(directory, layer={"attention_bias": True})

    def change(config):
        layer = config["transformer_layer_config"] | {"model_type": "qwen2", "attention_bias": False}
        return config | {"transformer_layer_config": layer}

    respelled(directory, change, lambda name: None if name.endswith("o_proj.bias") else name)
    return run


def llama_head_named_qwen3(directory):
    run = specforge_head(directory)
    respelled(directory, lambda config: config | {"model_type": "qwen3"})
    return run


@torch.no_grad()
def worst_difference(target, directory, run, taps, monkeypatch, shape):
    (model, target_directory), guesses = target, record_guesses(monkeypatch)
    options = {"backend": "reference", "shape": shape, "chunk_tokens": 3}
    results = Engine.from_pretrained(target_directory, draft=directory, **options).generate(
        [[5, 9, 2, 7, 7, 30, 1, 44]], HOT
    )
    text = torch.tensor([[5, 9, 2, 7, 7, 30, 1, 44, *tokens(results)[0]]])
    assert results[0].stats.accepted > 1
    assert max(len(guess.drafted) for guess in guesses) == shape.max_draft_len - 1

    entering = model(text, output_hidden_states=True).hidden_states
    features, worst = torch.cat([entering[layer] for layer in taps], -1), 0.0
    for guess in guesses:
        ids, root = torch.tensor([guess.text[1:] + guess.drafted]), len(guess.text) - 2
        expected = run(features[:, : ids.shape[1]], ids, 1 + len(guess.drafted))[0, root]
        assert guess.logits.isfinite().nonzero().flatten().tolist() == TOKEN_IDS.tolist()
        assert expected.isfinite().all()
        worst = max(worst, float((guess.logits[TOKEN_IDS] - expected).abs().max()))
    return worst


@pytest.mark.parametrize(
    ("make", "flags", "taps"),
    [
        (original_head, {}, USUAL_TAPS),
        (specforge_head, {}, USUAL_TAPS),
        (specforge_head, {"fc_norm": True, "norm_output": True}, USUAL_TAPS),
        (specforge_head, {"norm_output": False}, USUAL_TAPS),
        (specforge_head, {"eagle_config": {TAPS: [0, 2, 6], "use_aux_hidden_state": True}}, (1, 3, 7)),
        (specforge_head, {"hidden_size": 48, "target_hidden_size": 64}, USUAL_TAPS),
        (speculators_head, {}, USUAL_TAPS),
        (speculators_head, {"norm_before_residual": True}, USUAL_TAPS),
        (speculators_head, {"norm_before_fc": True}, USUAL_TAPS),
        (speculators_head, {"fc_norm": True, "norm_output": True}, USUAL_TAPS),
        (speculators_head, {TAPS: [0, 2, 6, 7], "layers": 2}, (0, 2, 6, 7)),
        (speculators_head, {TAPS: [3]}, (3,)),
        (speculators_head, {"family": "qwen3", "layer": {"head_dim": 80}}, USUAL_TAPS),
        (qwen2_head, {}, USUAL_TAPS),
        (llama_head_named_qwen3, {}, USUAL_TAPS),
        (modelopt_head, {"layers": 2}, USUAL_TAPS),
    ],
)
@pytest.mark.slow
def test_logits_match_over_four_draft_steps(target, make, flags, taps, tmp_path, monkeypatch):
    run = make(tmp_path, **flags)
    assert worst_difference(target, tmp_path, run, taps, monkeypatch, Chain(4)) < TOLERANCE


@pytest.mark.parametrize("make", [specforge_head, speculators_head])
def test_logits_match_at_every_node_of_a_tree(target, make, tmp_path, monkeypatch):
    run = make(tmp_path)
    assert worst_difference(target, tmp_path, run, USUAL_TAPS, monkeypatch, DynamicTree(3, 2, 6)) < TOLERANCE


def test_a_tap_that_is_one_layer_off_would_show(target, tmp_path, monkeypatch):
    run = specforge_head(tmp_path)
    assert worst_difference(target, tmp_path, run, (2, 4, 6), monkeypatch, Chain(2)) > 100 * TOLERANCE
