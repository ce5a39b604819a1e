"""Each check of a user's number gives a plain Python number, or a message that names the argument."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from phases.errors import InvalidInputError


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, (int, Integral)) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise InvalidInputError(f"{name} must be a whole number {bounds}, not {shown(value)}")


def real_number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """With `above`, `low` itself is refused."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value) if -1e300 < value < 1e300 else math.nan  # type: ignore[operator]
        if (low < number if above else low <= number) and number <= high:
            return number
    bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
    raise InvalidInputError(f"{name} must be a number {bounds}, not {shown(value)}")


def token_ids(where: str, ids: Collection[Any], vocab_size: int | None = None) -> list[int]:
    """Return the ids as a new list. Plain integers are checked without a Python call for each."""
    high = None if vocab_size is None else vocab_size - 1
    if set(map(type, ids)) == {int} and min(ids) >= 0 and (high is None or max(ids) <= high):
        return list(ids)
    return [whole_number(f"a token id in {where}", token, 0, high) for token in ids]


def shown(value: object) -> str:
    """Return the start of a value's `repr`, for a message."""
    try:
        return f"{value!r:.40}"
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a huge number"
