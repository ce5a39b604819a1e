"""A prompts file is JSON Lines. Each line is a string, or an object with `prompt` or `messages`."""

import contextlib
import difflib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

from phases import InvalidInputError, SamplingParams

MAX_LINE_CHARS = 16 << 20

# JSON cannot hold a function, and these commands have no drafter that reads a prediction.
_SAMPLING_FIELDS = {field.alias or field.name for field in attrs.fields(SamplingParams) if field.init}
_SAMPLING_FIELDS -= {"logits_processors", "prediction", "lookup_ids", "grammar"}
_OWN_FIELDS = {
    "prompt": (str | list, "text or token ids"),
    "messages": (str | list, "a list of chat messages"),
    "system": (str, "text"),
    "id": (str | int, "text or a whole number"),
    "task": (str | int, "text or a whole number"),
}
_IGNORED_FIELD = "metadata"


@attrs.frozen(kw_only=True)
class PromptLine:
    where: str = ""  # Messages about the prompt begin with this.
    content: str | list[Any]  # This is text, token ids or chat messages.
    system: str | None = None
    id: str | int | None = None
    task: str = "all"
    sampling: dict[str, Any] = attrs.field(factory=dict)  # These override the command's flags.

    def prompt(self, *, raw: bool) -> str | list[Any]:
        """Text becomes a user's message, unless it is `raw`."""
        prompt = self.content
        if isinstance(prompt, str) and not raw:
            prompt = [{"role": "user", "content": prompt}]
        if self.system is None:
            return prompt
        if not prompt or not isinstance(prompt[0], dict):
            raise InvalidInputError('"system" needs the chat template, which --raw and token ids leave out')
        if prompt[0].get("role") == "system":
            raise InvalidInputError('give "system" or a system message, not both')
        return [{"role": "system", "content": self.system}, *prompt]

    def with_default_system(self, system: str | None) -> "PromptLine":
        """A line's own system message overrides the command's."""
        first = self.content[0] if isinstance(self.content, list) and self.content else None
        has_own = self.system is not None or (isinstance(first, dict) and first.get("role") == "system")
        return self if has_own or not system else attrs.evolve(self, system=system)

    def params(self, flags: Mapping[str, Any]) -> SamplingParams:
        with located(self.where):
            return sampling_params({**flags, **self.sampling})


LineOf = Callable[[dict[str, Any], str], PromptLine]


def sampling_params(options: Mapping[str, Any]) -> SamplingParams:
    if isinstance(bias := options.get("logit_bias"), dict):  # JSON spells the token ids as strings.
        bias = {int(key) if key.isdecimal() and len(key) < 20 else key: value for key, value in bias.items()}
        options = {**options, "logit_bias": bias}
    return SamplingParams(**options)


@contextlib.contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        error.args = (f"{where}: {error}" if where else str(error),)
        raise


def read_prompts(path: Path, line_of: LineOf | None = None) -> list[PromptLine]:
    return [parse_line(text, where, line_of) for where, text in numbered_lines(path)]


def numbered_lines(path: Path) -> Iterator[tuple[str, str]]:
    """Yield the place and the text of each line that is not blank. Only `parse_line` finds fault with one."""
    is_empty = True
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), 1):
                if line.strip() or len(line) == MAX_LINE_CHARS:
                    is_empty = False
                    yield f"{path}, line {number}", line
                while len(line) == MAX_LINE_CHARS and not line.endswith("\n"):
                    line = file.readline(MAX_LINE_CHARS)  # The rest of a line that is too long is skipped.
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    if is_empty:
        raise InvalidInputError(f"{path} holds no prompts")


def parse_line(text: str, where: str, line_of: LineOf | None = None) -> PromptLine:
    """`line_of` takes the place of `prompt_line`, for a file with other fields."""
    with located(where):
        fields = _fields(text)
    return (line_of or prompt_line)(fields, where)


def prompt_line(fields: dict[str, Any], where: str) -> PromptLine:
    with located(where):
        contents = [fields[name] for name in ("prompt", "messages") if name in fields]
        if len(contents) != 1:
            raise InvalidInputError('expected either "prompt", with text or token ids, or "messages"')
        for name, value in fields.items():
            _check_field(name, value)
    for message in contents[0] if isinstance(contents[0], list) else ():
        # A template would take "User" for another role than "user".
        if isinstance(message, dict) and isinstance(message.get("role"), str):
            message["role"] = message["role"].strip().lower()
    return PromptLine(
        where=where,
        content=contents[0],
        system=fields.get("system") or None,
        id=fields.get("id"),
        task=str(fields.get("task", "")).strip().lower() or "all",
        sampling={name: value for name, value in fields.items() if name in _SAMPLING_FIELDS},
    )


def _fields(line: str) -> dict[str, Any]:
    """A null counts as left out, which is how a table's empty cell is exported."""
    if len(line) == MAX_LINE_CHARS:
        raise InvalidInputError(f"longer than {MAX_LINE_CHARS} characters")
    try:
        line.encode()  # Each byte that was not UTF-8 has been read as a surrogate, which fails here.
        value = json.loads(line)
    except UnicodeEncodeError as error:
        raise InvalidInputError(f"not UTF-8 text, at character {error.start + 1}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(
            f"not valid JSON ({getattr(error, 'msg', error)}); each line holds one prompt"
        ) from None
    fields: dict[str, Any] = {}
    for key, item in value.items() if isinstance(value, dict) else [("prompt", value)]:
        if (name := key.strip().lower()) in fields:
            raise InvalidInputError(f"{name!r:.40} is given twice")
        # Pandas writes 40.0 in a column that has empty cells. A larger number may have lost digits.
        is_whole = isinstance(item, float) and item.is_integer() and abs(item) < 2**53
        fields[name] = int(item) if is_whole else item
    return {name: item for name, item in fields.items() if item is not None and name != _IGNORED_FIELD}


def _check_field(name: str, value: object) -> None:
    """`SamplingParams` checks the values of its own fields."""
    if name in _OWN_FIELDS:
        kind, expected = _OWN_FIELDS[name]
        if isinstance(value, bool) or not isinstance(value, kind):
            raise InvalidInputError(f'expected {expected} as "{name}", not {value!r:.40}')
    elif name not in _SAMPLING_FIELDS:
        similar = difflib.get_close_matches(name[:40], [*_OWN_FIELDS, *_SAMPLING_FIELDS], 1, 0.75)
        advice = f'did you mean "{similar[0]}"?' if similar else f'put your own data under "{_IGNORED_FIELD}"'
        raise InvalidInputError(f"unknown field {name!r:.40}: {advice}")
