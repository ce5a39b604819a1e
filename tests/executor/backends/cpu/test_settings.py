"""Instruction sets, thread counts and the workers' lives."""

import sys
import time
from pathlib import Path

import pytest

from executor.backends import cpu
from executor.backends.cpu import CpuBackend, instruction_sets, is_built
from phases.errors import InvalidInputError
from tests.executor.backends.cpu.small_models import MODELS, extend, load, random_tokens

needs_extension = pytest.mark.skipif(not is_built(), reason="the extension is not built")
TASKS = Path("/proc/self/task")


@needs_extension
def test_the_argument_beats_the_variable_which_beats_the_best(monkeypatch):
    monkeypatch.delenv("SPECPHASE_CPU_ISA", raising=False)
    best = instruction_sets()[-1]
    assert CpuBackend().isa == best
    monkeypatch.setenv("SPECPHASE_CPU_ISA", "portable")
    assert CpuBackend().isa == "portable"
    assert CpuBackend(isa=best).isa == best


@needs_extension
def test_unknown_instruction_set(monkeypatch):
    with pytest.raises(InvalidInputError, match="isa must be one of portable, avx2, avx512, not 'sse'"):
        CpuBackend(isa="sse")
    monkeypatch.setenv("SPECPHASE_CPU_ISA", "neon")
    with pytest.raises(InvalidInputError, match="SPECPHASE_CPU_ISA must be"):
        CpuBackend()


def test_unavailable_instruction_set(monkeypatch):
    monkeypatch.setattr(cpu.backend, "instruction_sets", lambda: ("portable",))
    with pytest.raises(InvalidInputError, match="runs only portable"):
        CpuBackend(isa="avx2")


@pytest.mark.parametrize("threads", [0, -1, 1.5, True, "2", 10**6])
def test_bad_thread_count(threads):
    with pytest.raises(InvalidInputError, match="threads must be"):
        CpuBackend(threads)


def test_extension_not_built(monkeypatch):
    monkeypatch.setitem(sys.modules, "executor.backends.cpu._native", None)
    assert not is_built()
    assert instruction_sets() == ()
    with pytest.raises(InvalidInputError, match="not built"):
        CpuBackend()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


@needs_extension
@pytest.mark.skipif(not TASKS.exists(), reason="reads thread states from /proc")
def test_workers_sleep_when_idle_and_end_on_close():
    before = set(TASKS.iterdir())
    backend = CpuBackend(threads=4)
    workers = set(TASKS.iterdir()) - before
    assert len(workers) == 3
    model, tokens = load(backend, MODELS["odd"]), random_tokens(MODELS["odd"], 20)
    expected = extend(model, tokens)
    assert eventually(lambda: all("sleeping" in (worker / "status").read_text() for worker in workers))

    backend.close()
    backend.close()
    assert eventually(lambda: not workers & set(TASKS.iterdir()))
    assert extend(model, tokens).equal(expected)
