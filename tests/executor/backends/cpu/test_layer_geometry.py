"""Layers differ in head size, rope and window, share a cache, and give back the pages behind a window."""

import itertools

import attrs
import pytest
import torch

from executor.backends.batch import Batch
from executor.backends.reference import ReferenceBackend
from executor.models import operations as op
from executor.models.description import Description
from executor.models.weights import Weight
from phases.contract.reports import AttentionSettings
from phases.machine.rows import Phase
from tests.executor.backends.cpu.small_models import (
    MAX_CONTEXT,
    SeededWeights,
    extend,
    load,
    path_to,
    random_tokens,
    run,
    tree_mask,
)
from tests.executor.backends.cpu.test_accuracy import assert_close_to_bf16_rounding

HIDDEN, WINDOW, PAGE = 29, 7, 3
SLIDING = AttentionSettings(0.4, WINDOW)
PARTIAL = op.Rope((1.0, 0.3, 0.1), factor=1.3)
LAYERS = (
    op.Attend(0, SLIDING, 6, 2, 18, PARTIAL, Weight("sinks", (6,))),
    op.Attend(1, AttentionSettings(0.06), 2, 1, 512, op.Rope(tuple(0.97**i for i in range(256)))),
    op.Attend(2, SLIDING, 4, 1, 18, None, Weight("more sinks", (4,))),
    op.Attend(0, SLIDING, 4, 2, 18, PARTIAL, writes=False),
)


def describe(layers):
    """Each layer has an output gate, whose columns come first and are moved to the end."""
    operations = [op.Embed(Weight("table", (37, HIDDEN)))]
    for n, attend in enumerate(layers):
        gates = attend.heads * attend.head_dim
        width = 2 * gates + 2 * attend.writes * attend.kv_heads * attend.head_dim
        operations += [
            op.AddNorm(Weight(f"{n}.norm", (HIDDEN,)), 1e-5),
            op.Linear((Weight(f"{n}.in", (width, HIDDEN)),)),
            *(op.Save(1), op.Restore(1, (range(gates, width), range(gates))), op.Split(2, gates)),
            *(attend, op.Multiply(2, op.Activation.SIGMOID), op.Scale(2.0)),
            op.Linear((Weight(f"{n}.out", (HIDDEN, gates)),)),
        ]
    operations += [op.AddNorm(Weight("norm", (HIDDEN,)), 1e-5), op.KeepLogitRows()]
    return Description((*operations, op.Linear((Weight("head", (37, HIDDEN)),))), 37, MAX_CONTEXT)


DESCRIPTION = describe(LAYERS)
TOKENS = random_tokens(DESCRIPTION, 60)


@pytest.mark.parametrize("positions", [None, tuple(range(300, 0, -5))], ids=["in-order", "given"])
def test_logits_match_the_reference(backend, positions):
    batch = Batch(Phase.EXTEND, (60,), (60,), ((3, 1, 2, 0),), positions=positions)
    assert_close_to_bf16_rounding(
        *(run(load(each, DESCRIPTION), batch, TOKENS) for each in (backend, ReferenceBackend()))
    )


def sliding(start, end, tree=False):
    """The window's pages go round a ring of 8. Those behind it are not even in the pool."""
    first = max(0, start - WINDOW + 1) // PAGE
    ring = tuple(page % 8 if page >= first else -1 for page in range(-(-end // PAGE)))
    pages, starts = (tuple(range(30)),), (start,) if tree else None
    return Batch(Phase.VERIFY, (end - start,), (end,), pages, starts, window_pages={WINDOW: (ring,)})


def test_pages_behind_the_window_are_never_read(backend):
    model, plain = backend.load(DESCRIPTION, SeededWeights()), load(backend, DESCRIPTION)
    model.allocate(30, PAGE, MAX_CONTEXT, window_pages={WINDOW: 8})
    ends = [0, 5, 6, 7, 8, 9, 22, 23, 37, 40]
    chunks = [run(model, sliding(start, end), TOKENS[start:end]) for start, end in itertools.pairwise(ends)]
    assert torch.equal(torch.cat(chunks), extend(plain, TOKENS[:40]))

    parents, nodes = [-1, 0, 0, 2, 1, 3, 5, 6, 7, 8, 9], TOKENS[40:51]
    logits = run(model, sliding(40, 51, tree=True), nodes, tree_mask(parents))
    for leaf in 4, 10:
        path = path_to(parents, leaf)
        expected = extend(plain, torch.cat([TOKENS[:40], nodes[path], TOKENS[:1]]))
        assert torch.equal(logits[path], expected[40:-1])

    source, destination, end = 40 + torch.tensor(path), 40 + torch.arange(len(path)), 40 + len(path)
    model.move(source, destination)
    model.move(source % (8 * PAGE), destination % (8 * PAGE), WINDOW)
    assert torch.equal(run(model, sliding(end, end + 1), TOKENS[:1]), expected[-1:])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window_pages": {WINDOW: ((0, 1, 8, 3),)}}, "page 8 is outside"),
        ({"window_pages": {WINDOW: ((0, 1, 2),)}}, "KV length 12"),
        ({"window_pages": {WINDOW: ()}}, "for every request"),
        ({"positions": (1,)}, "one position for each row"),
        ({"positions": (1, MAX_CONTEXT)}, "position 1024"),
    ],
)
def test_bad_batch(backend, change, message):
    model = backend.load(describe(LAYERS[:1]), SeededWeights())
    model.allocate(30, PAGE, MAX_CONTEXT, window_pages={WINDOW: 8})
    with pytest.raises(ValueError, match=message):
        model.plan(attrs.evolve(sliding(10, 12), **change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache": 1}, "cache 1 is outside"),
        ({"writes": True}, "in the order"),
        ({"kv_heads": 1}, "same sizes and window"),
        ({"settings": AttentionSettings(0.4)}, "same sizes and window"),
        ({"kv_heads": 3}, "multiple of KV heads"),
        ({"head_dim": 9}, "must be even"),
        ({"rope": op.Rope((1.0,) * 10)}, "more than the whole head"),
        ({"sinks": Weight("sinks", (3,))}, "one sink"),
    ],
)
def test_layers_that_do_not_fit_together(backend, change, message):
    with pytest.raises(ValueError, match=message):
        backend.load(describe([LAYERS[0], attrs.evolve(LAYERS[-1], **change)]), SeededWeights())
