"""`backend="auto"` takes `cuda` only where it can run, and says what is missing elsewhere."""

import inspect
import sys

import pytest
import torch

from executor import Engine
from executor.backends import resolve_backend
from executor.backends.cuda import CudaBackend, kernels
from executor.backends.cuda.kernels import _nvcc  # Imported before the stand-ins can replace it.
from phases import InvalidInputError
from tests.executor.backends.cuda.stand_in import StandInGpu
from tests.executor.tiny import TARGET


@pytest.fixture
def toolkit(monkeypatch, tmp_path):
    """Sets up a machine with a recent GPU, FlashInfer, and nvcc under `CUDA_HOME`."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch(0o755)
    for name in ("CUDA_PATH", "FLASHINFER_NVCC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setattr(kernels, "_nvcc", _nvcc)
    monkeypatch.setitem(sys.modules, "flashinfer_jit_cache", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))
    return tmp_path


LACKS = {
    "needs an NVIDIA GPU": lambda patch, home: patch.setattr(torch.cuda, "is_available", lambda: False),
    "this GPU has 7.5": lambda patch, home: patch.setattr(
        torch.cuda, "get_device_capability", lambda _: (7, 5)
    ),
    "needs FlashInfer": lambda patch, home: patch.setitem(sys.modules, "flashinfer", None),
    "with nvcc": lambda patch, home: (home / "bin/nvcc").unlink(),
}


@pytest.mark.parametrize("reason", LACKS)
def test_auto_takes_cpu_and_says_why_and_cuda_is_refused(toolkit, monkeypatch, caplog, reason):
    assert resolve_backend("auto") == "cuda"
    LACKS[reason](monkeypatch, toolkit)
    with caplog.at_level("INFO", "specphase"):
        assert Engine(TARGET).backend.name == "cpu"
    (record,) = caplog.records
    assert "took the cpu back end" in record.message
    assert reason in record.message
    assert record.levelname == ("INFO" if reason == "needs an NVIDIA GPU" else "WARNING")
    with pytest.raises(InvalidInputError, match=reason):
        CudaBackend(gpu=None if "GPU" in reason else StandInGpu())


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH", "PATH"])
def test_nvcc_is_looked_for_where_flashinfer_looks(toolkit, monkeypatch, variable):
    from flashinfer.jit.cpp_ext import get_cuda_path

    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.setenv(variable, f"{toolkit}/bin:/usr/bin:/bin" if variable == "PATH" else str(toolkit))
    assert _nvcc() == f"{inspect.unwrap(get_cuda_path)()}/bin/nvcc" == f"{toolkit}/bin/nvcc"


def test_kernels_that_come_ready_built_need_no_nvcc(toolkit, monkeypatch):
    (toolkit / "bin/nvcc").unlink()
    (toolkit / "flashinfer_jit_cache.py").touch()
    monkeypatch.delitem(sys.modules, "flashinfer_jit_cache")
    monkeypatch.syspath_prepend(toolkit)
    assert resolve_backend("auto") == "cuda"
