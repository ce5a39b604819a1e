import sys

import pytest

from benchmarks.tiny_model import write_tiny_model
from executor.cli import main


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Run the command in an empty directory, and return its status, output and standard error."""
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["specphase", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def tiny(run, tiny_model):
    return lambda command, *arguments: run(command, "--model", tiny_model, "--backend", "cpu", *arguments)
