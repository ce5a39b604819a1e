import pytest

from examples.fuzz_transformers_executor import GreedyTarget
from examples.transformers_executor import TransformersExecutor
from phases.fuzz import search


@pytest.mark.slow
def test_the_example_executor_passes():
    findings = search(GreedyTarget(), examples=20)
    assert findings.failure is None, findings.failure


@pytest.mark.slow
def test_it_would_fail_if_it_kept_the_kv_of_rejected_drafts(plant):
    plant(TransformersExecutor._forward, "cache.crop(-rejected)", "pass")
    assert search(GreedyTarget(), examples=100).failure.name == "same-tokens"
