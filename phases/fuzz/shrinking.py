"""Shrinking makes a failing case small.

Hypothesis shrinks the choices that it drew. What a reader must follow is the transitions, most of which come
from draining and cost no choice, so this works on the case itself and counts those.
"""

import json
from collections.abc import Iterator
from typing import Any

from phases.errors import InvalidInputError
from phases.fuzz.failures import FuzzFailureError
from phases.fuzz.files import from_data, to_data
from phases.fuzz.simulation import Tally, replay
from phases.fuzz.targets import Target


def shrink(target: Target, failure: FuzzFailureError, *, attempts: int = 5000) -> FuzzFailureError:
    """Return the smallest case that breaks the same rule or property, within `attempts` replays."""
    tally, tried = Tally(target.table), set[str]()

    def improved(data: Any) -> FuzzFailureError | None:
        if tally.examples < attempts and (text := json.dumps(data)) not in tried:
            tried.add(text)
            try:
                replay(target, from_data(data), tally)
            except InvalidInputError:
                pass
            except FuzzFailureError as other:
                if other.name == failure.name and _size(other) < _size(failure):
                    return other
        return None

    # Each pass goes on from the place of its last success, since what came before has just been refused.
    before = None
    while failure is not before:
        before, place, candidates = failure, 0, list(_simpler(to_data(failure.case)))
        while place < len(candidates):
            if smaller := improved(candidates[place]):
                failure, candidates = smaller, list(_simpler(to_data(smaller.case)))
            else:
                place += 1
    return failure


def _size(failure: FuzzFailureError) -> tuple[int, int, str]:
    text = json.dumps(to_data(failure.case))
    return len(failure.trail) + len(failure.case.actions), len(text), text


def _simpler(value: Any) -> Iterator[Any]:
    """Yield JSON values with one part made smaller, or left out so that it takes its default."""
    if isinstance(value, dict):
        yield from ({name: item for name, item in value.items() if name != key} for key in value)
        for key in sorted(value):
            yield from (value | {key: item} for item in _simpler(value[key]))
    elif isinstance(value, list):
        for size in sorted({max(1, len(value) // 2), 2, 1}, reverse=True):
            yield from (value[:start] + value[start + size :] for start in range(len(value) - size + 1))
        for index in range(len(value)):
            yield from ([*value[:index], item, *value[index + 1 :]] for item in _simpler(value[index]))
    elif type(value) is int:
        yield from sorted({*range(min(value, 12)), value // 2, max(0, value - 1)} - {value})
