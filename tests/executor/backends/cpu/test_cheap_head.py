"""A drafter's head gives the likeliest tokens their exact logits, and the others rough ones."""

import attrs
import pytest
import torch

from executor.models.operations import Embed, KeepLogitRows, Linear
from executor.models.weights import Weight
from tests.executor.backends.cpu.small_models import MODELS, SeededWeights, extend, load
from tests.executor.tiny import CONFIG, tiny_engine

VOCAB = 8200
ENDS = Embed(Weight("table", (50, 300))), KeepLogitRows(), Linear((Weight("head", (VOCAB, 300)),))
TARGET = attrs.evolve(MODELS["odd"], operations=ENDS, vocab_size=VOCAB)
DRAFTER = attrs.evolve(TARGET, only_drafts=True)


class SharedMean(SeededWeights):
    """The rows of a trained head have much in common, which two bits could not spare."""

    def read(self, weight):
        return super().read(weight) + 0.2 * torch.arange(weight.shape[1]).cos()


def logits(backend, description, quantize, tokens=slice(None)):
    return extend(
        load(backend, description, weights=SharedMean(), quantize=quantize), torch.arange(50)[tokens]
    )


@pytest.mark.parametrize("quantize", ["int8", "q4_k"])
def test_the_best_tokens_are_exact_and_the_rest_are_near(backend, quantize):
    cheap, full = logits(backend, DRAFTER, quantize), logits(backend, TARGET, quantize)
    assert 0.05 < (cheap == full).float().mean() < 0.08
    best = full.topk(2).indices
    assert (cheap.gather(1, best) == full.gather(1, best)).float().mean() > 0.9
    assert (cheap - full).square().mean().sqrt() < 0.4 * full.std(1).mean()
    assert torch.equal(logits(backend, DRAFTER, quantize, slice(7, 8)), cheap[7:8])


def test_a_drafter_that_is_not_quantised_keeps_its_full_head(backend):
    assert torch.equal(logits(backend, DRAFTER, None), logits(backend, TARGET, None))


@pytest.mark.usefixtures("isa")
def test_only_the_drafter_is_allowed_a_cheap_head(monkeypatch):
    from executor import Checkpoint
    from executor.backends.cpu._native import Program

    model, heads, build = Checkpoint.random(CONFIG | {"vocab_size": VOCAB}), [], Program.cheap_head
    monkeypatch.setattr(Program, "cheap_head", lambda *arguments: heads.append(build(*arguments)))
    tiny_engine("cpu", model, quantize="int8").close()
    assert not heads
    tiny_engine("cpu", model, draft=model, quantize="int8", draft_quantize="auto").close()
    assert len(heads) == 1
