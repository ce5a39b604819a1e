"""This module asks the Hugging Face hub for files, and says why one did not come."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import attrs
import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from phases.errors import InvalidInputError

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class NotFoundError(InvalidInputError):
    """The repository lacks the file, or the hub could not be asked and the cache lacks it."""


@attrs.frozen
class HubOptions:
    """These say which commit of a repository is read, and where its files are kept."""

    revision: str | None = None  # It is a branch, a tag or a commit. None is the default branch.
    cache_dir: str | os.PathLike[str] | None = None

    def __attrs_post_init__(self) -> None:
        if self.revision is not None and not (isinstance(self.revision, str) and self.revision.strip()):
            raise InvalidInputError(
                f"revision must be a branch, a tag or a commit, not {self.revision!r:.40}"
            )
        if self.cache_dir is not None and not (
            isinstance(self.cache_dir, str | os.PathLike) and self.cache_dir
        ):
            raise InvalidInputError(f"cache_dir must be a folder's path, not {self.cache_dir!r:.40}")

    @property
    def keywords(self) -> dict[str, Any]:
        return {"revision": self.revision, "cache_dir": self.cache_dir and os.path.expanduser(self.cache_dir)}

    def at(self, revision: str | None) -> "HubOptions":
        return attrs.evolve(self, revision=revision)


DEFAULT_OPTIONS = HubOptions()


def download(
    repository: str, filename: str, snapshot: Path | None = None, options: HubOptions = DEFAULT_OPTIONS
) -> Path:
    """Return a file of the revision, or of the commit whose folder in the cache is `snapshot`."""
    try:
        own = options.at(snapshot.name) if snapshot else options
        return Path(huggingface_hub.hf_hub_download(repository, filename, **own.keywords))
    except Exception as error:  # The HTTP client and the Xet client raise types of their own.
        kind = NotFoundError if isinstance(error, errors.EntryNotFoundError) else InvalidInputError
        raise kind(_explain(error, repository, filename, snapshot, options)) from error


def list_revision(
    repository: str, cache_suffices: Callable[[list[str]], bool], options: HubOptions
) -> list[str]:
    """Return the names of the revision's files, or of the cached ones if the hub does not answer."""
    try:
        return huggingface_hub.HfApi().list_repo_files(repository, revision=options.revision)
    except Exception as error:
        if cache_suffices(cached := _list_cached(repository, options)):
            return cached
        raise InvalidInputError(_explain(error, repository, "the file", None, options)) from error


def _list_cached(repository: str, options: HubOptions) -> list[str]:
    try:
        folder = Path(
            huggingface_hub.snapshot_download(
                repository, allow_patterns=[], local_files_only=True, **options.keywords
            )
        )
    except (OSError, ValueError):
        return []
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def list_files(repository: str, usual: Iterable[str], commit: HubOptions) -> frozenset[str]:
    """Return the names of a commit's files, so that a failed fetch is never taken for an absent file.

    Where neither the hub nor the cache has that list, return those of `usual` that may exist.
    """
    no_bars: Any = functools.partial(tqdm, disable=True)
    try:
        # The config is cached already. This call caches the list, and makes no request once it has.
        huggingface_hub.snapshot_download(
            repository, allow_patterns="config.json", tqdm_class=no_bars, **commit.keywords
        )
        files = huggingface_hub.get_cached_repo_tree(repository, **commit.keywords)
        return frozenset(file.path for file in files)
    except Exception:  # Whatever the cause is, `download` names it if a file is then needed.
        cached = {
            name: huggingface_hub.try_to_load_from_cache(repository, name, **commit.keywords)
            for name in usual
        }
        return frozenset(name for name in usual if cached[name] is not huggingface_hub._CACHED_NO_EXIST)


def _explain(
    error: BaseException, repository: str, filename: str, snapshot: Path | None, options: HubOptions
) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):  # This only says that the cache did not help.
        error = error.__cause__ or error
    wanted = f"{filename} of {repository!r}" + (
        f" at revision {options.revision!r}" if options.revision else ""
    )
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
        case errors.RevisionNotFoundError():
            return f"{repository!r} has no branch, tag or commit {options.revision or 'main'!r}"
        case errors.RemoteEntryNotFoundError():
            return f"{repository!r} is on the hub, but it has no {filename}: name a checkpoint or GGUF files"
        case errors.HfHubHTTPError() if (status := error.response.status_code) in (401, 403):
            return f"the hub denied access to {wanted} (HTTP {status}): check the name, or {_LOG_IN}"
        case errors.HfHubHTTPError():
            cause, step = f"the hub answered HTTP {error.response.status_code}", "try again later"
        case errors.OfflineModeIsEnabled():
            cause, step = "the hub is switched off", "unset HF_HUB_OFFLINE"
        case OSError(errno=int()):
            setting = "cache_dir" if options.cache_dir else "HF_HOME"
            return f"{wanted} could not be saved ({error}): make room, or set {setting} to another folder"
        case _:
            cause = f"{constants.ENDPOINT} could not be reached ({type(error).__name__}: {error!s:.200})"
            step = "check the connection and try again"
    other_step = f", or give {snapshot} as the model to use only what is cached" if snapshot else ""
    return f"{wanted} is not cached, and {cause}: {step}{other_step}"
