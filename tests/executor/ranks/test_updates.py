"""Each rank takes its own share of an update."""

import pytest

from executor import Engine
from tests.executor.models.families import build
from tests.executor.ranks.launch import results
from tests.executor.training.changing import options, output, train


def updated(rank):
    with Engine.from_model(model := build("granitemoe"), **options()) as engine:
        before = output(engine)
        engine.update_weights(train(model).state_dict())
        return engine.ranks, before, output(engine)


@pytest.mark.slow
def test_two_ranks_give_what_one_process_gives():
    _, before, after = updated(0)
    assert before != after
    assert results(2, updated) == [(2, before, after)] * 2
