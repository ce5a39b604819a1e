"""Reads prompts from JSON Lines: on each line a string, or an object with `prompt` or `messages`."""

import json
from pathlib import Path
from typing import Any

import attrs

from phases.errors import InvalidInputError

MAX_LINE_CHARS = 16 << 20


@attrs.frozen
class PromptLine:
    where: str  # For messages.
    content: str | list[Any]  # Text, token ids or chat messages.
    task: str = "all"


def read_prompts(path: Path) -> list[PromptLine]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), 1)
            prompts = [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{path} is not UTF-8 text: {error.reason}") from None
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    if not prompts:
        raise InvalidInputError(f"{path} holds no prompts")
    return prompts


def _parse(line: str, where: str) -> PromptLine:
    if len(line) == MAX_LINE_CHARS:
        raise InvalidInputError(f"{where}: longer than {MAX_LINE_CHARS} characters")
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{where}: not valid JSON ({getattr(error, 'msg', error)})") from None
    fields = (
        {k.strip().lower(): v for k, v in value.items()} if isinstance(value, dict) else {"prompt": value}
    )
    given = [fields[name] for name in ("prompt", "messages") if fields.get(name) is not None]
    if len(given) != 1 or not isinstance(given[0], str | list):
        raise InvalidInputError(f'{where}: expected either "prompt", with text or token ids, or "messages"')
    return PromptLine(where, given[0], str(fields.get("task") or "all").strip().lower())
