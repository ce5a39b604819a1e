"""Weights that cannot fit are refused before they load, and the default KV pool fits what they leave."""

import attrs
import pytest

from executor import Checkpoint, SamplingParams
from executor.backends import host, open_backend
from executor.backends.cpu import CpuBackend
from executor.models.description import Precision
from executor.ranks.place import Place
from phases import InvalidInputError
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.models.families import FAMILIES, SIZES
from tests.executor.models.nvfp4_checkpoints import write_compressed_tensors
from tests.executor.tiny import BACKENDS, CONFIG, TARGET, tiny_engine, tokens

MIB, GIB = 1 << 20, 1 << 30
# These are the sizes of a 4B model with a long context: 7.5 GiB of weights, and 36 GiB of KV for one context.
LARGE = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "head_dim": 128,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 262_144,
    "tie_word_embeddings": True,
}
KV_BYTES = 2 * 36 * 8 * 128 * 2


class LoadedError(Exception):
    """The engine got as far as opening the weights."""


def never_loaded(config):
    def open_weights():
        raise LoadedError

    return attrs.evolve(Checkpoint.random(config), open_weights=open_weights)


@pytest.fixture
def free(monkeypatch):
    return lambda size: monkeypatch.setattr(host, "free_memory", lambda: int(size))


@pytest.mark.parametrize(
    ("gibibytes", "expected"), [(8, 28_928), (16, 58_112), (72, 262_144), (500, 262_144)]
)
def test_the_pool_takes_at_most_half_of_the_free_memory(free, caplog, gibibytes, expected):
    free(gibibytes * GIB)
    assert CpuBackend(1).default_kv_tokens(KV_BYTES, 262_144, 32) == expected
    assert expected * KV_BYTES <= gibibytes * GIB / 2
    said = [message.split(":")[0] for message in caplog.messages]
    assert said == [f"a context of {expected} tokens fits, not the whole 262144"] * (expected < 262_144)


def test_with_room_to_spare_the_pool_stays_within_4_gib_and_the_batch(free):
    free(500 * GIB)
    assert CpuBackend(1).default_kv_tokens(KV_BYTES, 4096, 32) == 4 * GIB // KV_BYTES
    assert CpuBackend(1).default_kv_tokens(KV_BYTES, 4096, 2) == 8192


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_ranks_on_one_machine_share_its_memory(free, name):
    free(8 * GIB)
    assert open_backend(name, Place(1, 8, 1, 4)).free_bytes() == 2 * GIB


@pytest.mark.parametrize(("backend", "fits"), [("cpu", 1024), ("reference", 512)])
def test_an_engine_serves_the_context_that_it_says_fits(free, caplog, backend, fits):
    free(2 * MIB)
    engine = tiny_engine(backend, Checkpoint.random(CONFIG | {"max_position_embeddings": 4096}))
    assert f"a context of {fits} tokens fits" in caplog.text
    assert len(tokens(engine.generate([[1] * (fits - 2)], SamplingParams(max_tokens=2)))[0]) == 2
    with pytest.raises(InvalidInputError, match="KV pool"):
        engine.submit([1] * fits)


def test_no_room_for_kv_is_refused(free):
    free(40 * MIB)
    with pytest.raises(InvalidInputError, match="the weights leave 40 MiB, too little for KV"):
        CpuBackend(1).default_kv_tokens(KV_BYTES, 4096, 32)


@pytest.mark.parametrize(
    ("backend", "gibibytes", "options", "message"),
    [
        ("cpu", 7, {}, "need 7.5 GiB, and 7.0 GiB are free: set quantize to int8, or use a smaller model"),
        ("cpu", 3, {}, "set quantize to q4_k"),
        ("cpu", 3, {"quantize": "int8"}, "need 4.0 GiB.*set quantize to q4_k"),
        ("cpu", 2, {}, "are free: use a smaller model"),
        ("cpu", 8, {"draft": never_loaded(LARGE), "draft_quantize": "auto"}, "need 11.5 GiB"),
        ("reference", 14, {}, "need 15.0 GiB.*are free: use a smaller model"),
        ("cuda", 7, {}, "need 7.5 GiB.*are free: use a smaller model"),
        ("cpu", 8, {}, None),
        ("cpu", 3, {"quantize": "int4"}, None),
        ("cuda", 8, {}, None),
    ],
)
def test_weights_that_cannot_fit_are_refused_before_they_load(free, backend, gibibytes, options, message):
    free(0 if backend == "cuda" else gibibytes * GIB)
    backend = stand_in_backend(free=gibibytes * GIB) if backend == "cuda" else backend
    with pytest.raises(InvalidInputError if message else LoadedError, match=message):
        tiny_engine(backend, never_loaded(LARGE), **options)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("kind", ["dense", "tied", "experts", "nvfp4"])
@pytest.mark.slow
def test_the_estimate_is_close_below_what_the_kernels_hold(tmp_path, kind, quantize):
    sizes = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256}
    if kind == "nvfp4":
        write_compressed_tensors(tmp_path, "qwen3_moe")
        model = Checkpoint.open(tmp_path)
    elif kind == "experts":
        model = Checkpoint.random(SIZES | FAMILIES["qwen3_moe"] | sizes)
    else:
        model = Checkpoint.random(CONFIG | sizes | {"tie_word_embeddings": kind == "tied"})
    backend = BACKENDS["cpu"]()
    held = backend.load(model.description, model.open_weights(), quantize).weight_bytes
    least = 0.8 if kind == "nvfp4" else 0.85  # NVFP4's scales are stored in one byte, and held in two.
    assert least * held < backend.weight_bytes(model.description, quantize) < 1.01 * held


def test_on_a_gpu_only_experts_with_an_fp4_kernel_stay_small():
    floats = Checkpoint.random(SIZES | FAMILIES["qwen3_moe"]).description
    nvfp4 = attrs.evolve(floats, precision=Precision.NVFP4, stored_bits=4.5)
    old, new = (stand_in_backend(capability=gpu) for gpu in [(9, 0), (10, 0)])
    assert old.weight_bytes(nvfp4, None) == new.weight_bytes(floats, None)
    assert new.weight_bytes(nvfp4, None) < old.weight_bytes(nvfp4, None) / 2


def test_an_explicit_pool_is_not_second_guessed(free, caplog):
    free(MIB)
    assert tiny_engine("cpu", TARGET, kv_tokens=4096).loop.scheduler.config.kv_tokens == 4096
    assert not caplog.messages
