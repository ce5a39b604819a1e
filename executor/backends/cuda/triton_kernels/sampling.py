"""Does what `gumbel.choose` does in two launches, without writing or sorting the scores.

`settings` is [requests, 6] int64: a `DrawSettings` for each request, with its floats as the bits of doubles.
It is None, like `owners` and `keys`, if every row is greedy. A candidate is one int64 that orders as
(score, -token) does, so a maximum breaks ties as `argmax` does, in whichever order it meets them.
"""

import triton
import triton.language as tl

NO_CANDIDATE = tl.constexpr(-(2**63))
INF = tl.constexpr(float("inf"))


@triton.jit
def _setting(own, column):
    return tl.load(own + column).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _mix(value):
    """This is the mixing of `phases.contract.noise`, on uint64."""
    value += 0x9E3779B97F4A7C15
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9
    value = (value ^ value >> 27) * 0x94D049BB133111EB
    return value ^ value >> 31


@triton.jit
def _noise(key, tokens):
    bits = tokens.to(tl.uint32) * 0x9E3779B1 + key.to(tl.uint32)
    bits = (bits ^ bits >> 16) * 0x7FEB352D + (key >> 32).to(tl.uint32)
    bits = (bits ^ bits >> 15) * 0x846CA68B
    bits = (bits ^ bits >> 16) & 0x7FFFFFFF
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # Triton has no log1p. The quotient undoes the rounding of `rest`.
    rest = 1 - uniform
    return -tl.log(tl.where(rest == 1, uniform, -tl.log(rest) * tl.div_rn(uniform, 1 - rest)))


@triton.jit
def _scores(logits, tokens, vocab, temperature):
    return tl.div_rn(tl.load(logits + tokens, tokens < vocab, -INF), temperature)


@triton.jit
def _mass(scores, best):
    """Sums of these fixed-point weights do not depend on their order."""
    return (tl.exp(scores - best) * 2.0**40).to(tl.int64)


@triton.jit
def _highest_floor(logits, vocab, temperature, low, best, needed, BY_MASS: tl.constexpr, BLOCK: tl.constexpr):
    """Bisects for the highest score, from `low` up, that keeps the needed count or mass of tokens.

    Each pass moves one end to a score that occurs, so the sparse top of a row takes few passes.
    """
    high = best
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where(middle < high, tl.maximum(middle, low), low)
        kept = tl.zeros([BLOCK], tl.int64)
        above, below = tl.full([BLOCK], INF, tl.float32), tl.full([BLOCK], -INF, tl.float32)
        for first in range(0, vocab, BLOCK):
            scores = _scores(logits, first + tl.arange(0, BLOCK), vocab, temperature)
            is_above = scores > middle
            if BY_MASS:
                kept += tl.where(is_above, _mass(scores, best), 0)
            else:
                kept += is_above.to(tl.int64)
            above = tl.minimum(above, tl.where(is_above, scores, INF))
            below = tl.maximum(below, tl.where(is_above, -INF, scores))
        is_enough = tl.sum(kept) >= needed
        low, high = tl.where(is_enough, tl.min(above), low), tl.where(is_enough, high, tl.max(below))
    return low


@triton.jit
def _floor(logits, vocab, temperature, min_p, top_k, top_p, BLOCK: tl.constexpr):
    """Gives the lowest score that passes the filters. A row with NaN or +inf goes unfiltered."""
    most, least = tl.full([BLOCK], -INF, tl.float32), tl.full([BLOCK], INF, tl.float32)
    for first in range(0, vocab, BLOCK):
        scores = _scores(logits, first + tl.arange(0, BLOCK), vocab, temperature)
        most = tl.maximum(most, tl.where(scores == scores, scores, INF))
        least = tl.minimum(least, tl.where(scores > -INF, scores, INF))
    best, floor = tl.max(most), tl.full([], -INF, tl.float32)
    if tl.abs(best) < INF:
        floor = tl.maximum(tl.min(least), best + tl.log(min_p))
        if top_k < vocab:
            floor = _highest_floor(logits, vocab, temperature, floor, best, top_k, False, BLOCK)
        if top_p < 1:
            masses = tl.zeros([BLOCK], tl.int64)
            for first in range(0, vocab, BLOCK):
                scores = _scores(logits, first + tl.arange(0, BLOCK), vocab, temperature)
                masses += tl.where(scores >= floor, _mass(scores, best), 0)
            needed = (tl.sum(masses).to(tl.float64) * top_p.to(tl.float64)).to(tl.int64)
            floor = _highest_floor(logits, vocab, temperature, floor, best, needed, True, BLOCK)
    return floor


@triton.jit
def _candidates(scores, tokens):
    """NaN comes above everything, as in torch, and the two zeros are equal."""
    bits = scores.to(tl.int32, bitcast=True)
    order = tl.where(scores == scores, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), 0x7FFFFFFF)
    return order.to(tl.int64) << 32 | (0x7FFFFFFF - tokens).to(tl.int64)


@triton.jit(do_not_specialize=["columns", "row_stride", "column_stride"])
def best_of_slices(
    logits,
    settings,
    owners,
    visible,
    keys,
    candidates,
    vocab,
    columns,
    row_stride,
    column_stride,
    KEPT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Fills `candidates`, [rows, slices, KEPT], and the rows' noise keys. The grid is (rows, slices).

    A row's depth is the sum of its row of `visible`, [rows, columns] bool, or 0 without one.
    """
    row, part, slices = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    logits += row * vocab
    if settings is not None:
        own = settings + 6 * tl.load(owners + row)
        position = tl.load(own + 1)
        if visible is not None:
            for start in range(0, columns, 64):
                seen = start + tl.arange(0, 64)
                follows = tl.load(visible + row * row_stride + seen * column_stride, seen < columns, 0)
                position += tl.sum(follows.to(tl.int64))
        key = _mix(_mix(tl.load(own).to(tl.uint64, bitcast=True)) ^ position.to(tl.uint64))
        tl.store(keys + row, key.to(tl.int64, bitcast=True), part == 0)
        top_k, temperature, min_p, top_p = (
            tl.load(own + 2),
            _setting(own, 3),
            _setting(own, 4),
            _setting(own, 5),
        )
        floor = tl.full([], -INF, tl.float32)
        if (temperature > 0) & ((min_p > 0) | (top_k < vocab) | (top_p < 1)):
            floor = _floor(logits, vocab, temperature, min_p, top_k, top_p, BLOCK)

    # The places start with distinct values, so that exactly one of them is the worst.
    kept = tl.arange(0, KEPT).to(tl.int64) + NO_CANDIDATE
    for first in range(part * BLOCK, vocab, slices * BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        scores = tl.load(logits + tokens, tokens < vocab, -INF)
        if settings is not None:  # noqa: SIM102 - Triton settles this test as it compiles, and the next as it runs.
            if temperature > 0:
                scores = tl.div_rn(scores, temperature)
                scores = tl.where(scores < floor, -INF, scores) + _noise(key, tokens)
        fresh = tl.where(tokens < vocab, _candidates(scores, tokens), NO_CANDIDATE)
        best, worst = tl.max(fresh), tl.min(kept)
        while best > worst:
            kept, fresh = tl.where(kept == worst, best, kept), tl.where(fresh == best, NO_CANDIDATE, fresh)
            best, worst = tl.max(fresh), tl.min(kept)
    tl.store(candidates + (row * slices + part) * KEPT + tl.arange(0, KEPT), kept)


@triton.jit(do_not_specialize=["width", "count"])
def merge_slices(
    logits, settings, owners, keys, candidates, tokens, scores, vocab, width, count, BLOCK: tl.constexpr
):
    """Fills the [rows, count] tensors of `Picks` from each row's `width` candidates. The grid is (rows,)."""
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    left = tl.load(candidates + row * width + places, places < width, NO_CANDIDATE)
    lowest = tl.full([], INF, tl.float32)
    for rank in range(count):
        best = tl.max(left)
        left = tl.where(left == best, NO_CANDIDATE, left)
        token = 0x7FFFFFFF - (best & 0x7FFFFFFF)
        score = tl.load(logits + row * vocab + token)
        if settings is not None:
            key = tl.load(keys + row).to(tl.uint64, bitcast=True)
            score += _setting(settings + 6 * tl.load(owners + row), 3) * _noise(key, token)
        lowest = tl.minimum(lowest, score, propagate_nan=tl.PropagateNan.ALL)
        tl.store(tokens + row * count + rank, token)
        tl.store(scores + row * count + rank, lowest)


@triton.jit
def log_normalizers(logits, normalizers, vocab, BLOCK: tl.constexpr):
    """Takes each row's log-sum-exp, in an order that the other rows cannot change. The grid is (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocab
    most, total = tl.full([BLOCK], -INF, tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, vocab, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        most = tl.maximum(most, tl.load(logits + tokens, tokens < vocab, -INF))
    best = tl.max(most)
    best = tl.where(tl.abs(best) < INF, best, 0.0)
    for first in range(0, vocab, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        total += tl.exp(tl.load(logits + tokens, tokens < vocab, -INF) - best)
    tl.store(normalizers + row, best + tl.log(tl.sum(total)))
