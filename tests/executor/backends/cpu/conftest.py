import pytest

from executor.backends.cpu import CpuBackend, instruction_sets


@pytest.fixture(params=instruction_sets())
def isa(request):
    """Every path that this machine runs. With no extension there is none, and the test is skipped."""
    return request.param


@pytest.fixture
def backend(isa):
    backend = CpuBackend(threads=2, isa=isa)
    yield backend
    backend.close()
