"""The native side checks a head's second input, and taps change no logit."""

import pytest
import torch

from executor.backends.base import Contents
from executor.backends.batch import Batch
from executor.backends.cpu import CpuBackend
from tests.executor.heads import HEAD, TARGET
from tests.executor.models.logits import logits_of

TAPPED, OWN = HEAD.pair_with(TARGET)


@pytest.mark.parametrize(
    ("checkpoint", "level", "shape"),
    [(OWN, 0, None), (OWN, 0, (2, 64)), (OWN, 1, (2, 192)), (OWN, 1, (1, 64)), (TAPPED, 0, (2, 64))],
)
def test_states_of_the_wrong_shape_are_refused(checkpoint, level, shape):
    model = CpuBackend(threads=1).load(checkpoint.description, checkpoint.open_weights())
    model.allocate(1, 4, 4)
    model.plan(batch := Batch("DRAFT", (2,), (2,), ((0,),), level=level))
    with pytest.raises(ValueError, match="states"):
        model.run_with_features(
            batch, Contents(torch.tensor([1, 2]), None, None, shape and torch.ones(shape))
        )


def test_taps_change_no_logit():
    backend, ids = CpuBackend(threads=2), list(range(40))
    assert torch.equal(logits_of(backend, TAPPED, ids), logits_of(backend, TARGET, ids))
