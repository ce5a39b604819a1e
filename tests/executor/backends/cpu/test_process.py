"""The back end keeps to its threads, survives a fork, and names the compiler that it needs."""

import os
import platform
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from executor.backends.cpu import CpuBackend

ROOT = Path(__file__).parents[4]
ENGINE = """
import os, signal, sys, threading, time
import torch
from executor import Checkpoint, Engine, SamplingParams
from executor.backends.cpu import CpuBackend
from phases import DynamicTree

sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
model = Checkpoint.random(sizes | dict(vocab_size=50_000, max_position_embeddings=64))
params = SamplingParams(max_tokens=6, temperature=0.8, seed=1, repetition_penalty=1.1, logprobs=2)
"""


def run(program, **variables):
    ended = subprocess.run(
        [sys.executable, "-c", ENGINE + program],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout.split()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_one_thread_means_one_thread_even_when_drafting():
    program = """
def threads():
    return len(os.listdir("/proc/self/task"))

before = threads()
engine = Engine(model, draft=model, backend=CpuBackend(threads=1), shape=DynamicTree(2, 2, 3))
results = engine.generate([[1, 2], [3]], params)
print(min(result.stats.drafted for result in results) > 0, threads() - before)
torch.ones(1 << 20).exp()
print(torch.get_num_threads(), threads() - before)
"""
    # The user's own work afterwards has all of torch's threads.
    assert run(program, OMP_NUM_THREADS="2", MKL_NUM_THREADS="2") == ["True", "0", "2", "1"]


def test_the_limit_holds_for_the_stepping_thread_alone():
    seen, usual = [], torch.get_num_threads()
    other = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
    torch.set_num_threads(3)
    try:
        with CpuBackend(threads=2).in_use():
            seen.append(torch.get_num_threads())
            other.start()
            other.join()
        seen.append(torch.get_num_threads())
    finally:
        torch.set_num_threads(usual)
    assert seen == [2, 3, 3]


@pytest.mark.slow
def test_a_forked_child_can_exit_close_and_generate():
    program = """
engine = Engine(model, backend=CpuBackend(threads=3))
expected = engine.generate([[1, 2]], params)[0].token_ids

def child(action):
    if (pid := os.fork()) == 0:
        signal.alarm(20)
        action()
        sys.exit()
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)

def generate():
    assert engine.generate([[1, 2]], params)[0].token_ids == expected

time.sleep(0.1)  # The workers fall asleep.
for action in (lambda: None, engine.close, generate):
    child(action)

# Now another thread is inside a native call, and holds the pool's lock.
logits, done = torch.zeros(64, 50_000), threading.Event()

def keep_busy():
    while not done.is_set():
        engine.backend.log_normalizers(logits)

threading.Thread(target=keep_busy).start()
time.sleep(0.05)
child(engine.close)
done.set()
generate()
"""
    assert run(program, OMP_NUM_THREADS="1") == ["0"] * 4


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64" or not shutil.which("cmake"), reason="needs CMake on x86")
def test_an_old_compiler_is_named_before_anything_is_built(tmp_path):
    """The wrapper refuses the flag that GCC 9 does not know."""
    compiler = tmp_path / "old-c++"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-mavx512bf16*) exit 1;; esac\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", f"-DCMAKE_CXX_COMPILER={compiler}"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode
    assert f"needs GCC 10 or Clang 11, or later, but {compiler} is" in " ".join(ended.stderr.split())
