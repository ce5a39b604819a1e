"""This module finds a checkpoint's files, in a directory or on the Hugging Face hub."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import huggingface_hub
from huggingface_hub import errors as hub_errors

from phases.errors import InvalidInputError

CONFIG = "config.json"


@attrs.frozen
class ModelFiles:
    """These are the files of one directory, or of one commit of a repository on the hub."""

    name: str
    directory: Path  # For a repository, this is the commit's folder in the hub's cache.
    on_hub: bool = False

    @classmethod
    def open(cls, model: str | os.PathLike[str]) -> "ModelFiles":
        """Ask the hub for the newest commit once. That commit's cached files then need no request."""
        name = os.fspath(model)
        if os.path.isdir(name):
            return cls(name, Path(name))
        if (config := _download(name, CONFIG, None)) is None:
            raise InvalidInputError(f"found no model at {name!r}: there is no {CONFIG}")
        return cls(name, config.parent, on_hub=True)

    def find(self, filename: str) -> Path | None:
        """Return the file, downloaded if need be, or None if the model has none of that name."""
        if self.on_hub:
            return _download(self.name, filename, self.directory.name)
        path = self.directory / filename
        return path if path.is_file() else None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        return None if (path := self.find(filename)) is None else read_json_object(path)

    def read_config(self) -> dict[str, Any]:
        if (config := self.read_json(CONFIG)) is None:
            raise InvalidInputError(f"found no model at {self.name!r}: there is no {CONFIG}")
        return config

    def find_weights(self, *other_formats: str) -> list[Path]:
        """Return the safetensors files, or else the first file of `other_formats` that the model has."""
        names = ("model.safetensors", "model.safetensors.index.json", *other_formats)
        if (first := next(filter(None, map(self.find, names)), None)) is None:
            raise InvalidInputError(f"{self.name} has neither {' nor '.join(names)}")
        if first.suffix != ".json":
            return [first]
        shards = read_json_object(first).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise InvalidInputError(f"the safetensors index of {self.name} has no weight_map of file names")
        paths = []
        for shard in sorted(set(shards.values())):
            if (path := self.find(shard)) is None:
                raise InvalidInputError(f"{self.name} has no {shard}, which its safetensors index lists")
            paths.append(path)
        return paths


def _download(repository: str, filename: str, commit: str | None) -> Path | None:
    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=commit))
    except hub_errors.EntryNotFoundError:
        return None
    except (OSError, hub_errors.HFValidationError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InvalidInputError(
            f"{repository!r} is no directory, and the hub did not give it: {reason}"
        ) from error


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InvalidInputError(f"{path} must hold a JSON object")
    return content


def section(settings: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    value = settings.get(name) or {}
    if not isinstance(value, Mapping):
        raise InvalidInputError(f"{name} must be a JSON object, not {value!r:.40}")
    return value
