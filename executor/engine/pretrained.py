"""A target and its drafters are opened by name, without loading their weights."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from executor.drafters.base import Drafter
from executor.drafters.corpus import read_corpus
from executor.drafters.ensemble import keeps_state
from executor.drafters.lookup import LookupDrafter
from executor.engine.drafters import KEYWORDS, Draft, OneDraft, Unloaded
from executor.models.checkpoint import Checkpoint, checkpoint_of
from executor.models.files import ModelFiles
from executor.models.gguf.container import GgufFile
from executor.models.gguf.locate import open_files, open_tokenizer_files
from executor.models.head import MtpHead, head_of
from executor.models.hub import DEFAULT_OPTIONS, HubOptions
from executor.models.self_draft import PREFIX, SelfDraft
from executor.models.siblings import small_sibling
from executor.models.tokenization import Tokenizer
from executor.models.tokenizer_files import check_same_tokens, load_tokenizer
from phases import InvalidInputError

Named = str | os.PathLike[str]
NamedDraft = OneDraft | Named | Sequence[OneDraft | Named] | None

_log = logging.getLogger("specphase")


def open_pretrained(
    model: Named,
    draft: NamedDraft,
    hub: HubOptions = DEFAULT_OPTIONS,
    tokenizer: Tokenizer | Named | None = None,
) -> tuple[Checkpoint, Draft, Tokenizer | None]:
    if not isinstance(model, str | os.PathLike):
        raise InvalidInputError(f"model must be a hub id, a directory or a GGUF file, not {model!r:.60}")
    files = open_files(model, hub)
    target = checkpoint_of(files)
    if tokenizer is None:
        loaded = load_tokenizer(files, target.family)
    elif isinstance(tokenizer, str | os.PathLike):
        if (loaded := load_tokenizer(open_tokenizer_files(tokenizer, model, hub), target.family)) is None:
            raise InvalidInputError(f"found no tokenizer at {os.fspath(tokenizer)!r}")
    elif hasattr(tokenizer, "get_vocab") and hasattr(tokenizer, "apply_chat_template"):
        loaded = tokenizer
    else:
        raise InvalidInputError(
            f"tokenizer must be a model's name or a transformers tokenizer, not {tokenizer!r:.60}"
        )
    # The target's revision means nothing in another repository.
    return target, open_drafts(draft, target, loaded, hub.at(None)), loaded


def open_drafts(
    draft: NamedDraft, target: Checkpoint, tokenizer: Tokenizer | None, hub: HubOptions = DEFAULT_OPTIONS
) -> Draft:
    if draft is None:
        return None
    listed = draft if isinstance(draft, Sequence) and not isinstance(draft, str) else [draft]
    opened = [_open_drafter(member, tokenizer, hub) for member in listed]
    return resolve_auto(opened, target, tokenizer, hub)


def resolve_auto(
    draft: Draft, target: Checkpoint, tokenizer: Tokenizer | None, hub: HubOptions = DEFAULT_OPTIONS
) -> Draft:
    """Replace "auto", alone or in a list, with lookup and the target's MTP head or else its small sibling."""
    listed: list[Any] = list(draft) if isinstance(draft, list | tuple) else [draft]
    if "auto" not in listed:
        return draft
    others = [member for member in listed if member not in ("auto", "lookup")]
    try:
        companion = _open_companion(target, tokenizer, others, hub)
    except InvalidInputError as reason:
        _log.info("drafting with lookup, and no MTP head or small sibling: %s", reason)
        return ["lookup", *others]
    _log.info("drafting with lookup and %s", companion.name)
    return ["lookup", companion, *others]


def _open_companion(
    target: Checkpoint, tokenizer: Tokenizer | None, others: Sequence[OneDraft], hub: HubOptions
) -> Unloaded:
    if any(
        m == "mtp" or isinstance(m, Unloaded) or (isinstance(m, Drafter) and keeps_state(m)) for m in others
    ):
        raise InvalidInputError("another of the drafters keeps state, and only one may")
    try:
        MtpHead().pair_with(target)
        return MtpHead()
    except InvalidInputError as reason:
        if (name := small_sibling(target.origin or target.name)) is None:
            raise InvalidInputError(f"{reason}; of siblings, none is known") from reason
    sibling = _open_model(ModelFiles.open(name, hub), tokenizer)
    sibling.open_weights()  # Weights that are absent or damaged must fail here, where lookup can stand in.
    return sibling


def _open_drafter(draft: OneDraft | Named, tokenizer: Tokenizer | None, hub: HubOptions) -> OneDraft:
    if not isinstance(draft, str | os.PathLike):
        return draft
    if draft in KEYWORDS:
        return str(draft)
    if isinstance(draft, str) and draft.startswith(PREFIX):
        return SelfDraft.parse(draft)
    if isinstance(draft, str) and draft.startswith("lookup:"):
        return LookupDrafter(corpus=read_corpus(Path(draft.removeprefix("lookup:")), tokenizer))
    files = open_files(draft, hub)
    if isinstance(files, ModelFiles) and (head := head_of(files)):
        return head
    return _open_model(files, tokenizer)


def _open_model(files: ModelFiles | GgufFile, tokenizer: Tokenizer | None) -> Checkpoint:
    checkpoint = checkpoint_of(files)
    if tokenizer is not None and (theirs := load_tokenizer(files, checkpoint.family)) is not None:
        check_same_tokens(tokenizer, theirs, checkpoint.name)
    return checkpoint
