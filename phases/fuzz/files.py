"""Cases are saved as JSON files."""

import json
from pathlib import Path
from typing import Any

import cattrs
from cattrs.preconf.json import make_converter
from cattrs.strategies import configure_tagged_union
from cattrs.v import format_exception

from phases.errors import InvalidInputError
from phases.fuzz.cases import MAX_SIZE, Action, Case
from phases.fuzz.properties import Property, policies_named
from phases.host.files import write_text
from phases.host.params import SamplingParams

VERSION = 2  # Version 1 has a subset of its fields and values.
MAX_BYTES = 2**20


def _exactly(value: Any, kind: type) -> Any:
    """cattrs would read "false" as True, and 1.5 as 1."""
    if type(value) is not kind:
        raise InvalidInputError(f"expected {kind.__name__}, not {value!r:.40}")
    return value


_converter = make_converter(omit_if_default=True, forbid_extra_keys=True)
_converter.register_structure_hook(bool, _exactly)
_converter.register_structure_hook(int, _exactly)
_converter.register_structure_hook(Property, lambda name, _: policies_named([_exactly(name, str)])[0])
# `SamplingParams` checks `stop` itself, and JSON spells the token ids of `logit_bias` as strings.
_converter.register_structure_hook_func(lambda kind: kind == tuple[str, ...], lambda stop, _: stop)
_converter.register_structure_hook_func(lambda kind: kind == dict[int, float], make_converter().structure)
_structure_params = _converter.get_structure_hook(SamplingParams)


@_converter.register_structure_hook
def _params(data: Any, kind: type) -> SamplingParams:
    """In a file, no temperature means 0 even beside a filter, and -1 is a seed like any other."""
    seed = {"seed": 2**64 - 1} if isinstance(data, dict) and data.get("seed") == -1 else {}
    params: SamplingParams = _structure_params({"temperature": 0.0, **data, **seed}, kind)
    return params


configure_tagged_union(Action, _converter, tag_name="do", tag_generator=lambda kind: kind.__name__.lower())


def to_data(case: Case) -> Any:
    return json.loads(_converter.dumps(case))


def from_data(data: object) -> Case:
    try:
        return _converter.structure(data, Case)
    except cattrs.BaseValidationError as error:
        raise InvalidInputError(cattrs.transform_error(error, format_exception=_cause)[0]) from None


def to_text(case: Case) -> str:
    """Write the case as JSON, with one action on each line."""
    data = to_data(case)
    actions = ",\n".join(f"    {json.dumps(action)}" for action in data["actions"])
    fields = {"version": VERSION} | {name: data[name] for name in ("found_with", "setup") if name in data}
    head = "".join(f'  "{name}": {json.dumps(value)},\n' for name, value in fields.items())
    return f'{{\n{head}  "actions": [\n{actions}\n  ]\n}}\n'


def save_case(case: Case, path: str | Path) -> None:
    write_text(Path(path), to_text(case))


def load_case(path: str | Path) -> Case:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InvalidInputError(f"it is larger than {MAX_BYTES} bytes")
        data = json.loads(content)
        if not isinstance(data, dict) or "version" not in data:
            raise InvalidInputError('it has no "version"')
        if (version := data.pop("version")) not in range(1, VERSION + 1):
            raise InvalidInputError(f"it has version {version!r:.20}, and this release reads 1 to {VERSION}")
        case = from_data(data)
        if len(case.actions) > MAX_SIZE:
            raise InvalidInputError(f"it has {len(case.actions)} actions; the limit is {MAX_SIZE}")
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is not a fuzz case: {error}") from None
    return case


def _cause(error: BaseException, kind: type | None) -> str:
    if isinstance(error, KeyError) and kind == Action:
        return 'expected "do" to be submit, advance, abort or fail'
    return str(error) if isinstance(error, InvalidInputError) else format_exception(error, kind)
