"""One model with every operation, driven by hand as the engine drives it.

Whatever chunks, trees, commits, copies and freed pages lead up to a row, its logits must be those of the
reference back end on the row's own tokens in one plain forward. That forward is held against transformers
by the tests of the families.
"""

import contextlib
import functools
import itertools

import attrs
import pytest
import torch

from executor.backends.batch import Batch, pool_slots
from executor.backends.cuda import convolution, delta_kernels, delta_rule, spans, states
from executor.backends.cuda.caches import Caches
from executor.backends.cuda.graph_runner import GraphRunner
from executor.backends.reference import ReferenceBackend
from executor.backends.reference.recurrence import States
from executor.models import operations as op
from executor.models.description import Description
from executor.models.random import RandomWeights
from executor.models.weights import Weight
from phases import AttentionSettings, Phase
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.tiny import BACKENDS, TREE

HIDDEN, VOCAB, WINDOW, PAGE, CONTEXT, EPS = 64, 64, 6, 4, 96, 1e-6
POISON = VOCAB - 1  # This token's embedding is NaN.
PAGES = CONTEXT // PAGE
TOLERANCE = {"reference": 1e-4, "cpu": 0.01, "cuda": 0.05}
CUDA = {
    "cuda-graphs": stand_in_backend,
    "cuda-eager": functools.partial(stand_in_backend, graphs=False, capability=(8, 0)),
}


@functools.cache
def description():
    names = map(str, itertools.count())

    def weight(*shape):
        return Weight(next(names), shape)

    def linear(inputs, *outputs):
        return op.Linear(tuple(weight(size, inputs) for size in outputs))

    def norm():
        return op.AddNorm(weight(HIDDEN), EPS, starts_layer=True)

    def delta_net(state, keys, values, key_dim, value_dim, tiled):
        slow = Weight(f"slow {state}", (values,))
        rule = op.DeltaRule(state + 1, keys, values, key_dim, value_dim, slow, weight(values), tiled)
        convolved, width = sum(rule.input_sizes[:3]), values * value_dim
        return [
            *(norm(), linear(HIDDEN, convolved, 2 * values, width), op.Split(1, width)),
            *(op.Convolve(state, weight(convolved, 4), op.Activation.SILU), rule),
            op.HeadNorm(value_dim, ((values, weight(value_dim)),), EPS),
            *(op.Multiply(1, op.Activation.SILU), linear(width, HIDDEN)),
        ]

    def mixture(gate, biased, **more):
        def expert():
            biases = (weight(32), weight(32), weight(HIDDEN)) if biased else ()
            return op.Expert(weight(32, HIDDEN), weight(32, HIDDEN), weight(HIDDEN, 32), biases)

        # Every row takes every expert, so that rounding cannot change the routing.
        return op.Mixture(weight(3, HIDDEN), (expert(), expert(), expert()), 3, True, gate=gate, **more)

    partial = op.Rope(tuple(0.7**index for index in range(8)), factor=1.2)
    sliding = op.Attend(0, AttentionSettings(0.125, WINDOW), 2, 1, 64, partial, sinks=weight(2))
    wide = op.Attend(1, AttentionSettings(0.06), 1, 1, 128, op.Rope((1.0, 0.3) + (0.0,) * 62))
    operations = [
        *(op.Embed(weight(VOCAB, 96)), op.Scale(8.0), op.Save(2)),
        *(op.Embed(Weight("table", (VOCAB, HIDDEN))), op.Scale(16.0)),
        # FlashInfer's kernels take only the first of these. The other two have their states in one stack.
        *delta_net(0, 1, 2, 128, 128, tiled=False),
        *delta_net(2, 2, 4, 16, 32, tiled=True),
        *delta_net(4, 2, 4, 16, 32, tiled=True),
        *(norm(), linear(HIDDEN, 128, 128, 64), op.Save(1)),
        *(op.Restore(1, (range(128, 320), range(256, 320), range(128))), op.Split(1, 128)),
        *(op.HeadNorm(64, ((2, weight(64)), (1, weight(64)), (1, None)), EPS), sliding),
        *(op.Multiply(1, op.Activation.SIGMOID), linear(128, HIDDEN)),
        *(norm(), linear(HIDDEN, 128), attrs.evolve(sliding, sinks=None, writes=False), linear(128, HIDDEN)),
        *(norm(), linear(HIDDEN, 128, 128, 128), wide, linear(128, HIDDEN), op.ScaleStream(weight(1))),
        *(norm(), op.Convolve(6, weight(HIDDEN, 1, 3)), op.Save(1), op.Restore(2, (range(32, 96),))),
        op.Multiply(1, op.Activation.GELU),
        *(norm(), op.Save(1), linear(HIDDEN, 1), op.Save(2), op.Restore(1)),
        mixture(op.ClampedGate(1.702, 1.5), True, router_bias=weight(3)),
        *(op.Multiply(2, op.Activation.SIGMOID), op.Save(2), op.Restore(1)),
        *(mixture(op.GeluGate(), False, router_input=op.RESIDUAL, expert_scales=weight(3)), op.Add(2)),
        *(op.AddNorm(weight(HIDDEN), EPS), op.KeepLogitRows(), linear(HIDDEN, VOCAB)),
    ]
    return Description(tuple(operations), VOCAB, CONTEXT)


class Weights:
    def read(self, weight):
        values = RandomWeights().read(weight)
        if weight.name == "table":
            values[POISON] = torch.nan
        # A state must remember many tokens, or its mistakes would fade before they showed.
        return values - 4 if weight.name.startswith("slow") else values


@functools.cache
def oracle():
    model = ReferenceBackend().load(description(), Weights())
    model.allocate(1, CONTEXT, CONTEXT, state_slots=2)
    return model


@functools.cache
def plain(tokens, positions=None):
    count = (len(tokens),)
    batch = Batch(Phase.EXTEND, count, count, ((0,),), state_slots=(1,), positions=positions)
    with torch.inference_mode():
        oracle().plan(batch)
        return oracle().run(batch, torch.tensor(tokens))[0]


class Driver:
    """Request r has state slot r + 1. Its windows' pages lie in another order than its main ones."""

    def __init__(self, backend):
        self.model, self.tolerance = backend.load(description(), Weights()), TOLERANCE[backend.name]
        self.model.allocate(
            1 + 3 * PAGES, PAGE, CONTEXT, window_pages={WINDOW: 2 + 3 * PAGES}, state_slots=5, kept_columns=8
        )
        self.tokens = [(), (), ()]

    def table(self, request, window=None):
        pages = range(1 + request * PAGES, 1 + (request + 1) * PAGES)
        if window is None:
            return tuple(pages)
        freed = max(0, len(self.tokens[request]) + 1 - window) // PAGE
        return (0,) * freed + tuple(2 + 3 * PAGES - page for page in pages[freed:])

    def forward(self, phase, rows, earlier=0, mask=None, **more):
        """`rows` has each request's tokens, which follow its committed ones and `earlier` drafts."""
        starts = tuple(len(self.tokens[request]) for request in rows)
        batch = Batch(
            phase,
            tuple(map(len, rows.values())),
            tuple(start + earlier + len(own) for start, own in zip(starts, rows.values(), strict=True)),
            tuple(map(self.table, rows)),
            tree_starts=None if mask is None else starts,
            window_pages={WINDOW: tuple(self.table(request, WINDOW) for request in rows)},
            state_slots=tuple(request + 1 for request in rows),
            frozen_at=starts if phase in (Phase.VERIFY, Phase.DRAFT) else (),
            **more,
        )
        self.model.plan(batch)
        logits, forward = self.model.run(batch, torch.tensor([*itertools.chain(*rows.values())]), mask)
        assert forward.state_lens == starts, "wrong state lengths"
        assert forward.planned == forward.ran
        return dict(zip(rows, logits.split(batch.rows), strict=True))

    def check(self, logits, expected):
        errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < self.tolerance, "wrong logits"

    def advance(self, phase, rows):
        for request, logits in self.forward(phase, rows).items():
            self.tokens[request] += rows[request]
            if POISON not in self.tokens[request]:
                self.check(logits, plain(self.tokens[request])[-len(logits) :])

    def branch(self, phase, trees, earlier=0, masked=True, **more):
        """A tree lists each node's tokens from the root on. The first `earlier` nodes have run before."""
        width = max(map(len, trees.values()))
        seen = [
            [node[: len(other)] == other for other in tree] + [False] * (width - len(tree))
            for tree in trees.values()
            for node in tree[earlier:]
        ]
        rows = {request: [node[-1] for node in tree[earlier:]] for request, tree in trees.items()}
        for request, logits in self.forward(
            phase, rows, earlier, torch.tensor(seen) if masked else None, **more
        ).items():
            for row, node in zip(logits, trees[request][earlier:], strict=True):
                if POISON not in self.tokens[request]:
                    self.check(row, plain(self.tokens[request] + node)[-1])

    def commit(self, trees, leaves):
        paths = [[trees[r].index(leaf[:n]) for n in range(1, 1 + len(leaf))] for r, leaf in leaves.items()]
        padded = torch.tensor([path + [1] * (4 - len(path)) for path in paths])
        self.model.commit([request + 1 for request in leaves], padded, torch.tensor([*map(len, paths)]))
        for (request, leaf), path in zip(leaves.items(), paths, strict=True):
            start = len(self.tokens[request])
            for window in (None, WINDOW):
                slots = torch.tensor(pool_slots(self.table(request, window), PAGE, start, start + 8))
                self.model.move(slots[path], slots[: len(path)], window)
            self.tokens[request] += leaf


@contextlib.contextmanager
def driving(name):
    """On `cuda` with graphs, the scenario runs once to capture them, as a warm-up would."""
    backend = (BACKENDS | CUDA)[name]()
    with backend.in_use():
        driver = Driver(backend)
        if name == "cuda-graphs":
            with backend.warming_up(TREE, 4):
                driver.check = lambda *_: None
                scenario(driver)
                del driver.check
        yield driver, backend


def scenario(driver):
    driver.tokens = [(), (), ()]
    long = tuple(index * 7 % 61 for index in range(70))  # This is more than one chunk of the delta rule.
    driver.advance(Phase.EXTEND, {0: long[:2], 1: (5,), 2: (POISON,) * 9})
    driver.advance(Phase.EXTEND, {1: long[20:31], 0: long[2:]})
    # The third request leaves NaN in its kept columns. Its filler rows could put NaN in the reserved page.
    driver.model.move(torch.full((PAGE,), driver.table(2, WINDOW)[1] * PAGE), torch.arange(PAGE), WINDOW)
    chains = {2: [(1,) * n for n in range(1, 8)], 0: [(3,), (3, 4)], 1: [(9,), (9, 8), (9, 8, 7)]}
    driver.branch(Phase.VERIFY, chains, masked=False)
    driver.commit(chains, {0: (3, 4), 1: (9, 8), 2: ()})
    driver.tokens[2] = ()
    driver.advance(Phase.DRAFT_EXTEND, {2: long[40:44], 0: (11,), 1: (12, 13)})
    tree = [(1,), (1, 2), (1, 3), (1, 2, 4), (1, 3, 5), (1, 3, 5, 6)]
    trees = {0: tree, 2: tree[:3], 1: tree[:1]}
    driver.branch(Phase.VERIFY, trees)
    driver.commit(trees, {0: tree[5], 2: tree[2], 1: tree[0]})
    driver.advance(Phase.DECODE, {0: (20,), 1: (21,), 2: (22,)})  # A plain round follows an accepted draft.
    # A drafter's second level sees the columns that its first one kept.
    levels = [(1,), (2,), (2, 3), (1, 4), (2, 5)]
    driver.branch(Phase.DRAFT, {0: levels[:2], 1: levels[:2]})
    driver.branch(Phase.DRAFT, {0: levels, 1: levels[:4]}, earlier=2, level=1)
    saved = driver.tokens[1]
    driver.model.copy_states([2], [4])
    driver.advance(Phase.DECODE, {1: (30,), 0: (31,), 2: (32,)})
    driver.model.copy_states([4, 2], [2, 4])
    driver.tokens[1] = saved
    driver.advance(Phase.DECODE, {1: (33,), 0: (34,), 2: (35,)})


every_way = pytest.mark.parametrize("name", ["reference", "cpu", *CUDA])


@every_way
@pytest.mark.slow
def test_each_row_has_the_logits_of_its_own_tokens(name):
    with driving(name) as (driver, backend):
        scenario(driver)
    if name == "cuda-graphs":
        assert backend.eager.keys() == {Phase.EXTEND}


@every_way
def test_rope_positions_can_differ_from_what_a_row_sees(name):
    backend, tokens, positions = (BACKENDS | CUDA)[name](), (1, 2, 3, 4), (40, 40, 7, 90)
    with backend.in_use():
        driver = Driver(backend)
        chain = torch.ones(4, 4, dtype=torch.bool).tril() if name == "cuda-graphs" else None
        logits = driver.forward(Phase.VERIFY, {0: tokens}, mask=chain, positions=positions)[0]
    driver.check(logits, plain(tokens, positions))
    with pytest.raises(AssertionError, match="wrong logits"):
        driver.check(logits, plain(tokens))


def test_a_state_slot_takes_the_bytes_that_the_description_says():
    model = stand_in_backend().load(description(), Weights())
    model.allocate(2, PAGE, CONTEXT, state_slots=3, kept_columns=5)
    held = sum(stack.states.nbytes + stack.kept.nbytes for stack in model._layers.states._stacks)
    assert held == 3 * description().state_slot_bytes(5)


@pytest.mark.parametrize(
    ("name", "function", "right", "wrong"),
    [
        ("reference", States.commit, "kept[slot, path]", "kept[slot, : len(path)]"),
        ("cuda-eager", states.States.empty, "if slots:", "if False:"),
        ("cuda-eager", states.States._keep, ".where(branches.ancestors.any(2, keepdim=True), 0)", ""),
        ("cuda-eager", states.States._count_commits, "wait()", "pass"),
        ("cuda-eager", states.States.commit, "lengths.repeat(", "lengths.repeat_interleave("),
        ("cuda-eager", spans.branches_of, "if visible is not None:", "if False:"),
        ("cuda-eager", convolution.advance, "spans.counts, past", "spans.counts - 1, past"),
        ("cuda-eager", delta_rule.advance, "last_decay * state", "state"),
        ("cuda-eager", delta_kernels.prefill, ".flatten(1).exp()", ".flatten(1) + 0"),
        ("cuda-eager", Caches.attend, "log_sums - sinks", "log_sums"),
        ("cuda-graphs", GraphRunner._readable, "(pages[freed],) * freed", "pages[:freed]"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.slow
def test_a_planted_mistake_is_caught(plant, name, function, right, wrong):
    plant(function, right, wrong)
    with pytest.raises(AssertionError, match=r"wrong (logits|state lengths)"), driving(name) as (driver, _):
        scenario(driver)
