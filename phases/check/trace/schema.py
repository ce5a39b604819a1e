"""The format's JSON Schema, and a validator for the few keywords that it uses.

`jsonschema` is too slow for a million lines, and to import. A test holds the two to the same verdicts.
"""

import functools
import json
from collections.abc import Callable
from importlib import resources
from typing import Any

VERSION = 1
VERSION_FIELD = "specphase_trace"
# A step's lists that have one item for each request.
PER_REQUEST = (
    "requests", "starts", "rows", "draft_lens", "drafter_lens", "trees", "accepted", "picked", "tokens",
    "inputs",
)  # fmt: skip

Record = dict[str, Any]
# What is wrong with a value, after the path to the wrong part; None when it is valid.
Validator = Callable[[Any], str | None]

_TYPES: dict[str, tuple[type, ...]] = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
}


@functools.cache
def schema() -> Record:
    """The JSON Schema of one line."""
    document: Record = json.loads(resources.files(__package__).joinpath("schema.json").read_bytes())
    return document


@functools.cache
def validator(definition: str) -> Validator:
    return _compile(schema()["$defs"][definition])


def _compile(node: Record) -> Validator:
    if "$ref" in node:
        return validator(node["$ref"].rpartition("/")[2])
    if choices := node.get("enum"):
        return lambda value: (
            None if value in choices else _wrong(" or ".join(map(json.dumps, choices)), value)
        )
    names = node["type"] if isinstance(node["type"], list) else [node["type"]]
    types = {kind for name in names for kind in _TYPES[name]}
    low, high, required = node.get("minimum"), node.get("maximum"), node.get("required", ())
    fields = {name: _compile(field) for name, field in node.get("properties", {}).items()}
    rest = node.get("items") or node.get("additionalProperties")
    others = _compile(rest) if rest else None

    def validate(value: Any) -> str | None:
        kind = type(value)
        if kind not in types:
            return _wrong(f"of type {' or '.join(names)}", value)
        if kind is dict:
            for name, field in value.items():
                if (check := fields.get(name, others)) and (problem := check(field)):
                    return f".{name:.40}{problem}"
            for name in required:
                if name not in value:
                    return f".{name} is missing"
        elif kind is list and others:
            for index, item in enumerate(value):
                if problem := others(item):
                    return f"[{index}]{problem}"
        elif low is not None and value < low:
            return _wrong(f"at least {low}", value)
        elif high is not None and value > high:
            return _wrong(f"at most {high}", value)
        return None

    return validate


def _wrong(expected: str, value: Any) -> str:
    found = "an object" if type(value) is dict else "an array" if type(value) is list else json.dumps(value)
    return f" must be {expected}, not {found:.40}"
