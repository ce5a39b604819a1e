"""Small random models, and the back ends that every conformance test runs on."""

import attrs
import pytest

from executor import Checkpoint, Engine
from executor.backends.cpu import CpuBackend
from executor.backends.reference import ReferenceBackend
from executor.models.operations import Attend
from phases import AttentionSettings, Chain, StaticTree
from tests.executor.backends.cuda.stand_in import stand_in_backend

CONFIG = {
    "vocab_size": 61,
    "hidden_size": 64,
    "head_dim": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
}
TARGET = Checkpoint.random(CONFIG)
STRANGER = Checkpoint.random(CONFIG, seed=1)
TREE = StaticTree([[0], [1], [2], [0, 0], [1, 0], [0, 1], [1, 0, 0]])
PROMPTS = [[1, 2, 3, 4, 5, 1, 2, 3], [7], [9, 8] * 10]

BACKENDS = {"reference": ReferenceBackend, "cpu": lambda: CpuBackend(threads=1), "cuda": stand_in_backend}
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def windowed(checkpoint, window=5):
    """The first layer gets a window, a soft cap and its own scale, so that there are two groups to plan."""
    settings = AttentionSettings(0.2, window, soft_cap=3.0)
    operations = tuple(
        attrs.evolve(operation, settings=settings)
        if isinstance(operation, Attend) and operation.cache == 0
        else operation
        for operation in checkpoint.description.operations
    )
    return attrs.evolve(checkpoint, description=attrs.evolve(checkpoint.description, operations=operations))


def tiny_engine(backend="cpu", target=TARGET, **options):
    # Drafts and chunks that depend on timing must be asked for, with `shape=None` and `max_slowdown`.
    defaults = {
        "shape": Chain(5),
        "max_slowdown": None,
        "max_batch": 4,
        "page_size": 4,
        "draft_quantize": None,
    }
    return Engine(
        target, backend=BACKENDS[backend]() if backend in BACKENDS else backend, **defaults | options
    )


def tokens(results):
    errors = [result.error for result in results if result.error]
    assert not errors, errors
    return [result.token_ids for result in results]


def drain(engine):
    events = []
    while engine.busy:
        events += engine.step()
    return events
