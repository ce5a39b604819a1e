"""This module loads a checkpoint's tokenizer as its files describe it, and never runs its code."""

import codecs
import re
import tempfile
from pathlib import Path

from transformers import TokenizersBackend

from executor.models.files import ModelFiles, read_bytes
from executor.models.gguf.container import GgufFile
from executor.models.gguf.tokenizer import GgufVocabulary
from executor.models.tokenization import Tokenizer
from phases.errors import InvalidInputError

_TOKENIZER, _SETTINGS = "tokenizer.json", "tokenizer_config.json"
_OLDER_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt")
_MORE_SETTINGS = ("chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
# Vendors hold ids for later use under names such as `<|reserved_special_token_7|>`, `<unused7>` and `[PAD7]`.
_RESERVED = re.compile(
    r"[<\[]\W?(reserved|unused|place\W?holder|dummy|extra|special|control|pad)\D*\d+\W?[>\]]", re.IGNORECASE
)


def load_tokenizer(files: ModelFiles | GgufFile, family: str) -> Tokenizer | None:
    """Return None for a checkpoint that was saved without a tokenizer."""
    if isinstance(files, GgufFile):
        return GgufVocabulary(files).tokenizer()
    whole = files.find(_TOKENIZER)
    if not (vocabulary := [whole] if whole else list(filter(None, map(files.find, _OLDER_VOCABULARIES)))):
        return None
    if "auto_map" in (files.read_json(_SETTINGS) or {}) and not whole:
        raise InvalidInputError(
            f"the tokenizer of {files.name} needs the checkpoint's own code (auto_map), which is never run: "
            f"save it with a {_TOKENIZER}"
        )
    paths = [*vocabulary, *filter(None, map(files.find, (_SETTINGS, *_MORE_SETTINGS)))]
    # Transformers gets copies, because it would put a template's byte-order mark into every prompt.
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            Path(folder, path.name).write_bytes(read_bytes(path).removeprefix(codecs.BOM_UTF8))
        try:
            if whole:  # The class that `AutoTokenizer` picks would replace the file's rules with its own.
                tokenizer: Tokenizer = TokenizersBackend.from_pretrained(folder, split_special_tokens=False)
            else:
                from transformers import AutoConfig, AutoTokenizer  # These are slow to import.

                config = AutoConfig.for_model(family)
                tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
        except Exception as error:  # The Rust library raises bare Exceptions.
            names = ", ".join(path.name for path in paths)
            raise InvalidInputError(
                f"the tokenizer of {files.name} did not load from {names}: {error!s:.200}"
            ) from error
    tokenizer.name_or_path = files.name
    if isinstance(tokenizer, TokenizersBackend):  # A file may keep these settings from its model's training.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def check_same_tokens(target: Tokenizer, drafter: Tokenizer, drafter_name: str) -> None:
    """Every id that both know must mean the same, unless one only reserves it."""
    if (ours := target.get_vocab()) == (vocabulary := drafter.get_vocab()):
        return
    theirs = {index: token for token, index in vocabulary.items()}
    # GGUF spells the spaces in SentencePiece's added tokens as they are.
    differing = [
        (index, token)
        for token, index in ours.items()
        if theirs.get(index, token).replace(" ", "▁") != token.replace(" ", "▁")
        and not (_RESERVED.fullmatch(token) or _RESERVED.fullmatch(theirs[index]))
    ]
    if differing:
        index, token = min(differing)
        raise InvalidInputError(
            f"the drafter {drafter_name} has another tokenizer: {len(differing)} ids differ, "
            f"and id {index} is {theirs[index]!r} to it but {token!r} to the target"
        )
