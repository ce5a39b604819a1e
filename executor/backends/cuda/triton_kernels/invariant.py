"""These kernels take each row's sums in an order that only the model and the row's position decide.

No tile size follows the batch. Neither does Triton's choice of code, since it may not specialise on a count.
"""

import triton
import triton.language as tl

NO_SCORE = tl.constexpr(-1e30)  # Unlike -inf, it can be subtracted from itself.


@triton.jit(do_not_specialize=["rows"])
def multiply(x, weights, ends, out, rows, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, TILE: tl.constexpr):
    """Multiplies [rows, INPUTS] by `weights`, [groups, OUTPUTS, INPUTS], and never splits a sum.

    Group g has the rows up to `ends[g]`; without `ends` it has all.
    The grid is (any, column tiles, groups).
    """
    group, lanes = tl.program_id(2), tl.arange(0, TILE)
    begin, end = 0, rows
    if ends is not None:
        begin, end = tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)
    columns = tl.program_id(1) * TILE + lanes[None, :]
    weights += (group.to(tl.int64) * OUTPUTS + columns) * INPUTS
    for first in range(begin + tl.program_id(0) * TILE, end, tl.num_programs(0) * TILE):
        own = first + lanes[:, None].to(tl.int64)
        total = tl.zeros([TILE, TILE], tl.float32)
        for start in range(0, INPUTS, TILE):
            across, down = start + lanes[None, :], start + lanes[:, None]
            left = tl.load(x + own * INPUTS + across, (own < end) & (across < INPUTS), 0.0)
            total = tl.dot(left, tl.load(weights + down, (columns < OUTPUTS) & (down < INPUTS), 0.0), total)
        tl.store(out + own * OUTPUTS + columns, total, (own < end) & (columns < OUTPUTS))


@triton.jit
def norm(x, residual, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Takes the RMS norm of each row, after adding it to `residual` if there is one. The grid is (rows,)."""
    lanes = tl.arange(0, BLOCK)
    own, inside = tl.program_id(0).to(tl.int64) * WIDTH + lanes, lanes < WIDTH
    values = tl.load(x + own, inside, 0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + own, inside, 0.0).to(tl.float32)
        tl.store(residual + own, values, inside)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    if weight is not None:
        values *= tl.load(weight + lanes, inside, 0.0).to(tl.float32)
    tl.store(out + own, values, inside)


@triton.jit(do_not_specialize=["width"])
def attend_splits(
    queries,  # [rows, heads, DIM], with rows `query_stride` apart.
    keys,  # [pages, PAGE, KV heads, DIM], like the values.
    values,
    layout,  # [rows, 4] and [any] int32. See `RowAttention`.
    pages,
    columns,  # [rows, width] int32
    parts,  # [rows, heads, splits, DIM] float32
    log_sums,  # [rows, heads, splits] float32
    query_stride,
    width,
    scale,
    CAP: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Attends to blocks of positions, which the splits take in turns. The grid is (rows, KV heads, splits).

    Going by position and not by slot, a tree's node sums exactly what it would as a decoded token.
    """
    row, kv_head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    kv_heads, splits = tl.num_programs(1), tl.num_programs(2)
    origin, first = tl.load(layout + 4 * row), tl.load(layout + 4 * row + 1)
    tree_start, end = tl.load(layout + 4 * row + 2), tl.load(layout + 4 * row + 3)
    members, lanes = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIM)[None, :]
    heads, is_head = kv_head * GROUP + members, members < GROUP
    query = tl.load(queries + row * query_stride + heads[:, None] * DIM + lanes, is_head[:, None], 0.0)

    best, total = tl.full([GROUP_BLOCK], NO_SCORE, tl.float32), tl.zeros([GROUP_BLOCK], tl.float32)
    mixed = tl.zeros([GROUP_BLOCK, DIM], tl.float32)
    for start in range(first + split * BLOCK, end, splits * BLOCK):
        positions = start + tl.arange(0, BLOCK)
        is_seen, depths = positions < end, positions - tree_start
        column = tl.load(columns + row * width + depths, is_seen & (depths >= 0), 0)
        slots = tl.where(depths >= 0, tree_start + column, positions)
        page = tl.load(pages + origin + slots // PAGE, is_seen, 0).to(tl.int64)
        places = (((page * PAGE + slots % PAGE) * kv_heads + kv_head) * DIM)[:, None] + lanes
        scores = tl.dot(query, tl.trans(tl.load(keys + places, is_seen[:, None], 0.0))) * scale
        if CAP > 0:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # Triton has no tanh.
        scores = tl.where(is_seen[None, :], scores, NO_SCORE)
        new_best = tl.maximum(best, tl.max(scores, 1))
        shares, shrink = tl.exp(scores - new_best[:, None]), tl.exp(best - new_best)
        value = tl.load(values + places, is_seen[:, None], 0.0)
        mixed = tl.dot(shares.to(value.dtype), value, mixed * shrink[:, None])
        best, total = new_best, total * shrink + tl.sum(shares, 1)

    total = tl.maximum(total, 1.0)  # The best key alone gives 1, so this changes only a split without keys.
    own = (row * kv_heads * GROUP + heads) * splits + split
    tl.store(parts + own[:, None] * DIM + lanes, mixed / total[:, None], is_head[:, None])
    tl.store(log_sums + own, best + tl.log(total), is_head)


@triton.jit
def merge_splits(parts, log_sums, out, out_log_sums, SPLITS: tl.constexpr, DIM: tl.constexpr):
    """Joins what `attend_splits` left for each head of each row. The grid is (rows * heads,)."""
    head, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    own = head * SPLITS + tl.arange(0, SPLITS)
    logs = tl.load(log_sums + own)
    best = tl.max(logs)
    shares = tl.exp(logs - best)
    mixed = tl.sum(tl.load(parts + own[:, None] * DIM + lanes[None, :]) * shares[:, None], 0)
    tl.store(out + head * DIM + lanes, mixed / tl.sum(shares))
    tl.store(out_log_sums + head, best + tl.log(tl.sum(shares)))
