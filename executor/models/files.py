"""This module finds a checkpoint's files, in a directory or on the Hugging Face hub."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from executor.models import hub
from phases.errors import InvalidInputError

CONFIG, PICKLED_WEIGHTS = "config.json", "pytorch_model.bin"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
WEIGHT_FILES = (_WEIGHTS, _INDEX, PICKLED_WEIGHTS)


@attrs.frozen
class ModelFiles:
    """These are the files of one directory, or of one commit of a repository on the hub."""

    name: str
    directory: Path  # For a repository, this is the commit's folder in the hub's cache.
    on_hub: frozenset[str] = frozenset()  # These files are downloaded when they are first needed.
    options: hub.HubOptions | None = None  # Only a repository has them.

    @classmethod
    def open(
        cls, model: str | os.PathLike[str], options: hub.HubOptions = hub.DEFAULT_OPTIONS, first: str = CONFIG
    ) -> "ModelFiles":
        """Fetching `first` tells the revision's commit. That commit's cached files then need no request."""
        name = os.fspath(model)
        if os.path.isdir(name):
            return cls(name, Path(name))
        directory = hub.download(name, first, None, options).parent
        # A model would run wrongly without these, so a cache that cannot rule them out must hold them.
        usual = ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]
        if not any((directory / other).exists() for other in (_INDEX, PICKLED_WEIGHTS)):
            usual.append(_WEIGHTS)
        return cls(name, directory, hub.list_files(name, usual, options.at(directory.name)), options)

    def find(self, filename: str) -> Path | None:
        """Return the file, downloaded if need be, or None if the model has none of that name."""
        if self.options and filename in self.on_hub:
            return hub.download(self.name, filename, self.directory, self.options)
        path = self.directory / filename
        return path if os.path.lexists(path) else None  # A broken link is a fault, not an absent file.

    def read_json(self, filename: str) -> dict[str, Any] | None:
        return None if (path := self.find(filename)) is None else read_json_object(path)

    def read_config(self) -> dict[str, Any]:
        if (config := self.read_json(CONFIG)) is None:
            raise InvalidInputError(f"found no model at {self.name!r}: there is no {CONFIG}")
        return config

    def find_weights(self, *other_formats: str, naming: str = "") -> list[Path]:
        """Return the safetensors files, or else the first file of `other_formats` that the model has.

        Of several shards, only those count where a tensor's name has `naming` in it.
        """
        names = (_WEIGHTS, _INDEX, *other_formats)
        if (first := next(filter(None, map(self.find, names)), None)) is None:
            raise InvalidInputError(f"{self.name} has neither {' nor '.join(names)}")
        if first.suffix != ".json":
            return [first]
        shards = read_json_object(first).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
            raise InvalidInputError(f"the safetensors index of {self.name} has no weight_map of file names")
        paths = []
        for shard in sorted({shard for name, shard in shards.items() if naming in name}):
            if (path := self.find(shard)) is None:
                raise InvalidInputError(f"{self.name} has no {shard}, which its safetensors index lists")
            paths.append(path)
        return paths


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidInputError(f"{path} cannot be read: {error.strerror}") from error


def read_json_object(path: Path) -> dict[str, Any]:
    data = read_bytes(path)
    try:
        content = json.loads(data)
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
