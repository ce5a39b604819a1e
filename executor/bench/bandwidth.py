"""The bytes that plain decoding reads on the cpu back end, and how fast this machine can read any."""

import math
import time

import attrs
import numpy as np

from executor.backends.cpu import CpuBackend
from executor.engine import Engine
from executor.models.description import Description, Linear

PROBE_BYTES = 1 << 30  # Far more than any cache.
PASSES = 5
BITS_PER_WEIGHT = {None: 16, "int8": 8.5, "int4": 4.5}  # With a 16-bit scale for each block of 32.


@attrs.frozen
class Traffic:
    weight_bytes: int
    kv_bytes_per_token: int

    def bytes_read(self, forwards: int, kv_tokens: int) -> int:
        return forwards * self.weight_bytes + kv_tokens * self.kv_bytes_per_token


def traffic_of(engine: Engine, quantize: str | None) -> Traffic:
    description = engine.description
    kv_bytes = description.kv_values_per_token * engine.backend.kv_dtype.itemsize
    return Traffic(_weight_bytes(description, BITS_PER_WEIGHT[quantize]), kv_bytes)


def _weight_bytes(description: Description, bits: float) -> int:
    *layers, head = (
        sum(math.prod(weight.shape) for weight in operation.weights)
        for operation in description.operations
        if isinstance(operation, Linear)
    )
    return int(sum(layers) * bits + head * max(bits, BITS_PER_WEIGHT["int8"])) // 8


def read_bandwidth(backend: CpuBackend) -> float:
    """Bytes per second in the best pass, with 1 to 8 prefetched streams on each of the back end's threads."""
    words = np.ones(PROBE_BYTES // 8, np.uint64)  # numpy asks for huge pages for an array of this size.
    best = math.inf
    for streams in (1, 2, 4, 8) * PASSES:
        began = time.perf_counter()
        backend.read_memory(words, streams)
        best = min(best, time.perf_counter() - began)
    return words.nbytes / best
