import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from executor import Checkpoint, Drafter, Drafts, SamplingParams
from executor.runner import trees
from phases import Chain, DrafterCapabilities, DynamicTree, Phase
from phases.check.trace import TraceWriter, check_trace
from phases.host import shapes
from tests.executor.tiny import CONFIG, PROMPTS, STRANGER, TARGET, TREE, tiny_engine, tokens

PARAMS = SamplingParams(max_tokens=12)


@pytest.fixture(scope="module")
def plain():
    return tokens(tiny_engine().generate(PROMPTS, PARAMS))


class Scripted(Drafter):
    def __init__(self, propose, **capabilities):
        self.propose, self.capabilities = propose, DrafterCapabilities(**capabilities)


@pytest.mark.parametrize("overlap", [False, True])
def test_every_node_is_the_ranked_choice_of_a_fresh_drafter(overlap):
    """Equal output cannot show a drafter that has lost track of the text. This can."""
    engine = tiny_engine(draft=TARGET, shape=TREE, overlap=overlap, chunk_tokens=5, kv_tokens=52)
    steps = []
    engine.loop.observers.append(steps.append)
    engine.generate(PROMPTS, PARAMS)
    contexts, ranks, proposed = [], [], []
    for step in (step for step in steps if step.row.target == Phase.DRAFT):
        for entry, row in zip(step.plan.entries, step.outcome.proposal.handle.tokens.tolist(), strict=True):
            for node in range(entry.rows):
                contexts.append([*entry.tokens, *(row[n] for n in shapes.lineage(TREE.parents, node)[:-1])])
                ranks.append(TREE.paths[node][-1])
                proposed.append(row[node])
    fresh = tiny_engine().generate(contexts, SamplingParams(max_tokens=1, logprobs=3))
    assert len(proposed) > 40
    assert proposed == [result.logprobs[0].top[rank][0] for result, rank in zip(fresh, ranks, strict=True)]


@pytest.mark.parametrize("vocab_size", [50, 64])
def test_a_drafter_may_have_a_vocabulary_padded_to_another_size(plain, vocab_size, caplog):
    results = tiny_engine(draft=Checkpoint.random(CONFIG | {"vocab_size": vocab_size})).generate(
        PROMPTS, PARAMS
    )
    assert tokens(results) == plain
    assert all(result.stats.drafted for result in results)
    assert not caplog.messages


def test_a_request_past_the_drafters_context_goes_on_without_it(plain):
    short = Checkpoint.random(CONFIG | {"max_position_embeddings": 14})
    results = tiny_engine(draft=short, overlap=True).generate(PROMPTS, PARAMS)
    assert tokens(results) == plain
    assert [bool(result.stats.drafted) for result in results] == [True, True, False]


@pytest.mark.parametrize(
    ("propose", "message"),
    [
        (lambda plan: None, "must return Drafts, not NoneType"),
        (lambda plan: Drafts([[1]]), "a draft for each of 3"),
        (lambda plan: Drafts([[61]] * 3), "from 0 to 60, not 61"),
        (lambda plan: Drafts([[1.5]] * 3), "not 1.5"),
        (lambda plan: Drafts([[1, 2]] * 3, [[-1, 1]] * 3), "parents[1]"),
        (lambda plan: Drafts([[1, 2]] * 3, [[-1]] * 3), "parents has 1 values for 2 nodes"),
        (lambda plan: Drafts(torch.zeros(3, 1)), "must be int64 (3, 7)"),
        (lambda plan: 1 / 0, "ZeroDivisionError"),
    ],
)
@pytest.mark.drafter_fails
def test_nonsense_costs_only_the_speculation(plain, caplog, propose, message):
    results = tiny_engine(draft=Scripted(propose, supports_trees=True), shape=TREE).generate(PROMPTS, PARAMS)
    assert tokens(results) == plain
    (line,) = caplog.messages
    assert message in line


def test_wild_tensors_and_overlong_lists_are_only_wrong_guesses(plain, caplog):
    generator = torch.Generator().manual_seed(0)

    def wild(plan):
        return Drafts(*torch.randint(-9, 99, (2, plan.batch, plan.budget), generator=generator))

    for propose in (wild, lambda plan: Drafts([[3] * 500] * plan.batch)):
        engine = tiny_engine(draft=Scripted(propose, supports_trees=True), shape=TREE)
        assert tokens(engine.generate(PROMPTS, PARAMS)) == plain
    assert not caplog.messages


def test_state_is_released_with_the_request():
    for draft, state in ((STRANGER, "_roots"), ("lookup", "_texts")):
        engine = tiny_engine(draft=draft, kv_tokens=40, overlap=True)
        engine.generate(PROMPTS, PARAMS)
        drafter = engine.loop.executor._drafter
        (member,) = getattr(drafter, "_members", [drafter])
        assert getattr(member, state) == getattr(drafter, "_guesses", {}) == {}


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.data(), st.integers(1, 8))
def test_the_device_accepts_what_the_host_would(data, nodes):
    parents = [data.draw(st.integers(-1, node - 1)) for node in range(nodes)]
    drafts = data.draw(st.lists(st.integers(0, 1), min_size=nodes, max_size=nodes))
    picks = data.draw(st.lists(st.integers(0, 1), min_size=nodes + 1, max_size=nodes + 1))
    above = trees.parent_cells(torch.tensor([parents]))
    mask = trees.ancestry(above, nodes)
    lengths, paths = trees.accepted_paths(
        torch.tensor([[9, *drafts]]), torch.tensor([picks]), above, mask, nodes
    )
    assert mask[0].tolist() == list(map(list, shapes.tree_mask(parents)))
    path = paths[0, 1 : 1 + lengths[0]] - 1
    assert tuple(path.tolist()) == shapes.accepted_path(parents, drafts, picks)


def test_a_drafter_that_cannot_release_harms_no_request(plain, caplog):
    drafter = Scripted(lambda plan: Drafts([[3]] * plan.batch))
    drafter.release = lambda request: 1 / 0
    assert tokens(tiny_engine(draft=drafter, shape=Chain(2)).generate(PROMPTS, PARAMS)) == plain
    assert "failed to release" in caplog.text


def test_a_trace_holds_the_tree_that_was_really_drafted(tmp_path):
    drafter = Scripted(lambda plan: Drafts([[3, 4, 5]], [[-1, -1, 1]]), supports_trees=True)
    engine = tiny_engine(draft=drafter, shape=DynamicTree(3, 2, 5))
    with (tmp_path / "run.jsonl").open("w") as file:
        TraceWriter(file).attach(engine.loop)
        engine.generate(PROMPTS[:1], SamplingParams(max_tokens=12, temperature=0.8))
    header, *steps = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    assert "parents" not in header
    assert next(step["trees"] for step in steps if step["phase"] == "VERIFY") == [[-1, -1, 1]]
    assert check_trace(tmp_path / "run.jsonl").ok
