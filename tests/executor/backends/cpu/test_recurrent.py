"""Recurrent layers match the reference, and give the bits of plain decoding however their tokens arrive."""

import functools
import itertools
import random

import attrs
import pytest
import torch

from executor import Checkpoint
from executor.backends.batch import Batch
from executor.backends.cpu import CpuBackend
from executor.backends.reference import ReferenceBackend
from executor.models import operations as op
from executor.models.description import Description
from executor.models.weights import Weight
from phases.machine.rows import Phase
from tests.executor.backends.cpu.small_models import (
    MAX_CONTEXT,
    SeededWeights,
    path_to,
    random_tokens,
    tree_mask,
)
from tests.executor.models.families import FAMILIES, SIZES

HIDDEN, SLOTS, KEPT = 23, 5, 14


def recurrent(key_heads, value_heads, key_dim, value_dim, taps, tiled=False):
    """A delta net and then a short convolution. With no attention, nothing is rounded to bfloat16 on AVX2."""
    rates, biases = Weight("rates", (value_heads,)), Weight("biases", (value_heads,))
    rule = op.DeltaRule(1, key_heads, value_heads, key_dim, value_dim, rates, biases, tiled)
    values = value_heads * value_dim
    operations = (
        op.Embed(Weight("table", (41, HIDDEN))),
        op.AddNorm(Weight("first", (HIDDEN,)), 1e-5),
        op.Linear((Weight("in", (rule.input_size + values, HIDDEN)),)),
        op.Split(1, values),
        op.Convolve(0, Weight("taps", (rule.input_size - 2 * value_heads, taps)), op.Activation.SILU),
        rule,
        op.HeadNorm(value_dim, ((value_heads, Weight("head norm", (value_dim,))),), 1e-3),
        op.Multiply(1, op.Activation.SILU),
        op.Linear((Weight("out", (HIDDEN, values)),)),
        op.AddNorm(Weight("second", (HIDDEN,)), 1e-5),
        op.Convolve(2, Weight("more taps", (HIDDEN, 1, 3))),
        op.AddNorm(Weight("last", (HIDDEN,)), 1e-5),
        op.KeepLogitRows(),
        op.Linear((Weight("head", (41, HIDDEN)),)),
    )
    return Description(operations, 41, MAX_CONTEXT)


MODELS = {
    "odd": recurrent(2, 6, key_dim=11, value_dim=37, taps=4),
    "tiled": recurrent(3, 6, key_dim=5, value_dim=3, taps=7, tiled=True),
    "wide": recurrent(1, 1, key_dim=128, value_dim=128, taps=1),
}


class Lasting(SeededWeights):
    """The first head remembers for hundreds of tokens, and the last forgets at once."""

    def read(self, weight):
        if weight.name == "rates":
            return torch.linspace(-6, 4, weight.shape[0])
        return super().read(weight)


@pytest.fixture(params=MODELS)
def description(request):
    return MODELS[request.param]


def load(backend, description):
    model = backend.load(description, Lasting())
    model.allocate(1, 1, MAX_CONTEXT, state_slots=SLOTS, kept_columns=KEPT)
    return model


@attrs.frozen
class Part:
    """One request's rows. With `parents` they are the last nodes of a tree that is frozen at `start`."""

    slot: int
    start: int
    tokens: torch.Tensor
    parents: list | None = None


def forward(model, *parts):
    """Gives each part's logits, and the lengths that the slots reported."""
    trees = [part.parents or range(-1, len(part.tokens) - 1) for part in parts]
    rows, starts = tuple(len(part.tokens) for part in parts), tuple(part.start for part in parts)
    batch = Batch(
        Phase.VERIFY,
        rows,
        tuple(start + len(tree) for start, tree in zip(starts, trees, strict=True)),
        ((),) * len(parts),
        state_slots=tuple(part.slot for part in parts),
        frozen_at=tuple(part.parents and part.start for part in parts),
    )
    mask = None
    if any(part.parents for part in parts):
        batch, columns = attrs.evolve(batch, tree_starts=starts), max(map(len, trees))
        masks = [tree_mask(tree)[len(tree) - count :] for tree, count in zip(trees, rows, strict=True)]
        mask = torch.cat([torch.nn.functional.pad(own, (0, columns - own.shape[1])) for own in masks])
    model.plan(batch)
    logits, report = model.run(batch, torch.cat([part.tokens for part in parts]), mask)
    return logits.split(rows), report.state_lens


def logits_of(model, *part):
    return forward(model, Part(*part))[0][0]


def commit(model, slot, path):
    model.commit([slot], torch.tensor([[*path, -1]]), torch.tensor([len(path)]))


def random_tree(rng):
    return [-1, *(rng.randrange(max(0, node - 4), node) for node in range(1, rng.randint(1, KEPT)))]


@functools.cache
def expected_logits(description):
    return logits_of(load(ReferenceBackend(), description), 1, 0, random_tokens(description, 150))


def test_a_prompt_matches_the_reference(backend, description):
    logits = logits_of(load(backend, description), 1, 0, random_tokens(description, 150))
    # AVX-512 rounds the inputs of every matrix to bfloat16.
    assert (logits - expected_logits(description)).abs().max() < (0.15 if backend.isa == "avx512" else 1e-4)


@pytest.mark.parametrize("threads", [1, 3])
def test_chunks_and_threads_change_no_bit(backend, description, threads):
    sizes = [1, 1, 2, 3, 64, 65, 1, 129, 0, 7]
    tokens, model = (
        random_tokens(description, sum(sizes)),
        load(CpuBackend(threads, backend.isa), description),
    )
    logits_of(model, 2, 0, tokens[-9:])  # The slot's last owner leaves a state behind.
    chunks = [logits_of(model, 2, sum(sizes[:i]), chunk) for i, chunk in enumerate(tokens.split(sizes))]
    assert torch.equal(torch.cat(chunks), logits_of(load(backend, description), 1, 0, tokens))


def test_any_mix_of_trees_commits_chunks_and_copies_has_the_bits_of_plain_decoding(backend, description):
    """A plain round often comes straight after an accepted draft here, as does a copy of the state."""
    rng, model, plain = random.Random(0), load(backend, description), load(backend, description)
    texts = {slot: torch.zeros(0, dtype=torch.int64) for slot in (1, 2, 4)}
    for step in range(30):
        parts = []
        for slot in rng.sample(sorted(texts), rng.randint(1, 3)):
            parents = random_tree(rng) if rng.random() < 0.6 else None
            tokens = random_tokens(
                description, len(parents) if parents else rng.choice([1, 1, 5]), step + slot
            )
            parts.append(Part(slot, len(texts[slot]), tokens, parents))
        results, covered = forward(model, *parts)
        assert covered == tuple(part.start for part in parts)

        for part, logits in zip(parts, results, strict=True):
            parents = part.parents or range(-1, len(part.tokens) - 1)
            for leaf in set(range(len(parents))) - set(parents):
                path = path_to(parents, leaf)
                expected = logits_of(plain, 1, 0, torch.cat([texts[part.slot], part.tokens[path]]))
                assert torch.equal(logits[path], expected[part.start :])
            path = path_to(parents, rng.randrange(-1, len(parents)) if part.parents else len(parents) - 1)
            if part.parents:
                commit(model, part.slot, path)
            texts[part.slot] = torch.cat([texts[part.slot], part.tokens[path]])

        if rng.random() < 0.3:
            source, destination = rng.choices(sorted(texts), k=2), rng.sample(sorted(texts), 2)
            model.copy_states(source, destination)
            texts |= {new: texts[old] for old, new in zip(source, destination, strict=True)}


@pytest.mark.parametrize("start", [0, 70])
def test_a_tree_may_grow_by_levels(backend, description, start):
    parents, ends = [-1, 0, 0, 0, 1, 2, 2, 4, 6, 8, 9], [0, 1, 4, 7, 9, 10, 11]
    prompt, nodes = random_tokens(description, start), random_tokens(description, len(parents), seed=1)
    model = load(backend, description)
    logits_of(model, 1, 0, prompt)
    levels = [logits_of(model, 1, start, nodes[a:b], parents[:b]) for a, b in itertools.pairwise(ends)]
    assert torch.equal(torch.cat(levels), logits_of(model, 1, start, nodes, parents))


def test_a_slot_reports_its_own_length(backend):
    model, tokens = load(backend, MODELS["odd"]), random_tokens(MODELS["odd"], 4)
    logits_of(model, 1, 0, tokens)
    logits_of(model, 1, 4, tokens, [-1, 0, 1, 2])
    commit(model, 1, [0, 1])
    assert forward(model, Part(1, 8, tokens), Part(2, 3, tokens))[1] == (6, 0)


def test_a_forward_that_fails_halfway_leaves_a_state_that_covers_nothing(backend):
    description, tokens = MODELS["odd"], random_tokens(MODELS["odd"], 3)
    expert = op.Expert(Weight("g", (4, HIDDEN)), Weight("u", (4, HIDDEN)), Weight("d", (HIDDEN, 4)))
    operations = list(description.operations)
    operations.insert(10, op.Mixture(Weight("router", (2, HIDDEN)), (expert,), 1, True))
    model = load(backend, attrs.evolve(description, operations=tuple(operations)))
    model._exchange, model._dispatch = True, lambda *_: torch.zeros(3, 1, HIDDEN).numpy()
    logits_of(model, 1, 0, tokens)
    working, model._dispatch = model._dispatch, lambda *_: 1 / 0
    with pytest.raises(ZeroDivisionError):
        logits_of(model, 1, 3, tokens, [-1, 0, 1])
    model._dispatch = working
    assert forward(model, Part(1, 3, tokens))[1] == (0,)


@pytest.mark.usefixtures("isa")
def test_quantizing_spares_the_small_matrices_that_open_gates():
    from executor.backends.cpu.loading import float_formats

    description = Checkpoint.random(SIZES | FAMILIES["qwen3_5_moe"]).description
    formats = float_formats(description, "int4")
    spared = {weight.name.split(".")[-2] for weight, held_as in formats.items() if held_as.bits == 16}
    assert spared == {"in_proj_a", "in_proj_b", "gate", "shared_expert_gate"}


def plan(model, **changes):
    batch = Batch(Phase.VERIFY, (2, 1), (6, 1), ((), ()), (4, 0), state_slots=(1, 2), frozen_at=(4, None))
    model.plan(attrs.evolve(batch, **changes))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: plan(model, state_slots=()), "a state slot for every request"),
        (lambda model: plan(model, frozen_at=(4,)), "a state slot for every request"),
        (lambda model: plan(model, state_slots=(1, SLOTS)), "state slot 5 is outside"),
        (lambda model: plan(model, state_slots=(1, 1)), "cannot share a state slot"),
        (lambda model: plan(model, frozen_at=(5, None)), "frozen length 5"),
        (lambda model: plan(model, frozen_at=(-1, None)), "frozen length -1"),
        (lambda model: plan(model, kv_lens=(19, 1)), "kept columns 15"),
        (lambda model: commit(model, SLOTS, [0]), "state slot 5 is outside"),
        (lambda model: commit(model, 1, [0, KEPT]), "kept column 14"),
        (lambda model: model.commit([1], torch.tensor([[0]]), torch.tensor([2])), "path length 2"),
        (lambda model: model.commit([1, 2], torch.tensor([[0]]), torch.tensor([1, 1])), "for each slot"),
        (lambda model: model.commit([1, 2], torch.tensor([[0], [-1]]), torch.tensor([1, 1])), "column -1"),
        (lambda model: model.copy_states([2, SLOTS], [1, 3]), "source slot 5"),
        (lambda model: model.copy_states([2, 2], [1, -1]), "destination slot -1"),
        (lambda model: model.copy_states([2, 3], [1]), "one destination"),
        (lambda model: model.allocate(1, 1, 8, state_slots=2**62), "address space"),
    ],
)
def test_bad_arguments_are_refused_and_spoil_no_state(backend, call, message):
    model, tokens = load(backend, MODELS["odd"]), random_tokens(MODELS["odd"], 5)
    logits_of(model, 1, 0, tokens[:4])
    with pytest.raises(ValueError, match=message):
        call(model)
    assert torch.equal(logits_of(model, 1, 4, tokens[4:]), logits_of(model, 3, 0, tokens)[4:])


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (3, {"width": 500}, "columns on both sides"),
        (3, {"buffer": 64}, "buffer 64 is outside"),
        (4, {"weight": Weight("taps", (279, 4))}, "channels must lie within x"),
        (5, {"key_dim": 12}, "queries, keys, values, b and a"),
        (5, {"key_heads": 4}, "multiple of key heads"),
        (5, {"log_rates": Weight("rates", (5,))}, "needs a rate"),
        (6, {"runs": ((7, None),)}, "heads must lie within x"),
        (7, {"buffer": 2}, "read before it is filled"),
        (7, {"buffer": op.RESIDUAL}, "as wide as x"),
    ],
)
def test_operations_that_do_not_fit_together(backend, index, change, message):
    operations = list(MODELS["odd"].operations)
    operations[index] = attrs.evolve(operations[index], **change)
    with pytest.raises(ValueError, match=message):
        load(backend, attrs.evolve(MODELS["odd"], operations=tuple(operations)))
