"""Stand-ins for FlashInfer's compiled kernels, under its real Python wrappers.

Each computes from exactly what the real kernel would receive, and refuses what that would silently misread.
"""

import math

import torch

from tests.executor.backends.cuda.recorded_graph import kernel

NON_CAUSAL, CAUSAL, CUSTOM = 0, 1, 2
NHD = 0


class MisreadError(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise MisreadError(message)


def require_int32(**tensors):
    for name, tensor in tensors.items():
        require(tensor.dtype == torch.int32, f"{name} is {tensor.dtype}, and would be read as int32")
        require(tensor.is_contiguous(), f"{name} is not contiguous")


def require_bfloat16(**tensors):
    for name, tensor in tensors.items():
        require(tensor.dtype == torch.bfloat16, f"{name} is {tensor.dtype}, and would be read as bfloat16")
        require(tensor.stride(-1) == 1, f"the last axis of {name} is not contiguous")


def require_offsets(name, offsets):
    require(offsets[0] == 0 and offsets == sorted(offsets), f"{name} {offsets} must rise from 0")


class Attention:
    """One compiled module. Its plan goes into the wrapper's workspace, where a replay finds the newest."""

    def __init__(
        self, family, q_dtype, kv_dtype, o_dtype, index_dtype, head_dim, head_dim_vo, rope, window, cap, *_
    ):
        require((family, index_dtype, rope) == ("fa2", torch.int32, 0), "only fa2 with int32 and no rope")
        require(q_dtype == kv_dtype == o_dtype == torch.bfloat16, "only bfloat16")
        require(head_dim == head_dim_vo and head_dim in (64, 128, 256, 512), f"head size {head_dim}")
        self.head_dim, self.has_window, self.has_cap = head_dim, window, cap
        self.paged_run = kernel(self._run)

    def plan(
        self, floats, ints, pinned, rows, pages, kv_lens, max_rows, batch, heads, kv_heads, page_size, *rest
    ):
        graph_mode, _, _, _, window_left, _, _, _, uniform_rows, _ = rest
        require_int32(qo_indptr=rows, kv_indptr=pages, kv_lens=kv_lens)
        require(len(rows) == len(pages) == batch + 1 > 1, "offsets must have one more entry than the batch")
        require(not uniform_rows or set(rows.diff().tolist()) == {uniform_rows}, "uniform_q_len is untrue")
        require(not graph_mode or uniform_rows, "a ragged graph plan needs a far larger workspace")
        schedule = torch.cat([rows, pages, kv_lens])
        ints.view(torch.int32)[: len(schedule)] = schedule
        return [batch, heads, kv_heads, page_size, window_left]

    def _run(self, floats, ints, info, q, keys, values, rows, pages, indices, last_lens, out, lse, *rest):
        mode, layout, window_left, _, mask, mask_offsets, _, _, _, _, cap, scale, *_ = rest
        batch, heads, kv_heads, page_size, planned_window = info
        require_int32(qo_indptr=rows, kv_indptr=pages, kv_indices=indices, last_page_len=last_lens)
        require_bfloat16(q=q, k_cache=keys, v_cache=values, out=out)
        require(layout == NHD and keys.shape[1:] == (page_size, kv_heads, self.head_dim), "cache layout")
        require(q.shape[1:] == (heads, self.head_dim) and out.is_contiguous(), "query or output layout")
        require(window_left == planned_window and (window_left >= 0) == self.has_window, "unplanned window")
        require((cap > 0) == self.has_cap, "this module was built for another soft cap")

        rows, pages, last_lens = rows.tolist(), pages.tolist(), last_lens.tolist()
        require_offsets("qo_indptr", rows)
        require_offsets("kv_indptr", pages)
        require(rows[-1] == len(q) and pages[-1] <= len(indices), "offsets run past their tensors")
        require(all(1 <= n <= page_size for n in last_lens), f"last_page_len {last_lens} of {page_size}")
        kv_lens = [(pages[i + 1] - pages[i] - 1) * page_size + last_lens[i] for i in range(batch)]
        schedule = ints.view(torch.int32)[: 3 * batch + 2].tolist()
        require(schedule == rows + pages + kv_lens, "the schedule was planned for other lengths")

        for i, kv_len in enumerate(kv_lens):
            own, count = indices[pages[i] : pages[i + 1]], rows[i + 1] - rows[i]
            require(len(own) and own.min() >= 0 and own.max() < len(keys), f"page indices {own.tolist()}")
            behind = (torch.arange(count) + kv_len - count)[:, None] - torch.arange(kv_len)  # [rows, keys]
            if mode == CUSTOM:
                visible = unpack(mask, mask_offsets, i, count, kv_len)
            else:
                require(mode == NON_CAUSAL or kv_len >= count, "a causal request has fewer keys than rows")
                visible = behind >= (0 if mode == CAUSAL else -kv_len)
            if self.has_window:
                visible = visible & (behind <= window_left)  # By row, whatever a tree's depths are.

            k, v = (
                c[own].flatten(0, 1)[:kv_len].float().repeat_interleave(heads // kv_heads, 1)
                for c in (keys, values)
            )
            scores = torch.einsum("rhd,khd->hrk", q[rows[i] : rows[i + 1]].float(), k) * scale
            if self.has_cap:
                scores = cap * (scores / cap).tanh()
            scores = scores.masked_fill(~visible, -torch.inf)
            if lse is not None:
                lse[rows[i] : rows[i + 1]] = scores.logsumexp(-1).T / math.log(2)
            weights = scores.softmax(-1).masked_fill(~visible, 0)
            out[rows[i] : rows[i + 1]] = torch.einsum("hrk,khd->rhd", weights, v)


def unpack(mask, offsets, request, rows, kv_len):
    require(mask.dtype == torch.uint8, f"the mask is {mask.dtype}, and would be read as packed bytes")
    require_int32(mask_indptr=offsets)
    start, end = offsets[request : request + 2].tolist()
    require(
        end - start == -(-rows * kv_len // 8), f"a [{rows}, {kv_len}] mask does not take {end - start} bytes"
    )
    require(start >= 0 and end <= len(mask), "the mask runs past its buffer")
    bits = mask[start:end, None] >> torch.arange(8) & 1
    return bits.flatten()[: rows * kv_len].view(rows, kv_len).bool()


@kernel
def append_paged_kv_cache(k, v, requests, positions, keys, values, indices, pages, last_lens, layout):
    require_int32(batch_indices=requests, positions=positions, kv_indices=indices, kv_indptr=pages)
    require_bfloat16(k=k, v=v, k_cache=keys, v_cache=values)
    require(layout == NHD and k.shape == v.shape == (len(positions), *keys.shape[2:]), "KV layout")
    require(len(k) and keys.stride() == values.stride(), "no rows, or unequal strides")
    require(len(pages) == len(last_lens) + 1, "kv_indptr must have one more entry than the batch")
    require(requests.min() >= 0 and requests.max() < len(last_lens), "batch indices out of range")
    page_size = keys.shape[1]
    entries = pages[requests] + positions // page_size
    require(positions.min() >= 0 and (entries < pages[requests + 1]).all(), "positions past the page table")
    own = indices[entries]
    require(own.min() >= 0 and own.max() < len(keys), "page indices out of range")
    keys[own, positions % page_size], values[own, positions % page_size] = k, v


@kernel
def apply_rope_pos_ids_cos_sin_cache(q, k, q_out, k_out, table, positions, interleave):
    require_bfloat16(q=q, k=k)
    require(positions.dtype in (torch.int32, torch.int64) and positions.is_contiguous(), "position layout")
    require(positions.shape == (len(q),) and table.is_contiguous() and not interleave, "rope layout")
    require(positions.min() >= 0 and positions.max() < len(table), "positions past the rope table")
    cos, sin = table[positions][:, None].chunk(2, -1)
    for source, destination in ((q, q_out), (k, k_out)):
        first, second, rest = source.float().tensor_split([cos.shape[-1], table.shape[1]], -1)
        destination.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1))


@kernel
def fused_add_rmsnorm(x, residual, weight, eps, enable_pdl):
    require_bfloat16(x=x, residual=residual, weight=weight)
    require(x.shape == residual.shape == (len(x), len(weight)), "norm layout")
    total = x.float() + residual.float()
    residual.copy_(total)
    x.copy_(total * (total.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float())


@kernel
def silu_and_mul(out, x, enable_pdl):
    require_bfloat16(x=x, out=out)
    require(x.is_contiguous(), "silu_and_mul ignores strides")
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


@kernel
def gelu_tanh_and_mul(out, x, enable_pdl):
    require_bfloat16(x=x, out=out)
    require(x.is_contiguous(), "gelu_tanh_and_mul ignores strides")
    gate, up = x.float().chunk(2, -1)
    out.copy_(torch.nn.functional.gelu(gate, approximate="tanh") * up)
