"""Random block drafters, built, saved and run by the three packages that define them.

Each maker returns a function from the target's hidden states, the text and a drafted path to an `Expected`.
"""

import importlib
import sys
from typing import NamedTuple
from unittest import mock

import torch
from transformers import AutoConfig, Qwen3Config

from tests.executor.tiny import CONFIG

BLOCK, MASK, OUTPUTS_OF = 5, 60, [0, 2]
# Unlike the target's, so that borrowing one of its settings would show.
LAYERS = CONFIG | {"intermediate_size": 80, "rope_theta": 500.0, "rms_norm_eps": 1e-3}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}
SECOND = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 40}
SOME_TOKENS = torch.tensor([token for token in range(CONFIG["vocab_size"]) if token % 5 != 1])


class Expected(NamedTuple):
    logits: torch.Tensor
    tokens: torch.Tensor = torch.arange(CONFIG["vocab_size"])  # The logits are for these.
    confidence: torch.Tensor | None = None
    is_normalized: bool = False


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        values = torch.randn(parameter.shape, generator=generator)
        scale = 0.5 if values.dim() == 3 else values.shape[-1] ** -0.5
        parameter.data = 1 + values / 4 if values.dim() == 1 else values * scale
    return model.eval()


def authors_config(nested, **settings):
    own = {"mask_token_id": MASK, "target_layer_ids": OUTPUTS_OF} | nested
    own = {name: value for name, value in own.items() if value is not None}
    layers = LAYERS | {"block_size": BLOCK, "num_target_layers": 4} | settings
    return Qwen3Config(**layers, dflash_config=own, attn_implementation="sdpa")


def _hidden(model, target, states, text, scale=1.0):
    from dflash.model import extract_context_feature

    block = torch.tensor([[text[-1]] + [MASK] * (model.block_size - 1)])
    return model(
        target_hidden=extract_context_feature(states, model.target_layer_ids)[:, : len(text) - 1],
        noise_embedding=target.get_input_embeddings().weight[block] * scale,
        position_ids=torch.arange(len(text) - 1 + model.block_size)[None],
    )


def dflash(target, directory, nested, **settings):
    theirs, is_second = importlib.import_module("dflash.model"), "selector_rank" in nested
    kind = theirs.DFlash2DraftModel if is_second else theirs.DFlashDraftModel
    model = randomized(kind(authors_config(nested, **settings)))
    model.save_pretrained(directory)

    def run(states, text, drafted):
        hidden = _hidden(model, target, states, text, nested.get("input_embedding_scale", 1))
        slot = hidden[:, 1 + len(drafted)][:, None]
        if not is_second:
            return Expected(model.compute_logits(slot, target.lm_head)[0, 0])
        _, tokens, chances = model.propose(slot, torch.tensor([*text, *drafted][-1:]), target.lm_head, 1.0)
        return Expected(chances[0, 0].log(), tokens[0, 0], is_normalized=True)

    return run


def specforge_dspark(target, directory, nested):
    """Each row predicts the token after it, as in that package's training."""
    theirs = importlib.import_module("specforge.modeling.draft.dspark")
    model = randomized(theirs.DSparkDraftModel(authors_config({"markov_rank": 12} | nested)))
    model.save_pretrained(directory)

    def run(states, text, drafted):
        hidden = _hidden(model, target, states, text)[:, : 1 + len(drafted)]
        previous = torch.tensor([text[-1:] + drafted])
        logits = model.apply_logits_head(
            target.lm_head(hidden), prev_token_ids=previous, hidden_states=hidden
        )
        confidence = model.predict_confidence(hidden, prev_token_ids=previous)
        return Expected(logits[0, -1], confidence=None if confidence is None else confidence[0, -1].sigmoid())

    return run


def speculators(target, directory, kind, layers=None, **fields):
    """Its training forward runs one block, and hands the logits to a loss that only records them."""
    # Its loader of training data, which no model uses, would need three more packages.
    sys.modules.setdefault("speculators.train.data", mock.MagicMock())
    package, core = (importlib.import_module(f"speculators{name}") for name in ("", f".models.{kind}.core"))
    greedy = importlib.import_module("speculators.proposals.greedy").GreedyTokenProposalConfig()
    own = getattr(core, {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}[kind] + "DraftModel")
    layers = {"model_type": "qwen3", "attn_implementation": "eager"} | LAYERS | (layers or {})
    config = own.config_class(
        transformer_layer_config=AutoConfig.for_model(**layers),
        aux_hidden_state_layer_ids=[1, 3],
        block_size=BLOCK,
        mask_token_id=MASK,
        speculators_config=package.SpeculatorsConfig(
            algorithm=kind,
            proposal_methods=[greedy],
            default_proposal_method="greedy",
            verifier=package.VerifierConfig(name_or_path=None, architectures=["Qwen3ForCausalLM"]),
        ),
        **{"draft_vocab_size": CONFIG["vocab_size"]} | fields,
    )
    model, tokens = randomized(own(config)), torch.arange(CONFIG["vocab_size"])
    model.embed_tokens.weight.data = target.get_input_embeddings().weight.data.clone()
    if model.use_draft_vocab:
        tokens = SOME_TOKENS
        model.d2t.copy_(tokens - torch.arange(len(tokens)))
    else:
        model.lm_head.weight.data = target.lm_head.weight.data.clone()
    model.save_pretrained(directory)

    def run(states, text, drafted):
        ids = torch.tensor([text + drafted + [0] * BLOCK])
        features = torch.cat([states[layer][:, : len(text) - 1] for layer in model.target_layer_ids], -1)
        features = torch.nn.functional.pad(features, (0, 0, 0, ids.shape[1] - features.shape[1]))
        anchor = torch.arange(ids.shape[1])[None] == len(text) - 1
        with (
            mock.patch.object(core, "compute_metrics", return_value=(None, None)) as loss,
            # Only training puts the target's token among DFlash 2's candidates.
            mock.patch.object(core, "selector_training_candidates", lambda ids, _: (ids, 0, 0), create=True),
        ):
            model(features, ids, anchor, features[..., :64], torch.zeros_like(ids), max_anchors=1)
        given, named = loss.call_args
        slot = len(drafted) + (not config.sample_from_anchor)
        if kind == "dflash2":
            return Expected(named["candidate_logits"][0, slot], named["training_candidate_ids"][0, slot])
        confidence = given[2][0, slot].sigmoid() if kind == "dspark" and given[2] is not None else None
        return Expected(given[0][0, slot], tokens, confidence)

    return run
