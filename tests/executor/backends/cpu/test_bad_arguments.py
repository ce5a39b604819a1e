"""Whatever would send a kernel out of bounds raises instead."""

import attrs
import pytest
import torch

from executor.backends.batch import Batch
from executor.models.operations import KeepLogitRows, Linear
from executor.models.weights import Weight
from phases.errors import InvalidInputError
from phases.machine.rows import Phase
from tests.executor.backends.cpu.small_models import MODELS, SeededWeights, extend, run, tree_mask

DESCRIPTION = MODELS["odd"]
BATCH = Batch(Phase.VERIFY, (3,), (6,), ((0, 1),), (3,))
ARGUMENTS = {"tokens": torch.tensor([1, 2, 3]), "mask": tree_mask([-1, 0, 0]), "logit_rows": None}


@pytest.fixture
def model(backend):
    model = backend.load(DESCRIPTION, SeededWeights())
    model.allocate(pages=4, page_size=4, max_context=8)
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pages": ((0, 4),)}, "page 4 is outside"),
        ({"pages": ((-1, 0),)}, "page -1 is outside"),
        ({"pages": ((0,),)}, "KV length 6"),
        ({"pages": ()}, "for every request"),
        ({"rows": (7,)}, "row count 7"),
        ({"rows": (-1,)}, "row count -1"),
        ({"tree_starts": (4,)}, "tree start 4"),
        ({"tree_starts": ()}, "for every request"),
        ({"tree_starts": None}, "given together"),
        ({"kv_lens": (10,), "tree_starts": (7,), "pages": ((0, 1, 2),)}, "position 8"),
    ],
)
def test_bad_batch(model, change, message):
    with pytest.raises(ValueError, match=message):
        run(model, attrs.evolve(BATCH, **change), **ARGUMENTS)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokens": torch.tensor([1, 2, 131])}, "token 131"),
        ({"tokens": torch.tensor([1, -1, 3])}, "token -1"),
        ({"tokens": torch.tensor([1, 2])}, "one token for each row"),
        ({"logit_rows": torch.tensor([3])}, "logit row 3"),
        ({"logit_rows": torch.tensor([-1])}, "logit row -1"),
        ({"mask": None}, "given together"),
        ({"mask": tree_mask([-1, 0])}, "one row for each"),
        ({"mask": tree_mask([-1, 0, 0])[:, :2]}, "mask column 2"),
        ({"mask": torch.zeros(3, 3, dtype=torch.bool)}, "own column"),
        ({"mask": torch.ones(3, 3, dtype=torch.bool)}, "own column"),
    ],
)
def test_bad_contents_leave_the_model_usable(model, change, message):
    expected = run(model, BATCH, **ARGUMENTS)
    with pytest.raises(ValueError, match=message):
        run(model, BATCH, **ARGUMENTS | change)
    assert torch.equal(run(model, BATCH, **ARGUMENTS), expected)


@pytest.mark.parametrize(
    ("source", "destination", "message"),
    [([16], [0], "source slot 16"), ([0], [-1], "destination slot -1"), ([0, 1], [2], "one destination")],
)
def test_bad_move(model, source, destination, message):
    with pytest.raises(ValueError, match=message):
        model.move(torch.tensor(source), torch.tensor(destination))


@pytest.mark.parametrize(("pages", "page_size"), [(0, 4), (4, 0), (2**62, 2**10), (2**60, 1)])
def test_bad_pool(model, pages, page_size):
    with pytest.raises(ValueError, match=r"slots|address space"):
        model.allocate(pages, page_size, 8)


def test_missing_or_replaced_pool(backend, model):
    with pytest.raises(ValueError, match="not allocated"):
        extend(backend.load(DESCRIPTION, SeededWeights()), torch.tensor([1]))
    model.plan(BATCH)
    model.allocate(1, 1, 8)
    with pytest.raises(ValueError, match="another KV pool"):
        model.run(BATCH, **ARGUMENTS)


@pytest.mark.parametrize(
    ("index", "operation", "message"),
    [
        (0, KeepLogitRows(), "Embed must be the first"),
        (1, KeepLogitRows(), "cannot follow KeepLogitRows"),
        (2, Linear((Weight("wide", (100, 38)),)), "inputs differ"),
        (2, Linear((Weight("short", (98, 37)),)), "queries, keys and values"),
        (2, Linear((Weight("q", (50, 37)), Weight("kv", (50, 36)))), "inputs differ"),
        (4, Linear((Weight("narrow", (36, 60)),)), "hidden width"),
    ],
)
def test_operations_that_do_not_fit_together(backend, index, operation, message):
    operations = list(DESCRIPTION.operations)
    operations[index] = operation
    with pytest.raises(ValueError, match=message):
        backend.load(attrs.evolve(DESCRIPTION, operations=tuple(operations)), SeededWeights())


def test_tensor_of_the_wrong_shape(backend):
    class Truncated(SeededWeights):
        def read(self, weight):
            return super().read(weight)[1:]

    with pytest.raises(InvalidInputError, match=r"table has shape \(130, 37\)"):
        backend.load(DESCRIPTION, Truncated())
