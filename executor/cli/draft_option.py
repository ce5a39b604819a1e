"""`--draft` spells a list of drafters as text."""

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from phases import InvalidInputError

if TYPE_CHECKING:
    from executor.drafters.base import Drafter

_LAYERS = re.compile(r"\d+(-\d+)?")
_NAMED = re.compile(r"([^=:,/]+)=(.+)")


def named_drafters(texts: Sequence[str]) -> list[tuple[str | None, str]]:
    """Split each `NAME=DRAFTERS`. Several drafters all get a name, which by default is their own text."""
    pairs: list[tuple[str | None, str]] = []
    for text in texts:
        if (match := _NAMED.fullmatch(text.strip())) and not os.path.exists(text.strip()):
            pairs.append((match[1].strip(), match[2].strip()))
        else:
            pairs.append((text.strip() if len(texts) > 1 else None, text))
    if len(dict(pairs)) < len(pairs):
        raise InvalidInputError("two of the drafters have one name; write --draft NAME=DRAFTER")
    return pairs


def parse_drafters(text: str) -> list["str | Drafter"]:
    from executor.engine.drafters import KEYWORDS

    names: list[str] = []
    for part in map(str.strip, text.split(",")):
        if names and names[-1].startswith("self:") and _LAYERS.fullmatch(part):
            names[-1] += f",{part}"
        else:
            kind, colon, rest = part.partition(":")
            names.append(kind.lower() + colon + rest if kind.lower() in (*KEYWORDS, "self") else part)
    return [_load(name) if _names_an_object(name) else name for name in names]


def _names_an_object(name: str) -> bool:
    """A folder of GGUF files takes a colon too, before the type of its file."""
    module, _, attribute = name.partition(":")
    if module in ("self", "lookup") or not all(map(str.isidentifier, [*module.split("."), attribute])):
        return False
    is_folder = os.path.isdir(module) and not os.path.isfile(os.path.join(module, "__init__.py"))
    return not (is_folder or os.path.exists(name))


def _load(name: str) -> "Drafter":
    from executor.drafters.base import Drafter
    from phases.cli.table_option import load_object

    found = load_object(name)
    if isinstance(found, type) or (callable(found) and not isinstance(found, Drafter)):
        try:
            found = found()
        except Exception as error:
            raise InvalidInputError(f"{name}() failed: {type(error).__name__}: {error}") from error
    if not isinstance(found, Drafter):
        raise InvalidInputError(f"{name} gives a {type(found).__name__}, not an executor.Drafter")
    return found
