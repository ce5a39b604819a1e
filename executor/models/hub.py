"""This module asks the Hugging Face hub for files, and says why one did not come."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from phases.errors import InvalidInputError

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class NotFoundError(InvalidInputError):
    """The repository lacks the file, or the hub could not be asked and the cache lacks it."""


def download(repository: str, filename: str, snapshot: Path | None = None) -> Path:
    """Return a file of the newest commit, or of the commit whose folder in the cache is `snapshot`."""
    try:
        commit = snapshot.name if snapshot else None
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=commit))
    except Exception as error:  # The HTTP client and the Xet client raise types of their own.
        kind = NotFoundError if isinstance(error, errors.EntryNotFoundError) else InvalidInputError
        raise kind(_explain(error, repository, filename, snapshot)) from error


def list_newest(repository: str, cache_suffices: Callable[[list[str]], bool]) -> list[str]:
    """Return the names of the newest commit's files, or of the cached ones if the hub does not answer."""
    try:
        return huggingface_hub.HfApi().list_repo_files(repository)
    except Exception as error:
        if cache_suffices(cached := _list_cached(repository)):
            return cached
        raise InvalidInputError(_explain(error, repository, "the file", None)) from error


def _list_cached(repository: str) -> list[str]:
    try:
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return []
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def list_files(repository: str, commit: str, usual: Iterable[str]) -> frozenset[str]:
    """Return the names of a commit's files, so that a failed fetch is never taken for an absent file.

    Where neither the hub nor the cache has that list, return those of `usual` that may exist.
    """
    no_bars: Any = functools.partial(tqdm, disable=True)
    try:
        # The config is cached already. This call caches the list, and makes no request once it has.
        huggingface_hub.snapshot_download(
            repository, revision=commit, allow_patterns="config.json", tqdm_class=no_bars
        )
        files = huggingface_hub.get_cached_repo_tree(repository, revision=commit)
        return frozenset(file.path for file in files)
    except Exception:  # Whatever the cause is, `download` names it if a file is then needed.
        cached = functools.partial(huggingface_hub.try_to_load_from_cache, repository, revision=commit)
        return frozenset(name for name in usual if cached(name) is not huggingface_hub._CACHED_NO_EXIST)


def _explain(error: BaseException, repository: str, filename: str, snapshot: Path | None) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):  # This only says that the cache did not help.
        error = error.__cause__ or error
    wanted = f"{filename} of {repository!r}"
    match error:
        case errors.HFValidationError():
            return f"{repository!r} is no directory, nor a hub id such as 'organisation/model'"
        case errors.GatedRepoError():
            page = f"{constants.ENDPOINT}/{repository}"
            return f"{repository!r} is gated: ask for access at {page}, then {_LOG_IN}"
        case errors.RepositoryNotFoundError():
            return (
                f"{repository!r} is no directory, and the hub shows no such model: check the spelling, "
                f"or if it is private, {_LOG_IN}"
            )
        case errors.RemoteEntryNotFoundError():
            return f"{repository!r} is on the hub, but it has no {filename}: name a checkpoint or GGUF files"
        case errors.HfHubHTTPError() if (status := error.response.status_code) in (401, 403):
            return f"the hub denied access to {wanted} (HTTP {status}): check the name, or {_LOG_IN}"
        case errors.HfHubHTTPError():
            cause, step = f"the hub answered HTTP {error.response.status_code}", "try again later"
        case errors.OfflineModeIsEnabled():
            cause, step = "the hub is switched off", "unset HF_HUB_OFFLINE"
        case OSError(errno=int()):
            return f"{wanted} could not be saved ({error}): make room, or set HF_HOME to another folder"
        case _:
            cause = f"{constants.ENDPOINT} could not be reached ({type(error).__name__}: {error!s:.200})"
            step = "check the connection and try again"
    other_step = f", or give {snapshot} as the model to use only what is cached" if snapshot else ""
    return f"{wanted} is not cached, and {cause}: {step}{other_step}"
