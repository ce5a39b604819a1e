import subprocess
import sys
from pathlib import Path

IMPORT_EVERYTHING = """
import importlib, pkgutil, sys, phases, phases.toy
assert "hypothesis" not in sys.modules
for module in pkgutil.walk_packages(phases.__path__, "phases."):
    importlib.import_module(module.name)
print(sorted({"torch", "executor", "phases.fuzz"} & sys.modules.keys()))
"""


def test_phases_imports_neither_torch_nor_the_executor():
    root = Path(__file__).parents[2]
    run = subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], cwd=root, capture_output=True, text=True)
    assert run.stdout == "['phases.fuzz']\n", run.stderr
