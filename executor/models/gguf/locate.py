"""A model's name is resolved to a transformers checkpoint, or to the parts of one GGUF file."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from executor.models import hub
from executor.models.files import CONFIG, WEIGHT_FILES, ModelFiles
from executor.models.gguf.container import GgufFile
from phases.errors import InvalidInputError

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_NOT_A_MODEL = re.compile(r"^\.|mmproj|imatrix", re.IGNORECASE)  # These lie beside models, as GGUF files too.


def open_files(
    model: str | os.PathLike[str], options: hub.HubOptions = hub.DEFAULT_OPTIONS
) -> ModelFiles | GgufFile:
    """A folder or repository that has both kinds gives its checkpoint, unless the name has a tag."""
    name = os.fspath(model)
    place, tag = name.rsplit(":", 1) if ":" in name and not os.path.exists(name) else (name, None)
    # Training scripts pass "main" with every model.
    if options.revision not in (None, "main") and os.path.exists(place):
        raise InvalidInputError(f"{place!r} is a local path, and only a model on the hub has a revision")
    if os.path.isfile(name):
        return _in_folder(name, Path(name).parent, Path(name).name)
    if os.path.isdir(place):
        listed = _list_folder(place)
        if tag is None and not _has_only_gguf(listed):
            return ModelFiles.open(name)
        return _in_folder(name, Path(place), _choose(place, listed, tag))
    if place.lower().endswith(".gguf"):
        raise InvalidInputError(f"there is no file {name!r}")
    if tag is not None:
        return _on_hub(name, place, tag, options)
    try:
        files = ModelFiles.open(name, options)
    except hub.NotFoundError:
        if not _models(hub.list_revision(name, lambda cached: True, options)):
            raise
        return _on_hub(name, name, None, options)
    return _on_hub(name, name, None, options) if _has_only_gguf(files.on_hub) else files


def open_tokenizer_files(
    name: str | os.PathLike[str], model: str | os.PathLike[str], options: hub.HubOptions
) -> ModelFiles | GgufFile:
    """The revision in `options` is the model's. Another repository may hold a tokenizer and nothing else."""
    options = options if name == model else options.at(None)
    try:
        return open_files(name, options)
    except hub.NotFoundError:
        return ModelFiles.open(name, options, first="tokenizer_config.json")


def _list_folder(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise InvalidInputError(f"{folder} cannot be read: {error.strerror}") from error


def _in_folder(name: str, folder: Path, filename: str) -> GgufFile:
    return GgufFile.open(name, [folder / part for part in _parts(filename)])


def _on_hub(name: str, repository: str, tag: str | None, options: hub.HubOptions) -> GgufFile:
    listed = hub.list_revision(repository, lambda cached: bool(_matching(_models(cached), tag)), options)
    first, *others = _parts(_choose(repository, listed, tag))
    path = hub.download(repository, first, None, options)
    snapshot = path.parents[first.count("/")]
    return GgufFile.open(
        name, [path, *(hub.download(repository, part, snapshot, options) for part in others)]
    )


def _has_only_gguf(listed: Collection[str]) -> bool:
    """Many repositories of GGUF files keep the `config.json` of the model that they were made from."""
    return bool(_models(listed)) and not (CONFIG in listed and any(name in listed for name in WEIGHT_FILES))


def _parts(filename: str) -> list[str]:
    """Any part of a split file stands for all of them."""
    if not (match := _PART.fullmatch(filename)) or not (count := int(match[2])):
        return [filename]
    return [f"{match[1]}-{number:05}-of-{match[2]}{match[3]}" for number in range(1, count + 1)]


def _models(listed: Collection[str]) -> list[str]:
    """Return the first part of each model."""
    files = (name for name in listed if name.lower().endswith(".gguf"))
    return sorted({_parts(name)[0] for name in files if not _NOT_A_MODEL.search(PurePosixPath(name).name)})


def _matching(models: list[str], tag: str | None) -> list[str]:
    """As in llama.cpp, a tag is a whole word of the name, so that F16 does not match BF16."""
    if tag is None or tag in models:
        return [tag] if tag else models
    return [name for name in models if re.search(rf"(^|[-./]){re.escape(tag)}[-.]", name, re.IGNORECASE)]


def _choose(place: str, listed: Collection[str], tag: str | None) -> str:
    if not (models := _models(listed)):
        raise InvalidInputError(f"{place!r} has no GGUF file")
    if len(matching := _matching(models, tag)) == 1:
        return matching[0]
    found = f"{len(matching) or 'no'} GGUF files{'' if tag is None else f' for {tag!r}'}"
    choices = ", ".join(matching or models)
    raise InvalidInputError(f"{place!r} has {found}; write {place}:TYPE or {place}:FILE for one of {choices}")
