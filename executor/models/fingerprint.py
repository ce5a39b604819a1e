"""A fingerprint tells models apart by their files, since one name or path can hold other weights tomorrow."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from executor.models.files import ModelFiles
from executor.models.gguf.container import GgufFile
from phases.errors import InvalidInputError

_DIGITS = 16
_TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt",
    "chat_template.jinja", "special_tokens_map.json", "added_tokens.json",
)  # fmt: skip
_MODEL_FILES = ("config.json", "generation_config.json", "hf_quant_config.json", "*.safetensors")


def fingerprint(files: ModelFiles | GgufFile, *, with_weights: bool = True) -> str:
    """A repository is known by its commit. Other files are read whole."""
    if isinstance(files, GgufFile):
        return _of_contents(files.parts)
    if files.options:
        return files.directory.name[:_DIGITS]
    patterns = _TOKENIZER_FILES + _MODEL_FILES * with_weights
    paths = (path for pattern in patterns for path in sorted(files.directory.glob(pattern)))
    return _of_contents(path for path in paths if not path.name.startswith("."))


def _of_contents(paths: Iterable[Path]) -> str:
    whole = hashlib.sha256()
    for path in paths:
        try:
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise InvalidInputError(f"{path} cannot be read: {error.strerror}") from error
    return whole.hexdigest()[:_DIGITS]
