"""Each rank takes its own share of an update."""

import pytest

from executor import Checkpoint, Engine
from tests.executor.ranks.launch import results
from tests.executor.tiny import CONFIG
from tests.executor.training.changing import options, output, tensors_of

MIXTURE = CONFIG | {"model_type": "granitemoe", "num_local_experts": 4}
OLD, NEW = Checkpoint.random(MIXTURE), Checkpoint.random(MIXTURE, seed=1)


def updated(rank):
    with Engine(OLD, **options()) as engine:
        engine.update_weights(tensors_of(NEW))
        return engine.ranks, output(engine)


@pytest.mark.slow
def test_two_ranks_give_what_one_process_gives_with_the_new_weights():
    with Engine(NEW, **options()) as engine:
        assert results(2, updated) == [(2, output(engine))] * 2
