"""A JSON Schema defines the trace format, and each line is held to it."""

import functools
import json
from importlib import resources
from typing import Any

import jsonschema_rs

VERSION = 1
VERSION_FIELD = "specphase_trace"
# These lists of a step have one item for each request.
PER_REQUEST = (
    "requests", "starts", "rows", "draft_lens", "drafter_lens", "trees", "accepted", "picked", "tokens",
    "inputs", "drafted_ids", "state_slots",
)  # fmt: skip

Record = dict[str, Any]


@functools.cache
def schema() -> Record:
    """Return the JSON Schema of one line."""
    document: Record = json.loads(resources.files(__package__).joinpath("schema.json").read_bytes())
    return document


def schema_error(definition: str, record: Record) -> str | None:
    """Say where and how `record` departs from a "header" or a "step", or return None if it is valid."""
    try:
        _validator(definition).validate(record)
    except jsonschema_rs.ValidationError as error:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.40}" for key in error.instance_path)
        # The message begins with the value, which may be huge, and ends with the reason.
        message = error.message
        if len(message) > 120:
            message = f"{message[:40]} ... {message[-60:]}"
        return f"{path[1:]}: {message}" if path else message
    except UnicodeError:
        return "a name or a value is not valid Unicode"
    except ValueError:  # The library gives up on quoting a wrong value that is deeply nested.
        return "nested too deeply"
    return None


@functools.cache
def _validator(definition: str) -> jsonschema_rs.Draft4Validator:
    # The schema's keywords mean the same in draft 4, except that 1.0 is no integer there. The rules index
    # lists with these numbers, so they need that.
    return jsonschema_rs.Draft4Validator({"$defs": schema()["$defs"], "$ref": f"#/$defs/{definition}"})
