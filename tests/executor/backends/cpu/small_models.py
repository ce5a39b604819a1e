"""Small random models with awkward sizes, and short ways to run them."""

import zlib

import torch

from executor.backends.batch import Batch
from executor.models.description import Description
from executor.models.operations import AddNorm, Attend, Embed, KeepLogitRows, Linear, Rope, SiluGate
from executor.models.weights import Weight
from phases.contract.reports import AttentionSettings
from phases.machine.rows import Phase

MAX_CONTEXT = 1024


def describe(vocab, hidden, inner, heads, kv_heads, head_dim, tied=False, window=None, soft_cap=None):
    """Two layers; the window and soft cap apply to the first."""
    table = Weight("table", (vocab, hidden))
    operations = [Embed(table)]
    scale, rope = 1.5 * head_dim**-0.5, Rope(tuple(10_000 ** (-i / head_dim) for i in range(0, head_dim, 2)))
    for layer, settings in enumerate([AttentionSettings(scale, window, soft_cap), AttentionSettings(scale)]):
        widths = {"q": heads * head_dim, "k": kv_heads * head_dim, "v": kv_heads * head_dim}
        operations += [
            AddNorm(Weight(f"{layer}.first_norm", (hidden,)), 1e-5, starts_layer=True),
            Linear(tuple(Weight(f"{layer}.{name}", (width, hidden)) for name, width in widths.items())),
            Attend(layer, settings, heads, kv_heads, head_dim, rope),
            Linear((Weight(f"{layer}.o", (hidden, heads * head_dim)),)),
            AddNorm(Weight(f"{layer}.second_norm", (hidden,)), 1e-5),
            Linear((Weight(f"{layer}.gate", (inner, hidden)), Weight(f"{layer}.up", (inner, hidden)))),
            SiluGate(),
            Linear((Weight(f"{layer}.down", (hidden, inner)),)),
        ]
    head = table if tied else Weight("head", (vocab, hidden))
    operations += [AddNorm(Weight("norm", (hidden,)), 1e-5), KeepLogitRows(), Linear((head,))]
    return Description(tuple(operations), vocab, MAX_CONTEXT)


MODELS = {
    "aligned": describe(128, 64, 128, heads=2, kv_heads=2, head_dim=64, tied=True),
    "odd": describe(131, 37, 531, heads=6, kv_heads=2, head_dim=10),
    "window": describe(67, 48, 50, heads=7, kv_heads=1, head_dim=136, window=3),
    "capped": describe(65, 33, 17, heads=3, kv_heads=3, head_dim=34, window=41, soft_cap=1.5),
    "many-heads": describe(19, 24, 7, heads=29, kv_heads=1, head_dim=2),
}


class SeededWeights:
    """Values that bfloat16 holds exactly, so that every back end has the same model."""

    def __init__(self, dtype=torch.bfloat16):
        self.dtype = dtype

    def read(self, weight):
        generator = torch.Generator().manual_seed(zlib.crc32(weight.name.encode()))
        values = torch.randn(weight.shape, generator=generator)
        values = 1 + values / 4 if len(weight.shape) == 1 else values * weight.shape[1] ** -0.5
        return values.bfloat16().to(self.dtype)


def load(backend, description, page_size=16, weights=None, quantize=None):
    model = backend.load(description, weights or SeededWeights(), quantize)
    model.allocate(MAX_CONTEXT // page_size, page_size, MAX_CONTEXT)
    return model


def random_tokens(description, count, seed=0):
    return torch.randint(description.vocab_size, (count,), generator=torch.Generator().manual_seed(seed))


def shuffled_pages(page_size):
    pages = torch.randperm(MAX_CONTEXT // page_size, generator=torch.Generator().manual_seed(page_size))
    return tuple(pages.tolist())


def run(model, batch, tokens, mask=None, logit_rows=None):
    model.plan(batch)
    return model.run(batch, tokens, mask, logit_rows)[0]


def extend(model, tokens, start=0, pages=tuple(range(MAX_CONTEXT // 16)), logit_rows=None):
    batch = Batch(Phase.EXTEND, (len(tokens),), (start + len(tokens),), (pages,))
    return run(model, batch, tokens, logit_rows=logit_rows)


def path_to(parents, node):
    return [] if node < 0 else [*path_to(parents, parents[node]), node]


def tree_mask(parents):
    mask = torch.zeros(len(parents), len(parents), dtype=torch.bool)
    for node in range(len(parents)):
        mask[node, path_to(parents, node)] = True
    return mask
