"""The part of `make gpu-check` for the newer operations runs on the stand-ins, with narrower models."""

import pytest

from benchmarks.gpu_check import checks, families, models
from executor import Checkpoint
from executor.backends.reference import ReferenceBackend
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.tiny import PROMPTS


def narrow(config):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "vocab_size_per_layer_input": 64}
    return Checkpoint.random({key: sizes.get(key, value) for key, value in config.items()})


@pytest.mark.parametrize("name", families.CONFIGS)
@pytest.mark.slow
def test_a_family_matches_the_reference_in_every_phase(monkeypatch, name):
    monkeypatch.setattr(models, "random_model", narrow)
    monkeypatch.setattr(checks, "prompts", lambda *lengths: PROMPTS)
    monkeypatch.setattr(checks, "CudaBackend", stand_in_backend)
    figures = checks.family_checks(ReferenceBackend)[f"{name}, tree, against reference"]()
    assert figures["passed"], figures
    assert figures["accepted_of_drafted"][0][0] > 0
