"""Every back end tells which rows of logits are unusable, and chooses valid ids from them all the same."""

import itertools

import pytest
import torch

from executor.backends.batch import Batch
from executor.backends.gumbel import Draws
from phases import Phase
from tests.executor.backends.cuda import recorded_graph
from tests.executor.tiny import BACKENDS, TARGET, every_backend

NAN, INF = float("nan"), float("inf")


def rows_of(vocab):
    """Each pair of a background and one odd value, at the start, in the middle and at the end."""
    rows, usable = [], []
    for background, odd, place in itertools.product(*[[1.0, -INF, INF, NAN]] * 2, [0, vocab // 2, -1]):
        row = [background] * vocab
        row[place] = odd
        rows.append(row)
        usable.append(1.0 in row and all(value < INF for value in row))
    return torch.tensor(rows), usable


@every_backend
@pytest.mark.parametrize("vocab", [1, 5, 67, 1031])
def test_finite_rows(backend, vocab):
    backend, (logits, usable) = BACKENDS[backend](), rows_of(vocab)
    found = backend.finite_rows(logits)
    assert (found.dtype, found.tolist()) == (torch.bool, usable)
    assert backend.finite_rows(logits[:0]).shape == (0,)


def test_finite_rows_does_not_wait_for_the_gpu():
    backend, (logits, usable) = BACKENDS["cuda"](), rows_of(5)
    with recorded_graph.recording():
        found = backend.finite_rows(logits)
    assert found.tolist() == usable


@every_backend
@pytest.mark.parametrize("count", [1, 4])
def test_choices_stay_in_the_vocabulary_and_leave_other_rows_alone(backend, count):
    backend, (bad, _) = BACKENDS[backend](), rows_of(67)
    good = torch.randn(1, 67, generator=torch.Generator().manual_seed(0))
    logits = torch.cat([good, bad])

    def draws(rows, temperature, **filters):
        columns = {name: torch.full((rows,), value) for name, value in filters.items()}
        return Draws(torch.arange(rows), torch.full((rows,), temperature), **columns)

    filters = [{}, {"min_p": 0.1}, {"top_k": 9}, {"top_p": 0.9}, {"min_p": 0.1, "top_k": 9, "top_p": 0.9}]
    for temperature, own in itertools.product([None, 0.0, 1e-30, 0.8], filters):
        together, alone = (
            backend.choose(part, None if temperature is None else draws(len(part), temperature, **own), count)
            for part in (logits, good)
        )
        assert together.min() >= 0
        assert together.max() < 67
        assert together[0, 0] == alone[0, 0]


class OneNan:
    def __init__(self, weight):
        self.weight, self.source = weight, TARGET.open_weights()

    def read(self, weight):
        values = self.source.read(weight)
        if weight == self.weight:
            values.view(-1)[3] = NAN
        return values


@pytest.mark.parametrize(
    ("backend", "quantize"),
    [("reference", None), ("cuda", None), ("cpu", None), ("cpu", "int8"), ("cpu", "int4")],
)
def test_one_nan_in_any_weight_reaches_the_logits(backend, quantize):
    """No kernel may swallow it, as rounding to integers easily could."""
    backend, batch = BACKENDS[backend](), Batch(Phase.EXTEND, (2,), (2,), ((1,),))
    for weight in (None, *TARGET.description.weights):
        model = backend.load(TARGET.description, OneNan(weight), quantize)
        model.allocate(2, 4, 8)
        model.plan(batch)
        logits, _ = model.run(batch, backend.upload([0, 1]))
        assert backend.finite_rows(logits).tolist() == [weight is None] * 2, weight
