"""Counts weights, and writes sizes for messages."""

import math
from collections.abc import Iterable

from executor.models.weights import Weight


def count_values(weights: Iterable[Weight]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def format_bytes(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
