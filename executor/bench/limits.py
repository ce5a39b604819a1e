"""This module holds the target's forwards on `cpu` against what memory and arithmetic allow."""

import math
import time
from collections.abc import Callable

import attrs

from executor.backends.batch import Batch
from executor.backends.cpu import CpuBackend
from executor.backends.cpu.model import CpuModel
from executor.bench.report import Report, RowCost
from executor.engine.engine import Engine
from executor.runner.runner import Runner
from phases import Phase

ROW_COUNTS = (1, 2, 4, 8, 16, 128)
PASSES = 3  # Each row count runs this often after each probe.


@attrs.frozen
class Traffic:
    weight_bytes: int
    kv_bytes_per_token: int

    def bytes_read(self, forwards: int, kv_tokens: int) -> int:
        return forwards * self.weight_bytes + kv_tokens * self.kv_bytes_per_token


def traffic_of(engine: Engine) -> Traffic:
    kv_bytes = engine.description.kv_values_per_token * engine.backend.kv_dtype.itemsize
    return Traffic(_target(engine).row_work.bytes, kv_bytes)


def with_limits(
    engine: Engine, report: Report, repeats: int, clock: Callable[[], float] = time.perf_counter
) -> Report:
    """The probes and the forwards take turns, and each keeps its best, since noise only ever adds time.

    The forwards overwrite KV, so the engine must be idle and have no prefix cache.
    """
    backend, config = engine.backend, engine.loop.scheduler.config
    assert isinstance(backend, CpuBackend)
    assert not engine.busy
    assert not config.prefix_cache
    seconds = {rows: math.inf for rows in ROW_COUNTS if rows <= min(config.max_context, config.kv_tokens)}
    bandwidth, peaks = 0.0, dict[str, float]()
    with backend.in_use():
        for _ in range(repeats):
            bandwidth = max(bandwidth, backend.read_bandwidth())
            peaks = {kind: max(rate, peaks.get(kind, 0)) for kind, rate in backend.peak_arithmetic().items()}
            for rows in [*seconds] * PASSES:
                seconds[rows] = min(seconds[rows], _time_forward(engine, rows, clock))
    work = _target(engine).row_work
    row_seconds = sum(count / peaks[kind] for kind, count in work.multiply_adds.items())
    per_rows = {
        rows: RowCost(
            ms=1000 * best, memory_ms=1000 * work.bytes / bandwidth, arithmetic_ms=1000 * rows * row_seconds
        )
        for rows, best in seconds.items()
    }
    peak_gmac_s = {kind: rate / 1e9 for kind, rate in peaks.items()}
    return attrs.evolve(report, bandwidth_gb_s=bandwidth / 1e9, peak_gmac_s=peak_gmac_s, per_rows=per_rows)


def _time_forward(engine: Engine, rows: int, clock: Callable[[], float]) -> float:
    """Every row gets logits, as in a verify. There is no context, so nearly all the work is in matrices."""
    target, page_size = _target(engine), engine.loop.scheduler.config.page_size
    batch = Batch(Phase.VERIFY, (rows,), (rows,), (tuple(range(1, 1 + math.ceil(rows / page_size))),))
    tokens = engine.backend.upload([row % engine.description.vocab_size for row in range(rows)])
    began = clock()
    target.plan(batch)
    target.run(batch, tokens)
    return clock() - began


def _target(engine: Engine) -> CpuModel:
    runner = engine.loop.executor
    assert isinstance(runner, Runner)
    assert isinstance(runner.target, CpuModel)
    return runner.target
