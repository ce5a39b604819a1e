"""The fuzzer that drives the toy, on the real executor and all three back ends."""

import pytest

from executor.runner.runner import Runner
from executor.testing import targets
from phases.fuzz import search
from tests.executor.backends.cuda.stand_in import stand_in_backend


class StandInCuda(targets.Cuda):
    def backend(self, setup):
        return stand_in_backend(graphs=bool(setup.batch_sizes))


@pytest.mark.parametrize(
    ("target", "examples"), [(targets.Reference, 30), (targets.Cpu, 80), (StandInCuda, 20)]
)
@pytest.mark.slow
def test_nothing_is_found(target, examples):
    findings = search(target(), seed=0, examples=examples)
    assert findings.failure is None, findings.failure


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "gemma2", "sliding_window": 3, "attn_logit_softcapping": 2.0},
        {"model_type": "granitemoe", "num_local_experts": 5, "attention_multiplier": 0.2},
    ],
    ids=["windows", "experts"],
)
@pytest.mark.slow
def test_no_bit_changes_in_other_families(settings):
    findings = search(targets.Cpu(**settings), seed=1, examples=50)
    assert findings.failure is None, findings.failure


def test_a_path_whose_kv_is_not_moved_is_found(monkeypatch):
    monkeypatch.setattr(Runner, "_compact", lambda *arguments: None)
    assert search(targets.Cpu(), seed=0, examples=400).failure is not None
