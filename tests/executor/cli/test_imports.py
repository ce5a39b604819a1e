"""A command's start-up is mostly imports, so the slow ones that it does not need must stay out."""

import subprocess
import sys

import pytest

from tests.executor.models.test_gguf_names import both_kinds

SLOW = {"transformers.models", "transformers.activations", "torch._dynamo", "sympy", "hypothesis", "fastapi"}
PROGRAM = """
import atexit, sys
from executor.cli import main
atexit.register(lambda: print(*sys.modules))
main()
"""


@pytest.mark.slow
def test_generate_imports_nothing_slow_for_either_kind_of_model(tmp_path):
    file, checkpoint = both_kinds(tmp_path)
    arguments = [
        "generate",
        "--model",
        file,
        "--draft",
        checkpoint,
        "--backend",
        "cpu",
        "--max-tokens",
        "4",
        "hi",
    ]
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, *arguments], capture_output=True, input=b"", timeout=300, check=True
    )
    imported = set(done.stdout.decode().split())
    assert "executor.engine.engine" in imported
    assert not SLOW & imported
