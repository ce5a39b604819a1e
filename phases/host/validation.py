"""Checks of users' numbers, each with a message that names the argument."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

from phases.errors import InvalidInputError


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if low <= number and (high is None or number <= high):
            return number
    bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
    raise InvalidInputError(f"{name} must be a whole number {bounds}, not {value!r:.40}")


def whole_numbers(name: str, values: Sequence[int], low: int, high: int | None = None) -> list[int]:
    """Plain integers are checked with no Python loop, since other requests may be waiting for this thread."""
    if set(map(type, values)) == {int} and low <= min(values) and (high is None or max(values) <= high):
        return list(values)
    return [whole_number(name, value, low, high) for value in values]


def real_number(name: str, value: object, low: float, high: float, *, above: bool = False) -> float:
    """With `above`, `low` itself is refused."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value) if -1e300 < value < 1e300 else math.nan  # type: ignore[operator]
        if (low < number if above else low <= number) and number <= high:
            return number
    bounds = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
    raise InvalidInputError(f"{name} must be a number {bounds}, not {value!r:.40}")
