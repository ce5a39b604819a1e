import math

import attrs
import pytest

from executor import Drafter, Drafts, SamplingParams
from executor.sampling.sampler import RIVALS
from phases import Chain, DynamicTree, InvalidInputError, Order, Phase
from phases.host import shapes
from phases.planner import Prices
from tests.executor.test_conformance import GREEDY, SAMPLED, alone, assert_same_output
from tests.executor.tiny import PROMPTS, STRANGER, TARGET, TREE, every_backend, tiny_engine, tokens

DYNAMIC = DynamicTree(depth=4, top_k=3, nodes=9)


@every_backend
@pytest.mark.parametrize("params", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize(
    "options",
    [
        {"draft": TARGET, "shape": DYNAMIC, "kv_tokens": 48},
        {"draft": STRANGER, "shape": None},
        {"draft": [TARGET, "lookup"], "shape": DYNAMIC},
        {"draft": ["lookup", STRANGER], "shape": Chain(3), "draft_len_schedule": {2: 3, 3: 1}},
    ],
    ids=["dynamic", "planner", "list", "schedule"],
)
@pytest.mark.slow
def test_output_never_changes(backend, params, options, caplog):
    assert_same_output(
        backend, tiny_engine(backend, **options).generate(PROMPTS, params), alone(backend, params)
    )
    assert not caplog.messages


def expected_tree(engine, context, shape):
    """The definition, over a fresh model's probabilities: (path, log-probability), likeliest first."""
    frontier, scored = [((), 0.0)], []
    for _ in range(shape.max_draft_len):
        results = engine.generate(
            [[*context, *path] for path, _ in frontier], SamplingParams(max_tokens=1, logprobs=RIVALS)
        )
        children = []
        for (path, score), result in zip(frontier, results, strict=True):
            top = result.logprobs[0].top
            total = math.log(sum(math.exp(logprob) for _, logprob in top))
            children += [((*path, token), score + logprob - total) for token, logprob in top[: shape.top_k]]
        children.sort(key=lambda child: -child[1])
        scored, frontier = scored + children, children[: shape.top_k]
    return sorted(scored, key=lambda child: -child[1])


def proposed_paths(proposal, request):
    handle = proposal.handle
    row = list(proposal.counts).index(request)
    drafts, parents = handle.tokens[row].tolist(), handle.parents[row].tolist()
    return [
        tuple(drafts[n] for n in shapes.lineage(parents, node)) for node in range(proposal.counts[request])
    ]


def test_a_dynamic_tree_keeps_the_likeliest_paths():
    engine, fresh, steps = tiny_engine(draft=TARGET, shape=DYNAMIC), tiny_engine(), []
    engine.loop.observers.append(steps.append)
    engine.generate(PROMPTS, SamplingParams(max_tokens=18))
    checked = 0
    for step in (step for step in steps if step.row.target == Phase.DRAFT):
        for entry in (entry for entry in step.plan.entries if entry.rows >= DYNAMIC.max_draft_len):
            best = expected_tree(fresh, entry.tokens[:], DYNAMIC)[: entry.rows]
            assert proposed_paths(step.outcome.proposal, entry.request) == [path for path, _ in best]
            checked += 1
    assert checked > 10


def test_prices_cut_a_draft_where_its_confidence_stops_paying():
    def draft(row_price, level_price):
        engine = tiny_engine(draft=TARGET, shape=DYNAMIC)
        draft_with, seen = engine.loop.executor.draft, []

        def priced(plan):
            prices = Prices(tuple(row_price * count for count in range(1, 10)), level_price)
            seen.append((plan, draft_with(attrs.evolve(plan, orders=(Order(9, 4, prices, scratch=9),)))))
            return seen[-1][1]

        engine.loop.executor.draft = priced
        engine.submit(PROMPTS[0])
        while not seen:
            engine.step()
        ((plan, outcome),) = seen
        return plan.entries[0], outcome.proposal, len(outcome.report.forwards)

    entry, proposal, forwards = draft(0.07, -1.0)
    worth_it = [
        (p, math.exp(s))
        for p, s in expected_tree(tiny_engine(), entry.tokens[:], DYNAMIC)
        if math.exp(s) > 0.07
    ]
    assert 1 < len(worth_it) < 9
    assert (proposed_paths(proposal, 0), forwards) == ([path for path, _ in worth_it], 3)
    assert proposal.expected[0] == pytest.approx(sum(chance for _, chance in worth_it), rel=1e-3)
    _, proposal, forwards = draft(5.0, 5.0)
    assert (proposal.counts[0], forwards) == (1, 0)


class Oracle(Drafter):
    """Right for one prompt, and wrong for the others."""

    name = "oracle"

    def __init__(self, answer):
        self.text = PROMPTS[0] + answer

    def propose(self, plan):
        knows = [entry.tokens[:] == self.text[: entry.start] for entry in plan.entries]
        pairs = zip(plan.entries, knows, strict=True)
        return Drafts([self.text[entry.start :] if known else [60] * 9 for entry, known in pairs])


@pytest.mark.parametrize("shape", [Chain(5), TREE, DYNAMIC])
def test_a_list_gives_each_request_the_drafter_that_suits_it(shape):
    params = SamplingParams(max_tokens=50)
    plain = tokens(tiny_engine().generate(PROMPTS[:2], params))
    results = tiny_engine(draft=[STRANGER, Oracle(plain[0])], shape=shape).generate(PROMPTS[:2], params)
    assert tokens(results) == plain
    known, unknown = (result.stats for result in results)
    assert known.by_drafter["oracle"].accepted == known.by_drafter["oracle"].drafted > 20
    assert unknown.by_drafter.keys() == {"model"}
    assert (
        sum(own.accepted for own in known.by_drafter.values())
        == sum(known.accepted_by_depth)
        == known.accepted
    )


@pytest.mark.parametrize("draft", [[], [TARGET, STRANGER]])
def test_a_list_has_at_most_one_drafter_with_state(draft):
    with pytest.raises(InvalidInputError, match="at most one of them may keep state"):
        tiny_engine(draft=draft)


def test_another_shape_for_a_while():
    engine = tiny_engine(draft=TARGET, shape=Chain(2))
    with engine.with_shape(Chain(4)):
        assert len(engine.generate([[1]], GREEDY)[0].stats.accepted_by_depth) == 4
    assert len(engine.generate([[1]], GREEDY)[0].stats.accepted_by_depth) == 2
