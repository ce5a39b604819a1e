"""`make gpu-check`: checks the `cuda` back end on a real GPU, times it, and writes one JSON report."""

import argparse
import gc
import importlib.metadata
import json
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.gpu_check import families, models, timings
from benchmarks.gpu_check.checks import Figures, all_checks
from executor.backends.cuda import CudaBackend
from phases import InvalidInputError


def _compile_kernels() -> Figures:
    needed = models.random_model(models.LARGE), models.random_model(models.SMALL), models.windowed_model()
    others = (
        *map(models.random_model, models.FAMILIES.values()),
        *map(families.family_model, families.CONFIGS),
    )
    CudaBackend().prepare([model.description for model in (*needed, *others)])
    return {}


def _attempt(task: Callable[[], Figures]) -> Figures:
    started = time.perf_counter()
    try:
        figures = task()
    except Exception:
        figures = {"passed": False, "error": traceback.format_exc(limit=-8)}
    gc.collect()
    return {"passed": True, **figures, "seconds": round(time.perf_counter() - started, 1)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--only", default="", help="run only the parts whose names contain this")
    arguments = parser.parse_args()
    try:
        device = torch.cuda.get_device_name(CudaBackend().device)
    except InvalidInputError as error:
        parser.error(str(error))

    tasks = {
        "kernel compilation": _compile_kernels,
        **all_checks(),
        "speed of specphase": timings.specphase_speed,
        "speed of transformers": timings.transformers_speed,
    }
    versions = {
        name: importlib.metadata.version(name) for name in ("torch", "flashinfer-python", "transformers")
    }
    parts: dict[str, Figures] = {}
    for name, task in tasks.items():
        if arguments.only in name:
            parts[name] = _attempt(task)
            print("ok    " if parts[name]["passed"] else "FAILED", name, json.dumps(parts[name]), flush=True)
            arguments.report.write_text(
                json.dumps({"device": device, "versions": versions, "parts": parts}, indent=1)
            )
    return 0 if parts and all(part["passed"] for part in parts.values()) else 1


sys.exit(main())
