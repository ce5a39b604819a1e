"""Opens a target and its drafter by name, without touching their weights."""

import os

from executor.assembly import Draft
from executor.models.checkpoint import Checkpoint
from executor.tokenization import Tokenizer, check_same_tokens, load_tokenizer
from phases import InvalidInputError


def open_pretrained(
    model: str | os.PathLike[str], draft: Draft | os.PathLike[str]
) -> tuple[Checkpoint, Draft, Tokenizer | None]:
    if not isinstance(model, str | os.PathLike):
        raise InvalidInputError(f"model must be a hub id or a directory, not {model!r:.60}")
    target = Checkpoint.open(model)
    tokenizer = load_tokenizer(target.name)
    if isinstance(draft, os.PathLike) or (isinstance(draft, str) and draft != "lookup"):
        draft = Checkpoint.open(draft)
        if tokenizer is not None and (theirs := load_tokenizer(draft.name)) is not None:
            check_same_tokens(tokenizer, theirs, draft.name)
    return target, draft, tokenizer
