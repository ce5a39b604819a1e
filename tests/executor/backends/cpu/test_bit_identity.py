"""A row's logits depend on its tokens and on nothing else."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from executor.backends.batch import Batch
from executor.backends.cpu import CpuBackend
from phases.machine.rows import Phase
from tests.executor.backends.cpu import small_models
from tests.executor.backends.cpu.small_models import (
    MAX_CONTEXT,
    MODELS,
    SeededWeights,
    extend,
    path_to,
    random_tokens,
    run,
    shuffled_pages,
    tree_mask,
)

PARENTS = [-1, 0, 0, 0, 1, 2, 2, 4, 6, 8, 9]


@pytest.fixture(params=MODELS)
def description(request):
    return MODELS[request.param]


@pytest.fixture(params=[None, *CpuBackend.quantizations], ids=lambda quantize: quantize or "bf16")
def load(request):
    return functools.partial(small_models.load, quantize=request.param)


@pytest.mark.slow
def test_chunking(backend, load, description):
    sizes = [*range(1, 21), 1, 1, 49, 1]
    tokens = random_tokens(description, sum(sizes))
    model = load(backend, description)
    chunks = [extend(model, chunk, sum(sizes[:i])) for i, chunk in enumerate(tokens.split(sizes))]
    assert torch.equal(torch.cat(chunks), extend(load(backend, description), tokens))


@pytest.mark.parametrize("page_size", [1, 3, 16, 40, 512])
@pytest.mark.slow
def test_page_size_and_order(backend, load, description, page_size):
    tokens = random_tokens(description, 90)
    logits = extend(load(backend, description, page_size), tokens, pages=shuffled_pages(page_size))
    assert torch.equal(logits, extend(load(backend, description), tokens))


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.slow
def test_thread_count(backend, load, description, threads):
    tokens = random_tokens(description, 200)
    logits = extend(load(CpuBackend(threads, backend.isa), description), tokens)
    assert torch.equal(logits, extend(load(backend, description), tokens))


@pytest.mark.slow
def test_batch_mates(backend, load, description):
    starts, rows = (0, 60, 17, 9, 5), (33, 1, 6, 0, 2)
    lengths = tuple(start + count for start, count in zip(starts, rows, strict=True))
    texts = [random_tokens(description, length, seed=length) for length in lengths]
    pages = tuple(shuffled_pages(4)[i::5] for i in range(5))
    model, alone = load(backend, description, page_size=4), load(backend, description)
    prompts = torch.cat([text[:start] for text, start in zip(texts, starts, strict=True)])
    run(model, Batch(Phase.EXTEND, starts, starts, pages), prompts)

    tokens = torch.cat([text[start:] for text, start in zip(texts, starts, strict=True)])
    expected = torch.cat([extend(alone, text)[start:] for text, start in zip(texts, starts, strict=True)])
    assert torch.equal(run(model, Batch(Phase.EXTEND, rows, lengths, pages), tokens), expected)


@pytest.mark.parametrize("logit_rows", [[], [4], [8, 0, 8], [2, 1] * 20], ids=len)
def test_wanted_rows(backend, load, logit_rows):
    model, tokens = load(backend, MODELS["odd"]), random_tokens(MODELS["odd"], 9)
    rows = torch.tensor(logit_rows, dtype=torch.int64)
    assert torch.equal(extend(model, tokens, logit_rows=rows), extend(model, tokens)[rows])


@pytest.mark.parametrize("levels", [[11], [1, 3, 3, 2, 1, 1]], ids=["at-once", "by-level"])
@pytest.mark.parametrize("start", [0, 13, 59])
@pytest.mark.slow
def test_tree_node_equals_its_path(backend, load, description, start, levels):
    prompt, nodes = random_tokens(description, start), random_tokens(description, len(PARENTS), seed=1)
    model, pages, mask = load(backend, description, page_size=5), shuffled_pages(5), tree_mask(PARENTS)
    extend(model, prompt, pages=pages)
    logits = []
    for level in torch.arange(len(PARENTS)).split(levels):
        batch = Batch(Phase.VERIFY, (len(level),), (start + int(level[-1]) + 1,), (pages,), (start,))
        logits.extend(run(model, batch, nodes[level], mask[level]))

    plain = load(backend, description)
    for node, row in enumerate(logits):
        assert torch.equal(row, extend(plain, torch.cat([prompt, nodes[path_to(PARENTS, node)]]))[-1])


@pytest.mark.slow
def test_decoding_goes_on_after_an_accepted_path_is_moved(backend, load, description):
    start, path = 250, path_to(PARENTS, 10)
    prompt, nodes = random_tokens(description, start), random_tokens(description, len(PARENTS), seed=1)
    model, pages = load(backend, description), tuple(range(20))
    extend(model, prompt)
    verify = Batch(Phase.VERIFY, (len(nodes),), (start + len(nodes),), (pages,), (start,))
    run(model, verify, nodes, tree_mask(PARENTS))
    model.move(start + torch.tensor(path), start + torch.arange(len(path)))

    expected = extend(load(backend, description), torch.cat([prompt, nodes[path], prompt[:1]]))
    assert torch.equal(extend(model, prompt[:1], start + len(path)), expected[-1:])


def test_move_reads_everything_before_it_writes(backend, load, description):
    tokens = random_tokens(description, 21)
    model = load(backend, description, page_size=1)
    expected = extend(model, tokens, pages=tuple(range(21)))
    rotated = torch.arange(20).roll(-1)
    model.move(torch.arange(20), rotated)
    assert torch.equal(extend(model, tokens[20:], 20, pages=(*rotated.tolist(), 20)), expected[20:])


@pytest.mark.slow
def test_nan_in_unseen_slots_and_other_rows(backend, load, description):
    if description is MODELS["aligned"]:
        pytest.skip("a tied head would turn the poisoned embedding into a logit")

    class Poisoned(SeededWeights):
        def read(self, weight):
            values = super().read(weight)
            return values.index_fill(0, torch.tensor(0), torch.nan) if weight.name == "table" else values

    model, pages = load(backend, description, 4, Poisoned()), shuffled_pages(4)
    assert extend(model, torch.zeros(MAX_CONTEXT, dtype=torch.int64), pages=pages).isnan().all()
    tokens = random_tokens(description, 24).clamp(min=1)
    expected = extend(load(backend, description), tokens)
    assert torch.equal(extend(model, tokens[:22], pages=pages), expected[:22])

    nodes = torch.tensor([tokens[22], 0, tokens[23], 0])
    logits = run(model, Batch(Phase.VERIFY, (4,), (26,), (pages,), (22,)), nodes, tree_mask([-1, 0, 0, 2]))
    assert torch.equal(logits[::2], expected[22:])


@pytest.mark.slow
def test_models_of_one_backend_can_run_from_several_threads(backend, load):
    jobs = [(load(backend, each), random_tokens(each, 30)) for each in MODELS.values()]
    expected = [extend(*job) for job in jobs]
    with ThreadPoolExecutor(len(jobs)) as callers:
        results = list(callers.map(lambda job: [extend(*job) for _ in range(10)], jobs))
    for repeats, logits in zip(results, expected, strict=True):
        assert all(torch.equal(repeat, logits) for repeat in repeats)
