"""A TOML document hands out values of the types asked for, and refuses others by file and line."""

import os
import re
import tomllib
from collections.abc import Collection
from typing import Any, NoReturn, TypeVar

from phases.errors import InvalidInputError
from phases.machine.parsing import suggestion
from phases.machine.places import Key, Places, key_lines

MAX_BYTES = 1 << 20
_MAX_KEY_PARTS = 16  # `tomllib` needs memory for the square of a dotted key's parts.
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_LONG_KEY = re.compile(rf"(?m)(?:^|[\[{{,])[ \t]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{_MAX_KEY_PARTS}}}")
_KINDS = {
    str: "text in quotes",
    bool: "true or false",
    int: "a whole number",
    list: "a list",
    dict: "a table",
}
_Value = TypeVar("_Value")


class Document:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        path = os.fspath(path)
        try:
            with open(path, "rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
        if len(content) > MAX_BYTES:
            raise InvalidInputError(f"{path} is too large: a machine file has at most {MAX_BYTES:,} bytes")
        try:
            text = content.decode("utf-8-sig")
            if _LONG_KEY.search(text):
                raise RecursionError
            self._root = tomllib.loads(text)
            self.places = Places(path, key_lines(text))
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise InvalidInputError(f"{path}:{line}: this is not UTF-8, which TOML must be") from None
        except ValueError as error:
            at = re.search(r"\(at line (\d+)", str(error))
            raise InvalidInputError(f"{path}{f':{at[1]}' if at else ''}: this is not TOML: {error}") from None
        except RecursionError:
            raise InvalidInputError(f"{path} is nested too deeply") from None

    def refuse(self, key: Key, cause: str) -> NoReturn:
        raise InvalidInputError(f"{self.places.at(self.places.line(*key))}: {cause}")

    def find(self, key: Key) -> Any:
        """Return None for a key that is missing, since TOML has no such value."""
        value: Any = self._root
        for part in key:
            value = value[part] if isinstance(part, int) else value.get(part)
        return value

    def get(self, key: Key, kind: type[_Value], default: _Value | None = None) -> _Value:
        """Without a default, the key is required."""
        value = self.find(key)
        name = next(part for part in reversed(key) if isinstance(part, str))
        if value is None:
            return self.refuse(key, f"{name} is missing") if default is None else default
        if type(value) is not kind:
            subject = name if key[-1] == name else f"each item of {name}"
            self.refuse(key, f"{subject} must be {_KINDS[kind]}, not {_KINDS.get(type(value), value)}")
        return value

    def texts(self, key: Key) -> dict[Key, str]:
        """Read one text or a list of them, each with its own key. A missing key gives none."""
        if isinstance(text := self.find(key), str):
            return {key: text}
        keys = ((*key, index) for index in range(len(self.get(key, list, []))))
        return {item: self.get(item, str) for item in keys}

    def allow(self, key: Key, known: Collection[str]) -> None:
        for name in self.find(key):
            if name not in known:
                hint = suggestion(name, known) or f"; the keys here are {', '.join(known)}"
                self.refuse((*key, name), f"unknown key {name!r:.40}{hint}")
