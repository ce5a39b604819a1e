"""The native kernels against the reference back end."""

import pytest
import torch

from executor.backends.batch import Batch
from executor.backends.reference import ReferenceBackend
from phases.machine.rows import Phase
from tests.executor.backends.cpu.small_models import (
    MODELS,
    SeededWeights,
    extend,
    load,
    random_tokens,
    run,
    tree_mask,
)


def assert_close_to_bf16_rounding(logits, expected):
    # The logits have a spread of about 1.
    error = logits - expected
    assert error.abs().max() < 0.15
    assert error.square().mean().sqrt() < 0.02


@pytest.mark.parametrize("name", MODELS)
def test_prompt_matches_the_reference(backend, name):
    tokens = random_tokens(MODELS[name], 270)
    expected = extend(load(ReferenceBackend(), MODELS[name]), tokens)
    assert_close_to_bf16_rounding(extend(load(backend, MODELS[name]), tokens), expected)


@pytest.mark.parametrize("name", MODELS)
def test_batch_of_trees_matches_the_reference(backend, name):
    tokens = random_tokens(MODELS[name], 68)
    pages = ((5, 2, 9, 1), (7, 3))
    mask = tree_mask([-1, 0, 0, 2, 1, 3, 5])
    results = []
    for model in load(backend, MODELS[name]), load(ReferenceBackend(), MODELS[name]):
        run(model, Batch(Phase.EXTEND, (45, 15), (45, 15), pages), tokens[:60])
        verify = Batch(Phase.VERIFY, (7, 1), (52, 16), pages, tree_starts=(45, 15))
        results.append(run(model, verify, tokens[60:], torch.cat([mask, mask[:1]])))
    assert_close_to_bf16_rounding(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_other_stored_dtypes_are_converted(backend, dtype):
    description = MODELS["odd"]
    tokens = random_tokens(description, 5)
    converted = load(backend, description, weights=SeededWeights(dtype))
    assert torch.equal(extend(converted, tokens), extend(load(backend, description), tokens))


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_each_weight_is_read_once_even_when_tied(backend, quantize):
    class Counted(SeededWeights):
        def read(self, weight):
            reads.append(weight)
            return super().read(weight)

    reads = []
    load(backend, MODELS["aligned"], weights=Counted(), quantize=quantize)
    assert tuple(reads) == MODELS["aligned"].weights
