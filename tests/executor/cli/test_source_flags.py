"""Every command that opens an engine passes on `--revision`, `--cache-dir`, `--tokenizer` and `--threads`."""

import io
import shutil

import pytest

from executor import Engine
from phases import InvalidInputError
from tests.executor.models.mock_hub import mock_hub
from tests.executor.models.test_checkpoints import edit


@pytest.mark.parametrize("line", ["generate Hello", "chat", "serve --port 0", "bench --context 8"])
def test_the_flags_reach_the_engine(run, tiny_model, tmp_path, monkeypatch, line):
    def stop_here(self, target, *, backend, tokenizer, **options):
        found = (target.description.max_context, tokenizer.name_or_path, backend.threads)
        backend.close()
        raise InvalidInputError(f"found {found}")

    old = shutil.copytree(tiny_model, tmp_path / "old")
    edit(old / "config.json", max_position_embeddings=99)
    monkeypatch.setattr(Engine, "__init__", stop_here)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    with mock_hub(monkeypatch, tmp_path / "usual") as hub:
        hub.repositories["acme/tiny"] = tiny_model
        hub.revisions = {("acme/tiny", name): ("d1" * 20, old) for name in ("v1", "d1" * 20)}
        flags = "--model acme/tiny --backend cpu --revision v1 --cache-dir own --tokenizer old --threads 3"
        code, _, err = run(*line.split(), *flags.split())
    assert (code, err.splitlines()[-1]) == (2, "specphase: found (99, 'old', 3)")
    assert (tmp_path / "own/models--acme--tiny").is_dir()
    assert not (tmp_path / "usual").exists()
