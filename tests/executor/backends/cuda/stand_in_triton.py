"""Stand-ins for our Triton kernels, since the interpreter is too slow to run a model.

Each is one launch, and computes in torch from what the kernel would receive. It sums in float64, so
a row's rounded result does not depend on the batch. `triton_interpreter.py` runs the real kernels.
"""

import torch

from executor.backends import gumbel
from phases.contract.noise import noise_key
from tests.executor.backends.cuda.recorded_graph import kernel
from tests.executor.backends.cuda.stand_in_kernels import require, require_int32


def launch(name, grid, *arguments, num_warps=4, **constants):
    kernel(_run)(globals()[name.split(".")[1]], grid, arguments, constants)


def _run(function, grid, arguments, constants):
    function(grid, *arguments, **constants)


def require_contiguous(*tensors):
    require(all(t is None or t.is_contiguous() for t in tensors), "the kernel ignores these strides")


def best_of_slices(grid, logits, settings, owners, visible, keys, candidates, vocab, *layout, KEPT, BLOCK):
    """It leaves token ids, best first, in the first slice."""
    require_contiguous(logits, settings, owners)
    require(logits.dtype == torch.float32 and logits.shape == (grid[0], vocab), "logits layout")
    draws, count = None, min(KEPT, vocab)
    if settings is not None:
        require(len(owners) == len(logits), "every row needs an owner")
        seeds, positions, top_k = settings[owners, :3].T
        if visible is not None:
            positions = positions + visible.as_strided((len(logits), layout[0]), layout[1:]).sum(1)
        keys.copy_(torch.tensor(list(map(noise_key, seeds.tolist(), positions.tolist()))))
        temperature, min_p, top_p = settings[owners, 3:].view(torch.float64).float().T
        draws = gumbel.Draws(keys, temperature, min_p, top_k, top_p)
    candidates[:, 0, :count] = gumbel.choose(logits, draws, count)


def merge_slices(
    grid, logits, settings, owners, keys, candidates, tokens, scores, vocab, width, count, BLOCK
):
    require(count <= width == candidates.shape[1:].numel() <= BLOCK, "candidates layout")
    own = logits.gather(1, tokens.copy_(candidates[:, 0, :count]))
    if settings is not None:
        own += settings[owners, 3:4].view(torch.float64).float() * gumbel.noise(keys, tokens)
    scores.copy_(own.cummin(1).values)


def log_normalizers(grid, logits, normalizers, vocab, BLOCK):
    require_contiguous(logits)
    normalizers.copy_(torch.logsumexp(logits.double(), -1))


def multiply(grid, x, weights, ends, out, rows, INPUTS, OUTPUTS, TILE):
    require_contiguous(x, weights, ends, out)
    require(x.dtype == weights.dtype and x.shape == (rows, INPUTS), "product layout")
    bounds = [0, rows] if ends is None else [0, *ends.tolist()]
    for matrix, begin, end in zip(weights.view(-1, OUTPUTS, INPUTS), bounds[:-1], bounds[1:], strict=True):
        out[begin:end] = x[begin:end].double() @ matrix.double().T


def norm(grid, x, residual, weight, out, eps, WIDTH, BLOCK):
    require_contiguous(x, residual, weight, out)
    values = x.double()
    if residual is not None:
        residual.copy_(values.add_(residual))
    values *= (values.square().mean(-1, keepdim=True) + eps).rsqrt()
    out.copy_(values if weight is None else values * weight)


def attend_splits(grid, queries, keys, values, layout, pages, columns, parts, log_sums, *numbers, **sizes):
    """It leaves everything in the first split."""
    (query_stride, width, scale), cap, page_size = numbers, sizes["CAP"], sizes["PAGE"]
    require_int32(layout=layout, pages=pages, columns=columns)
    require_contiguous(keys, values)
    require(queries.stride()[1:] == (sizes["DIM"], 1) and len(layout) == len(queries), "query layout")
    require((query_stride, width) == (queries.stride(0), columns.shape[1]), "strides")
    parts.zero_(), log_sums.fill_(-1e30)
    for row, (origin, first, tree_start, end) in enumerate(layout.tolist()):
        if first >= end:
            continue
        in_tree = [tree_start + column for column in columns[row].tolist()] if end > tree_start else []
        slots = torch.tensor([*range(tree_start), *in_tree][first:end])
        require(origin + slots.min() // page_size >= 0, "a row reads before the list of pages")
        own = pages[origin + slots // page_size], slots % page_size
        k, v = (cache[own].double().transpose(0, 1) for cache in (keys, values))  # [KV heads, keys, size]
        scores = queries[row].double().unflatten(0, (-1, sizes["GROUP"])) @ k.mT * scale
        scores = cap * (scores / cap).tanh() if cap else scores
        parts[row, :, 0] = (scores.softmax(-1) @ v).flatten(0, 1)
        log_sums[row, :, 0] = torch.logsumexp(scores, -1).flatten()


def merge_splits(grid, parts, log_sums, out, out_log_sums, SPLITS, DIM):
    require_contiguous(out)
    out.copy_(parts[:, :, 0])
    out_log_sums.copy_(log_sums[:, :, 0])
