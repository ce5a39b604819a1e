"""This module reads request bodies. It ignores unknown fields, and refuses options that it cannot honour.

Parsing holds the interpreter's lock, which the engine needs too. So the work is bounded whatever a body
holds: its structure is counted first, and a list is refused at its first wrong item.
"""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import attrs
import pydantic
from pydantic import Field
from pydantic_core import PydanticCustomError

from executor.serve.errors import ApiError

MAX_NODES = 65_536  # This bounds a body's arrays, objects and fields, which cost far more than numbers.
MAX_DEPTH = 128
MAX_MESSAGES = 8192

Json = dict[str, Any]
Item = TypeVar("Item")
List = Annotated[list[Item], Field(fail_fast=True)]
Messages = Annotated[list[Item], Field(fail_fast=True, min_length=1, max_length=MAX_MESSAGES)]

# Clients send these as a matter of course. They ask for nothing, so the log does not call them unknown.
_HARMLESS = frozenset({
    "annotations", "cache_control", "citations", "client_metadata", "description", "encrypted_content", "id",
    "include", "include_obfuscation", "index", "keep_alive", "logprobs", "metadata", "name", "parsed",
    "parsed_arguments", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "refusal",
    "service_tier", "signature", "status", "store", "strict", "summary", "type",
})  # fmt: skip


def _outside_strings(text: str) -> str:
    # With the escapes gone, each quote begins or ends a string.
    return "".join(text.replace("\\\\", "").replace('\\"', "").split('"')[::2])


@attrs.define
class Reading:
    """It tallies what one body has held so far, with the JSON inside its tool calls' arguments."""

    nodes: int = 0
    ignored: set[str] = attrs.field(factory=set)

    def load(self, text: str) -> Any:
        structure = _outside_strings(text)
        self.nodes += sum(map(structure.count, "[{:"))
        if self.nodes > MAX_NODES:
            raise ApiError(400, f"the body has more than {MAX_NODES} arrays, objects and fields in all")
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"Invalid JSON: {error!s:.200}") from None
        steps = (1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", structure))
        if max(itertools.accumulate(steps, initial=0)) > MAX_DEPTH:
            raise ApiError(400, f"the body is nested more than {MAX_DEPTH} deep")
        return data


class Body(pydantic.BaseModel):
    # With any bound on its length, pydantic also refuses a string that is not valid Unicode.
    model_config = pydantic.ConfigDict(strict=True, str_min_length=0)
    # Each of these options is refused, unless it has the value here, which asks for nothing.
    unsupported: ClassVar[Mapping[str, Any]] = {}
    _known: ClassVar[frozenset[str]]

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        names = (field.alias or name for name, field in cls.model_fields.items())
        cls._known = _HARMLESS.union(names, cls.unsupported)

    @classmethod
    def parse(cls, content: bytes | bytearray, reading: Reading) -> Self:
        try:
            data = reading.load(content.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise ApiError(400, f"the body: Invalid JSON: {error}") from None
        except ValueError as error:
            raise ApiError(400, f"the body: {error}") from None
        return cls.model_validate(data, context=reading)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _sift(cls, data: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if given.get(name, harmless) != harmless:
                raise PydanticCustomError("unsupported", "this option is not supported", {"name": name})
        if info.context:
            info.context.ignored |= given.keys() - cls._known
        return given


class TextPart(Body):
    type: Literal["text", "input_text", "output_text"]
    text: str


Text = str | List[TextPart]


def joined(text: Text) -> str:
    return text if isinstance(text, str) else "\n".join(part.text for part in text)


def _decoded(arguments: Any, info: pydantic.ValidationInfo) -> Any:
    assert isinstance(info.context, Reading)
    return info.context.load(arguments or "{}") if isinstance(arguments, str) else arguments


# A past call's arguments come as JSON inside a string, where the body's own count cannot see them.
Arguments = Annotated[Json, pydantic.BeforeValidator(_decoded)]


class Function(Body):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    @property
    def as_tool(self) -> Json:
        given = {name: getattr(self, name) for name in Function.model_fields}
        return {"type": "function", "function": {k: v for k, v in given.items() if v is not None}}


def named_tool(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}
