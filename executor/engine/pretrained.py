"""This module opens a target and its drafters by name, without loading their weights."""

import os
from collections.abc import Sequence

from executor.engine.assembly import Draft, OneDraft
from executor.models.checkpoint import Checkpoint, checkpoint_of
from executor.models.eagle import is_head
from executor.models.files import ModelFiles
from executor.models.head import head_of
from executor.models.tokenization import Tokenizer
from executor.models.tokenizer_files import check_same_tokens, load_tokenizer
from phases import InvalidInputError

Named = str | os.PathLike[str]
NamedDraft = OneDraft | Named | Sequence[OneDraft | Named] | None


def open_pretrained(model: Named, draft: NamedDraft) -> tuple[Checkpoint, Draft, Tokenizer | None]:
    if not isinstance(model, str | os.PathLike):
        raise InvalidInputError(f"model must be a hub id or a directory, not {model!r:.60}")
    files = ModelFiles.open(model)
    target = checkpoint_of(files)
    tokenizer = load_tokenizer(files, target.family)
    if draft is None:
        return target, None, tokenizer
    listed = draft if isinstance(draft, Sequence) and not isinstance(draft, str) else [draft]
    return target, [_open_drafter(member, tokenizer) for member in listed], tokenizer


def _open_drafter(draft: OneDraft | Named, tokenizer: Tokenizer | None) -> OneDraft:
    if not isinstance(draft, str | os.PathLike):
        return draft
    if draft == "lookup":
        return "lookup"
    files = ModelFiles.open(draft)
    if is_head(files.read_config()):
        return head_of(files)
    checkpoint = checkpoint_of(files)
    if tokenizer is not None and (theirs := load_tokenizer(files, checkpoint.family)) is not None:
        check_same_tokens(tokenizer, theirs, checkpoint.name)
    return checkpoint
