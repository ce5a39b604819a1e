"""The real batch-invariant kernels run in Triton's interpreter, in float16, since it has no bfloat16."""

import types

import pytest
import torch

from executor.backends.batch import Batch
from executor.backends.cuda import invariant, row_attention
from executor.backends.cuda.caches import AttentionGroup
from phases import AttentionSettings
from tests.executor.backends.cuda.stand_in import StandInGpu
from tests.executor.backends.cuda.triton_interpreter import interpreting

PAGE, SIZE = 4, 16


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(invariant, "TILE", 16)
    monkeypatch.setattr(row_attention, "BLOCK_VALUES", 4 * SIZE)
    with interpreting():
        yield


def close(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), rtol=3e-3, atol=3e-3)


def test_products_are_torch_s_for_one_matrix_and_for_groups():
    x, weights = torch.randn(41, 40).half(), torch.randn(3, 21, 40).half()
    expected = x.float() @ weights.float().mT
    torch.testing.assert_close(invariant.multiply(x, weights[1], to_float=True), expected[1])
    grouped = invariant.multiply(x, weights, torch.tensor([3, 3, 40], dtype=torch.int32))
    close(grouped[:40], torch.cat([expected[0, :3], expected[2, 3:40]]))


def test_norms_are_torch_s():
    (x, residual), weight = torch.randn(2, 3, 24).half(), torch.randn(24).half()
    heads, total = x.view(3, 2, 12)[:, 1:], x.float() + residual
    close(invariant.norm(heads, None, 0.1), torch.nn.functional.rms_norm(heads, (12,), None, 0.1))
    invariant.add_norm(x, residual, weight, 0.1)
    close(residual, total)
    close(x, torch.nn.functional.rms_norm(total, (24,), weight.float(), 0.1))


def attend(settings, queries, keys_and_values, visible=None):
    """Lays one request's [2, slots, KV heads, size] out in pages, last first, with NaN around them."""
    slots = keys_and_values.shape[1]
    pages = tuple(range(-(-slots // PAGE), 0, -1))
    cache = torch.full((2, len(pages) + 1, PAGE, 2, SIZE), torch.nan).half()
    cache[:, torch.tensor(pages).repeat_interleave(PAGE)[:slots], torch.arange(slots) % PAGE] = (
        keys_and_values
    )
    layers = types.SimpleNamespace(gpu=StandInGpu(), pools=types.SimpleNamespace(page_size=PAGE))
    rows, columns = len(queries), 0 if visible is None else visible.shape[1]
    attention = row_attention.RowAttention(layers, AttentionGroup(settings, 6, 2, SIZE), rows, 9, columns)
    attention.plan(Batch("VERIFY", (rows,), (slots,), (pages,), (slots - columns,) if columns else None))
    if columns:
        starts = torch.full((rows,), slots - columns)
        attention.write(starts, starts + visible.sum(1) - 1, None, visible)
    return attention.run(queries, cache.unbind(), torch.empty(queries.shape))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [AttentionSettings(0.3), AttentionSettings(0.2, 6, soft_cap=1.5)])
def test_a_row_attends_with_the_same_bits_in_a_chunk_in_a_tree_and_alone(settings):
    queries, stored = torch.randn(2, 8, SIZE).half()[:, :6], torch.randn(2, 24, 2, SIZE).half()
    path = stored[:, [*range(20), 21, 23]]
    alone = attend(settings, queries[1:], path)
    in_chunk = attend(settings, queries, path)
    in_tree = attend(settings, queries, stored, torch.tensor([[1, 0, 1, 0], [0, 1, 0, 1]], dtype=torch.bool))
    for own in (in_chunk, in_tree):
        assert own[0][1:].equal(alone[0])
        assert own[1][1:].equal(alone[1])

    keys, values = path[:, -(settings.window or 22) :].float().repeat_interleave(3, 2)
    scores = torch.einsum("hd,khd->hk", queries[1].float(), keys) * settings.scale
    scores = (scores / cap).tanh() * cap if (cap := settings.soft_cap) else scores
    close(alone[0][0], torch.einsum("hk,khd->hd", scores.softmax(-1), values))
    close(alone[1][0], scores.logsumexp(-1))
