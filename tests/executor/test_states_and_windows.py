"""Recurrent states and freed windows must change no bit of the output, and still save work and memory."""

import functools
import itertools
import random

import attrs
import pytest

from examples.disaggregated_prefill import DISAGGREGATED
from executor import Checkpoint, Drafter, Drafts, SamplingParams
from executor.backends import host
from executor.backends.cpu.model import CpuModel
from phases import Chain, DrafterCapabilities, DynamicTree, InvalidInputError, Phase
from phases.host.shapes import lineage
from tests.executor.models.families import FAMILIES, SIZES
from tests.executor.tiny import TARGET, TREE, tiny_engine, tokens

NEW_FAMILIES = [name for name in FAMILIES if name.startswith(("smollm3", "qwen3_5", "qwen3_next", "gemma3"))]
NEW_FAMILIES += [name for name in FAMILIES if name.startswith(("gemma4", "gpt_oss", "lfm2"))]
# At this temperature, any drafter that shares the noise is often right and often wrong.
HOT = SamplingParams(max_tokens=30, temperature=2.0, seed=3, logprobs=2)
ONE_TOKEN = attrs.evolve(HOT, max_tokens=1)
PAGE, MARGIN, INTERVAL = 4, 16, 64


def text(length, seed=0):
    return random.Random(seed).choices(range(61), k=length)


PROMPTS = [text(45, 1), text(2, 2), text(23, 3)]


@functools.cache
def model(family, seed=0, **changes):
    return Checkpoint.random(SIZES | FAMILIES[family] | {"max_position_embeddings": 512} | changes, seed=seed)


def bits(results):
    return list(zip(tokens(results), (result.logprobs for result in results), strict=True))


def cold(target, prompts, params=HOT):
    """Each prompt runs alone, in one chunk and one page, so no state is copied and no page is freed."""
    engine = tiny_engine(target=target, max_batch=1, page_size=512, chunk_tokens=512, prefix_cache=False)
    return bits(engine.generate(prompts, params))


def observed(engine):
    steps = []
    engine.observe(steps.append)
    return steps


def first_start(steps, phase):
    return next(step.plan.entries[0].start for step in steps if step.plan.phase == phase)


class Fitful(Drafter):
    """In turn, it gives a tree whose second branch is right, no draft, a wrong one and a right chain."""

    capabilities = DrafterCapabilities(supports_trees=True, supports_overlap=True)

    def __init__(self, prompts, outputs):
        self.texts = {
            prompt[0]: [*prompt, *out, 0, 0] for prompt, (out, _) in zip(prompts, outputs, strict=True)
        }
        self.turns = itertools.count()

    def propose(self, plan):
        turn, drafts = next(self.turns) % 4, []
        for entry in plan.entries:
            first, second = self.texts[entry.tokens[0]][entry.start : entry.start + 2]
            wrong = (first + 1) % 61
            drafts.append([[wrong, first, second, second], [], [wrong], [first, second]][turn])
        return Drafts(drafts, [[[-1, -1, 0, 1], [], [-1], [-1, 0]][turn]] * plan.batch)


@pytest.mark.parametrize("family", [*NEW_FAMILIES, "mistral"])
@pytest.mark.slow
def test_a_family_gives_the_same_bits_however_it_is_run(family):
    target = model(family)
    expected = cold(target, PROMPTS)

    tight = tiny_engine(target=target, draft=model(family, 1), shape=TREE, chunk_tokens=7, kv_tokens=96)
    results = tight.generate(PROMPTS, HOT)
    assert bits(results) == expected
    assert any(result.stats.preemptions for result in results)
    assert 0 < sum(r.stats.accepted for r in results) < sum(r.stats.drafted for r in results)

    roomy = tiny_engine(target=target, draft=Fitful(PROMPTS, expected), shape=TREE, overlap=True, mixed=False)
    assert bits(roomy.generate(PROMPTS, HOT)) == expected
    (again,) = roomy.generate(PROMPTS[:1], HOT)
    assert again.stats.cached_tokens >= 28
    assert bits([again]) == expected[:1]
    for engine in (tight, roomy):
        assert engine.loop.scheduler.ledger.partition_fault(shared=True) is None


@pytest.mark.parametrize(
    "options",
    [
        {"overlap": True, "page_size": 1},
        {"draft": TARGET, "chunk_tokens": 1},
        {"draft": [model("lfm2"), "lookup"], "shape": None, "max_slowdown": 1.0},
        {"draft": model("gemma3"), "shape": DynamicTree(depth=3, top_k=2, nodes=6), "overlap": True},
        {"table": DISAGGREGATED},
    ],
    ids=["overlapped decodes", "single rows", "planner", "dynamic tree", "own table"],
)
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.slow
def test_other_drafters_and_schedules_give_those_bits_too(family, options):
    engine = tiny_engine(target=model(family), **options)
    assert bits(engine.generate(PROMPTS, HOT)) == cold(model(family), PROMPTS)


@pytest.mark.parametrize(("family", "layer"), [("qwen3_5", "linear_attention"), ("lfm2", "conv")])
def test_a_model_needs_no_attention_at_all(family, layer):
    target = Checkpoint.random(SIZES | FAMILIES[family] | {"layer_types": [layer] * 3})
    engine = tiny_engine(target=target, draft=target, shape=TREE)
    assert bits(engine.generate(PROMPTS, HOT)) == cold(target, PROMPTS)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5", "lfm2"])
def test_a_plain_round_straight_after_an_accepted_draft_reads_the_committed_state(family, overlap):
    expected = cold(model(family), PROMPTS[:1])
    engine = tiny_engine(
        target=model(family), draft=Fitful(PROMPTS[:1], expected), shape=TREE, overlap=overlap
    )
    steps = observed(engine)
    assert bits(engine.generate(PROMPTS[:1], HOT)) == expected
    rounds = [(step.plan.phase, step.picks[0].path) for step in steps if step.picks]
    assert ((Phase.VERIFY, (1, 3)), (Phase.DECODE, ())) in itertools.pairwise(rounds)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
@pytest.mark.slow
def test_a_prompt_may_leave_a_cached_text_anywhere(family):
    """Neither the chunks nor the accepted drafts would end at a page's end by themselves."""
    target = model(family)
    engine = tiny_engine(target=target, draft=target, chunk_tokens=7)
    whole = PROMPTS[0] + tokens(engine.generate(PROMPTS[:1], HOT))[0]
    prompts = [[*whole[:length], 60] for length in (75, 66, 64, 63, 45, 29, 28, 27, 3)]
    results = [engine.generate([prompt], ONE_TOKEN)[0] for prompt in prompts]
    assert bits(results) == cold(target, prompts, ONE_TOKEN)
    assert [result.stats.cached_tokens >= 64 for result in results[:4]] == [True, True, True, False]
    assert [result.stats.cached_tokens >= 28 for result in results[4:]] == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        (model("qwen3_5_moe"), model("qwen3_5", 1)),
        (TARGET, model("lfm2")),
        (model("gpt_oss"), model("mistral", sliding_window=9)),
    ],
    ids=["both hybrid", "hybrid drafter", "other windows"],
)
@pytest.mark.slow
def test_the_proposals_are_those_of_a_fresh_drafter(target, drafter):
    """The drafter lags a whole prompt, is rejected, is preempted, and then resumes from the cache."""
    engine = tiny_engine(target=target, draft=drafter, shape=TREE, overlap=True, chunk_tokens=9, kv_tokens=88)
    # Among six tokens, a stranger's tree is often accepted.
    steps, params = observed(engine), SamplingParams(max_tokens=20, logit_bias=dict.fromkeys(range(6), 50.0))
    results = engine.generate(PROMPTS, params)
    assert any(result.stats.preemptions for result in results)
    assert any(result.stats.accepted for result in results)
    engine.generate([[*PROMPTS[0], 5]], params)
    before_hit = len(steps)
    engine.generate([[*PROMPTS[0], 6]], params)
    assert first_start(steps[before_hit:], Phase.DRAFT_EXTEND) >= 28

    contexts, proposed = [], []
    for step in (step for step in steps if step.row.target == Phase.DRAFT):
        for entry, row in zip(step.plan.entries, step.outcome.proposal.handle.tokens.tolist(), strict=True):
            # Node 0 reads the state alone. Node 6 follows a second child, over two frozen levels.
            for node in (node for node in (0, 6) if node < entry.rows):
                contexts.append([*entry.tokens, *(row[n] for n in lineage(TREE.parents, node)[:-1])])
                proposed.append([row[node]])
    assert len(proposed) > 50
    assert proposed == [own for own, _ in cold(drafter, contexts, attrs.evolve(params, max_tokens=1))]


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "mistral"])
@pytest.mark.slow
def test_a_second_turn_computes_only_its_new_tokens_and_a_bounded_stretch(family):
    """The reply is longer than a window's pool, and saves more states than there are slots for."""
    target, prompt, new = model(family), text(90), text(9, 4)
    engine = tiny_engine(target=target, draft=target, max_batch=1, chunk_tokens=16)
    steps = observed(engine)
    (reply,) = tokens(engine.generate([prompt], attrs.evolve(HOT, max_tokens=390)))
    keeping = [*prompt, *reply, *new]
    # The generation prompt opened the reasoning, so it is dropped as well.
    dropping = [*prompt[:-4], *reply[-20:], *new]
    for turn, shared, stretch in ((keeping, 480, INTERVAL), (dropping, 86, MARGIN + PAGE)):
        steps.clear()
        params = attrs.evolve(HOT, max_tokens=12)
        (result,) = engine.generate([turn], params)
        assert shared - stretch <= result.stats.cached_tokens == first_start(steps, Phase.EXTEND)
        assert shared - stretch <= first_start(steps, Phase.DRAFT_EXTEND)
        assert result.stats.accepted == result.stats.drafted > 0
        assert bits([result]) == cold(target, [turn], params)


def test_prompts_that_begin_alike_compute_their_beginning_at_most_twice():
    """The first passes the junction before it is known. The second saves a state there for the rest."""
    target, prompts = model("qwen3_5"), [text(80) + text(30, seed) for seed in range(1, 5)]
    results = tiny_engine(target=target, chunk_tokens=16).generate(prompts, ONE_TOKEN)
    assert [result.stats.cached_tokens for result in results] == [0, 0, 80, 80]
    assert bits(results) == cold(target, prompts, ONE_TOKEN)


def test_samples_of_one_prompt_wait_for_its_saved_state():
    results = tiny_engine(target=model("lfm2"), page_size=16).generate([text(48)] * 3, ONE_TOKEN)
    assert [result.stats.cached_tokens for result in results] == [0, 32, 32]


def test_a_preempted_request_recomputes_from_its_last_saved_state():
    target, params = model("qwen3_5"), attrs.evolve(HOT, max_tokens=80)
    engine = tiny_engine(target=target, kv_tokens=160)
    steps, prompts = observed(engine), [text(4, 1), text(4, 2)]
    results = engine.generate(prompts, params)
    assert [result.stats.preemptions for result in results] == [0, 1]
    assert first_start(steps[1:], Phase.EXTEND) == INTERVAL
    assert bits(results) == cold(target, prompts, params)


def test_a_shape_is_refused_if_the_slots_cannot_keep_its_rows():
    engine = tiny_engine(target=model("lfm2"), shape=Chain(2))
    with pytest.raises(InvalidInputError, match=r"needs 8 rows.*room for 3"), engine.with_shape(TREE):
        pass


def test_a_saved_state_goes_when_its_page_is_evicted():
    engine = tiny_engine(target=model("lfm2"), kv_tokens=48)
    states = engine.loop.scheduler.ledger.target.states
    engine.generate([text(40)], ONE_TOKEN)
    (first,) = states.cache.pages
    engine.generate([text(40, 1)], ONE_TOKEN)
    (second,) = states.cache.pages
    assert first != second


def test_a_forward_that_fails_after_advancing_a_state_is_not_repeated_and_saves_nothing(monkeypatch):
    target, run = model("qwen3_5"), CpuModel._run

    def failing(self, batch, *arguments):
        outputs = run(self, batch, *arguments)
        assert batch.kv_lens != (45,), "lost"
        return outputs

    engine = tiny_engine(target=target)
    with monkeypatch.context() as patch:
        patch.setattr(CpuModel, "_run", failing)
        assert "lost" in engine.generate(PROMPTS[:1], HOT)[0].error
    assert engine.loop.scheduler.ledger.target.states.use.cached == 0
    assert bits(engine.generate(PROMPTS[:1], HOT)) == cold(target, PROMPTS[:1])


@pytest.mark.parametrize("options", [{"overlap": True}, {"draft": model("mistral", sliding_window=9)}])
def test_a_request_holds_about_a_window_and_a_chunk_however_long_it_runs(options):
    engine = tiny_engine(target=model("gemma3"), chunk_tokens=8, max_batch=1, prefix_cache=False, **options)
    steps = observed(engine)
    engine.generate([text(300)], attrs.evolve(HOT, max_tokens=100))
    tables = [item for step in steps for entry in step.plan.entries for item in entry.window_pages.items()]
    assert max(len(table) for _, table in tables) == 400 // PAGE
    for window, table in tables:
        # The pool itself is no larger, as the pages' numbers show.
        assert PAGE * max(table) <= window + 8 + MARGIN + 3 * PAGE


def test_a_full_group_makes_requests_wait_or_be_preempted(monkeypatch):
    target, prompts = model("mistral"), [[first, 1] for first in range(4)]
    expected = cold(target, prompts)
    monkeypatch.setattr(host, "free_memory", lambda: 100_000)
    monkeypatch.setattr("executor.backends.base.Backend.check_fits", lambda *arguments: None)
    drafter = Fitful(prompts, expected)
    engine = tiny_engine(target=target, draft=drafter, shape=TREE, chunk_tokens=8, overlap=True)
    assert engine.loop.scheduler.config.window_requests == 2
    results = engine.generate(prompts, HOT)
    assert any(result.stats.preemptions for result in results)
    assert bits(results) == expected


@pytest.mark.parametrize(
    ("family", "changes"),
    [("gemma3", {"num_hidden_layers": 6, "sliding_window_pattern": 6}), ("mistral", {}), ("qwen3_5", {})],
)
def test_the_default_pools_hold_a_whole_context_within_their_budget(monkeypatch, family, changes):
    """A token takes 256 bytes in each layer with attention, so the windowed models need to free their KV."""
    budget, context, pools = 3 << 20, 60_000 if family == "mistral" else 3000, []
    monkeypatch.setattr(host, "free_memory", lambda: 2 * budget)
    monkeypatch.setattr(CpuModel, "_allocate", lambda self, sizes: pools.append(sizes))
    target = model(family, max_position_embeddings=context, **changes)
    config = tiny_engine(target=target, max_batch=None).loop.scheduler.config
    (sizes,), description = pools, target.description
    values = sum(count * (sizes.pages_for(w) - 1) for w, count in description.kv_values_by_window.items())
    states = max(0, sizes.state_slots - 1) * description.state_slot_bytes(sizes.kept_columns)
    assert budget / 2 < 2 * PAGE * values + states <= budget
    assert config.kv_tokens >= context
    assert (config.max_batch < 32) == (family == "qwen3_5")
