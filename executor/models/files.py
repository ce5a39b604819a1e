"""A checkpoint's files, in a directory or on the Hugging Face hub."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import safetensors.torch
import torch
from huggingface_hub import errors as hub_errors
from torch import Tensor

from phases.errors import InvalidInputError


def find(model: str, filename: str) -> Path | None:
    """The file, downloaded if need be; None if the model has none of that name."""
    if Path(model).is_dir():
        path = Path(model, filename)
        return path if path.is_file() else None
    try:
        # The config is read first and asks the hub for the newest revision, so the other files need not.
        if filename != "config.json" and (cached := huggingface_hub.try_to_load_from_cache(model, filename)):
            return Path(cached) if isinstance(cached, str) else None  # It also records what does not exist.
        return Path(huggingface_hub.hf_hub_download(model, filename))
    except hub_errors.EntryNotFoundError:
        return None
    except (OSError, hub_errors.HFValidationError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InvalidInputError(
            f"{model!r} is no directory, and the hub did not give it: {reason}"
        ) from error


def read_json(model: str, filename: str) -> dict[str, Any] | None:
    if (path := find(model, filename)) is None:
        return None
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


def read_tensors(model: str) -> dict[str, Tensor]:
    """Every tensor of a small checkpoint, which may be pickled."""
    paths = [path for filename in shard_names(model) if (path := find(model, filename))]
    pickled = None if paths else find(model, "pytorch_model.bin")
    if not paths and not pickled:
        raise InvalidInputError(f"{model} has neither model.safetensors nor pytorch_model.bin")
    try:
        if pickled:
            tensors = torch.load(pickled, map_location="cpu", weights_only=True)
        else:
            tensors = {name: t for path in paths for name, t in safetensors.torch.load_file(path).items()}
    except Exception as error:  # Unpickling raises many types.
        raise InvalidInputError(
            f"the weights of {model} are damaged, or hold more than tensors ({type(error).__name__})"
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InvalidInputError(f"{pickled} must hold tensors by name")
    return tensors


def shard_names(model: str) -> list[str]:
    if find(model, "model.safetensors") or not (index := read_json(model, "model.safetensors.index.json")):
        return ["model.safetensors"]
    shards = index.get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise InvalidInputError(f"the safetensors index of {model} has no weight_map of file names")
    return sorted(set(shards.values()))
