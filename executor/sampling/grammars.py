"""A request's constraint becomes an llguidance grammar, or is refused if that would only approximate it."""

import json
import math
import re
from decimal import Decimal
from typing import Any

from llguidance import regex_to_lark

from phases.errors import InvalidInputError

MAX_OPTIONAL_PROPERTIES = 500  # The limit is for one object, since the parser follows all of them at once.

# To force one spelling of a fixed text, llguidance would first read all of it, in time that has no limit.
_HEADER = '%llguidance {"no_forcing": true}\nstart: '
_JSON_DEFAULTS = {
    # Unbounded white space would let a model spend all its tokens between two values.
    "whitespace_pattern": r"[\x20\x0A\x09]{0,16}",
    # With \u escapes, a listed property could be spelled so that it passes for an additional one.
    "json_allowed_escapes": 'nrbtf\\"',
}
_NO_APPROXIMATION = {"lenient": False, "coerce_one_of": False}
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_INWARDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_EXACT_BELOW = 2**53  # llguidance holds every number as a float64.


def whole_grammar(start: str) -> str:
    """`start` is a Lark expression, which the rules that it names may follow."""
    return _HEADER + start


def constraint_expression(schema: str | None, regex: str | None) -> str:
    try:
        if schema is None:
            return _regex_expression(regex or "")
        return schema_expression(json.loads(schema.removeprefix("\ufeff")))
    except (ValueError, OverflowError, RecursionError) as error:
        name = "regex" if schema is None else "json_schema"
        raise InvalidInputError(f"{name} cannot be used: {error!s:.200}") from None


def _regex_expression(regex: str) -> str:
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise ValueError("it ends with a lone backslash")
    if re.search(r"(?<!\\)\(\?[a-zA-Z]*x", regex) and re.search(r"[\n\r\t]", regex):
        raise ValueError("the x flag would not skip its line breaks and tabs; write it on one line")
    return f"/{regex_to_lark(regex, '')}/"


def schema_expression(schema: object) -> str:
    if not isinstance(schema, dict) or not isinstance(options := schema.get("x-guidance", {}), dict):
        raise ValueError("the schema, and its x-guidance if it has one, must be JSON objects")
    enforced = _enforceable(schema) | {"x-guidance": _JSON_DEFAULTS | options | _NO_APPROXIMATION}
    return f"%json {json.dumps(enforced, allow_nan=False)}"


def _enforceable(schema: Any) -> Any:
    """Return a schema that admits nothing that this one does not, even as llguidance reads it."""
    if isinstance(schema, list):
        return [_enforceable(member) for member in schema]
    if not isinstance(schema, dict):
        return schema
    _check_keywords(schema)
    result = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMAS_BY_NAME and isinstance(value, dict):
            result[keyword] = {name: _enforceable(member) for name, member in value.items()}
        elif keyword in _INWARDS and isinstance(value, int | float):
            result[keyword] = _safe_bound(value, _INWARDS[keyword])
        elif keyword in ("const", "enum"):
            _check_constants(value)
        elif keyword not in ("default", "examples"):
            result[keyword] = _enforceable(value)
    return result


def _check_keywords(schema: dict[str, Any]) -> None:
    required = set(map(str, names)) if isinstance(names := schema.get("required"), list) else set()
    listed = properties.keys() if isinstance(properties := schema.get("properties"), dict) else set()
    if (optional := len(listed - required)) > MAX_OPTIONAL_PROPERTIES:
        limit = MAX_OPTIONAL_PROPERTIES
        raise ValueError(f"an object has {optional} optional properties; the limit is {limit}")
    if isinstance(least := schema.get("minProperties"), int) and least > len(required) + 1:
        raise ValueError("minProperties could be met by repeating a name; list the names in required")
    if "prefixItems" in schema and "additionalItems" in schema:
        raise ValueError("prefixItems goes with items, not with additionalItems")


def _check_constants(value: Any) -> None:
    if isinstance(value, list | dict):
        for member in value.values() if isinstance(value, dict) else value:
            _check_constants(member)
    elif isinstance(value, int | float) and not _is_exact(value):
        raise ValueError(f"the number {value!r:.40} has too many digits to be matched exactly")


def _safe_bound(bound: float, inwards: int) -> float:
    """A bound that llguidance may round is moved inwards by more than that rounding."""
    if _is_exact(bound):
        return bound
    if not -math.inf < inwards * bound < _EXACT_BELOW:
        raise ValueError(f"the bound {bound!r:.40} admits only numbers too large to be matched exactly")
    return bound + inwards * 8 * math.ulp(bound)


def _is_exact(number: float) -> bool:
    """llguidance's JSON parser scales the digits by a power of ten, and both must be exact as floats."""
    if not abs(number) < _EXACT_BELOW:
        return False
    _, digits, exponent = Decimal(repr(float(number)).removesuffix(".0")).as_tuple()
    return int("".join(map(str, digits))) < _EXACT_BELOW and int(exponent) >= -22
