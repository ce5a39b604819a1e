"""This module counts the bytes that plain decoding reads on `cpu`, and probes memory's read speed."""

import math
import time

import attrs
import numpy as np

from executor.backends.cpu import CpuBackend
from executor.engine.engine import Engine
from executor.models.description import Description, Precision
from executor.models.operations import Linear
from executor.models.weights import Weight

PROBE_BYTES = 1 << 30  # This is far more than any cache.
PASSES = 5
BITS_PER_WEIGHT = {None: 16, "int8": 8.5, "int4": 4.5}  # A block of 32 has a 16-bit scale.
NVFP4_BITS = 5  # A block of 16 has a 16-bit scale.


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
    """Counts the bytes for one row, which reads only the experts that it is routed to."""

    def count(*weights: Weight) -> int:
        return sum(math.prod(weight.shape) for weight in weights)

    *layers, head = (count(*op.weights) for op in description.operations if isinstance(op, Linear))
    layers += (m.top_k * count(e.gate, e.up, e.down) for m in description.mixtures for e in m.experts[:1])
    routers = count(*(mixture.router for mixture in description.mixtures))
    layer_bits = bits if description.precision is Precision.FLOAT else NVFP4_BITS
    return int(sum(layers) * layer_bits + routers * 16 + head * max(bits, BITS_PER_WEIGHT["int8"])) // 8


def read_bandwidth(backend: CpuBackend) -> float:
    """Returns the best pass's bytes per second, with 1 to 8 prefetched streams on each back-end thread."""
    words = np.ones(PROBE_BYTES // 8, np.uint64)  # numpy asks for huge pages for an array of this size.
    best = math.inf
    for streams in (1, 2, 4, 8) * PASSES:
        began = time.perf_counter()
        backend.read_memory(words, streams)
        best = min(best, time.perf_counter() - began)
    return words.nbytes / best
