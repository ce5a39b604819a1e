import functools
import itertools
import json
import random
from pathlib import Path

import attrs
import pytest

from executor import SamplingParams
from executor.backends.base import Model
from executor.backends.cpu import CpuBackend
from executor.bench.best_tree import Ranks, best_tree, passes, ranks_of
from executor.bench.measure import Mode, Workload, measure
from executor.bench.recording import TargetCosts, Text, read_recording
from executor.bench.replay import ReplayEngine
from executor.bench.report import Report
from executor.bench.target_costs import measure_costs
from phases import Chain, DynamicTree, InvalidInputError, StaticTree
from tests.executor.heads import HEAD, TARGET
from tests.executor.tiny import PROMPTS, STRANGER, TREE, tiny_engine

KEPT = Path(__file__).with_name("recording-v1.json")  # `TARGET` wrote its texts. Its costs are made up.
# Random models agree only where the noise decides, and repeat themselves only where it does not.
OPTIONS = [
    {"max_tokens": 16, "temperature": 2.0, "seed": 3},
    {"max_tokens": 16, "temperature": 1.0, "seed": 4, "top_k": 30, "stop_token_ids": [11, 12, 13]},
    {"max_tokens": 16, "logit_bias": {8: 9.0, 9: 9.0}},
]
PARAMS = [SamplingParams(**options) for options in OPTIONS]


@functools.cache
def recorded():
    results = tiny_engine("cpu", TARGET).generate(PROMPTS, PARAMS)
    texts = [
        Text(task="a", prompt=p, output=r.token_ids, options={})
        for p, r in zip(PROMPTS, results, strict=True)
    ]
    return attrs.evolve(read_recording(KEPT), texts=texts)


def replaying(draft, recording=None, params=PARAMS, **options):
    options |= {"draft": draft, "draft_quantize": None, "backend": CpuBackend(threads=1)}
    return ReplayEngine(TARGET, recording or recorded(), params, **{"shape": Chain(3)} | options)


def counts(result):
    times = dict.fromkeys(["prefill_seconds", "decode_seconds", "drafter_prefill_seconds"], 0)
    return result.token_ids, result.finish_reason, attrs.evolve(result.stats, **times)


@pytest.mark.parametrize(
    "draft", ["lookup", STRANGER, HEAD, ["lookup", "self:0-5"]], ids=["lookup", "model", "head", "list"]
)
@pytest.mark.slow
def test_a_replay_gives_a_live_runs_counts_and_runs_the_target_only_for_features(draft, monkeypatch):
    live = tiny_engine("cpu", TARGET, draft=draft, max_batch=1, prefix_cache=False, chunk_tokens=8)
    replay, rows, run = replaying(draft), [], Model.run_with_features

    def noting(model, batch, contents):
        rows.extend(batch.rows if model is replay.loop.executor.target else ())
        return run(model, batch, contents)

    monkeypatch.setattr(Model, "run_with_features", noting)
    accepted = 0
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        for shape in (Chain(3), TREE, DynamicTree(3, 3, 6)):
            with live.with_shape(shape), replay.with_shape(shape):
                (real,), (replayed,) = (engine.generate([prompt], params) for engine in (live, replay))
            assert counts(replayed) == counts(real)
            accepted += real.stats.accepted
    assert accepted > 10
    assert sum(rows) == sum(len(t.prompt) + len(t.output) - 1 for t in recorded().texts) * (draft is HEAD)


def test_a_version_1_recording_still_has_the_noise_that_drafters_draw_with():
    recording = read_recording(KEPT)
    (text,) = recording.texts
    params = SamplingParams(**text.options)
    (result,) = replaying(TARGET, recording, [params]).generate([text.prompt], params)
    assert (result.token_ids, result.stats.accepted_by_depth) == (text.output, (3, 3, 3))


def test_the_speed_up_follows_from_the_recorded_costs_and_the_drafters_time(monkeypatch):
    recording = read_recording(KEPT)
    (text,) = recording.texts
    params, forwards, run = SamplingParams(**text.options), [], Model.run_with_features
    monkeypatch.setattr(Model, "run_with_features", lambda *given: (forwards.append(1), run(*given))[1])
    engine = replaying(TARGET, recording, [params])
    engine.clock.real = lambda: 0.01 * len(forwards)
    workload = Workload(modes=[Mode("plain"), Mode("own")], params=params, prompts=[text.prompt], tasks="a")
    overall = measure(engine, workload, Report(name="", setup=recording.setup)).overall
    # A round takes 0.1 s, or 0.16 s with four rows. Of nine forwards, 3/4 of one reads the prompt.
    assert overall["plain"].decode_tok_s == pytest.approx(10)
    assert overall["own"].over["plain"]["decode_tok_s"].overall == pytest.approx(1.2 / (3 * 0.16 + 0.0825))
    assert (overall["own"].accepted_by_depth, overall["own"].drafted_by) == ([1, 1, 1], {"model": 1})


def test_costs_are_measured_by_rows_and_context_and_interpolated(monkeypatch):
    monkeypatch.setattr("executor.bench.target_costs.ROWS", (1, 3, 9))
    monkeypatch.setattr("executor.bench.target_costs.ALIKE_CONTEXTS", 30)
    spent, run = [], Model.run_with_features

    def charging(model, batch, contents):
        spent.append(batch.rows[0] + 100 * (batch.kv_lens[0] > 50))
        return run(model, batch, contents)

    monkeypatch.setattr(Model, "run_with_features", charging)
    texts = [Text(task="", prompt=[1] * 10, output=[2] * 40, options={})]
    costs = measure_costs(tiny_engine(prefix_cache=False), texts, SamplingParams(), lambda: sum(spent))
    assert costs == TargetCosts(
        prefill_s_per_token=1, round_s={10: {1: 1, 3: 3, 9: 9}, 50: {1: 101, 3: 103, 9: 109}}
    )
    assert [costs.round_seconds(*at) for at in [(20, 6), (5, 18), (90, 1)]] == [31, 18, 101]


@pytest.mark.parametrize("draft", [STRANGER, HEAD], ids=["model", "head"])
def test_ranks_give_the_passes_of_any_tree(draft):
    engine = replaying(draft)
    texts = [ranks_of(engine, prompt, params, 4) for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
    seconds = [
        (own[1], t.paths[at + 1][:1])
        for t in texts
        for at, own in t.paths.items()
        if len(own) > 1 and at + 1 in t.paths
    ]
    assert any((rank,) != as_a_first for rank, as_a_first in seconds) == (draft is HEAD)
    for tree in (TREE, Chain(4), best_tree(texts, 4)):
        with engine.with_shape(tree):
            real = [result.stats.target_passes - 1 for result in engine.generate(PROMPTS, PARAMS)]
        assert [passes([text], tree.paths) for text in texts] == real


def test_the_search_finds_the_best_of_all_small_trees():
    paths = [path for depth in (1, 2, 3, 4) for path in itertools.product(range(3), repeat=depth)]
    trees = {frozenset()}
    for _ in range(4):
        trees = {t | {p} for t in trees for p in paths if p not in t and (len(p) == 1 or p[:-1] in t)}
    for seed in range(8):
        ranks = random.Random(seed).choices(range(3), [5, 3, 1], k=60)
        texts = [Ranks(0, 60, 60, {start: tuple(ranks[start : start + 4]) for start in range(60)})]
        found = best_tree(texts, 4)
        assert isinstance(found, StaticTree)
        assert passes(texts, found.paths) == min(passes(texts, tree) for tree in trees)


@pytest.mark.drafts_nothing
def test_a_replay_refuses_what_was_not_recorded():
    (text, *others), engine = recorded().texts, replaying("lookup")
    assert "no output" in engine.generate([[5]], PARAMS[0])[0].error
    cut = attrs.evolve(recorded(), texts=[attrs.evolve(text, output=text.output[:4]), *others])
    assert "ends before" in replaying(None, cut).generate(PROMPTS[:1], PARAMS[0])[0].error
    with pytest.raises(InvalidInputError, match="other tokens"):
        ReplayEngine(TARGET, attrs.evolve(cut, vocab_size=62), PARAMS, backend=CpuBackend(threads=1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"specphase_recording": 2}, "not a version 1 recording"),
        ({"texts": []}, "no texts"),
        ({"texts": [{"task": "", "prompt": [1], "output": [61], "options": {}}]}, "output of text 1"),
        ({"texts": [{"task": "", "prompt": [1], "output": [], "options": {}}]}, "is empty"),
        ({"texts": [{"task": "", "prompt": [1], "output": [1], "options": 3}]}, r"texts\[0\].options"),
        ({"costs": {"prefill_s_per_token": 1, "round_s": {"5": {"0": 1}}}}, "round_s"),
    ],
    ids=range(6),
)
def test_a_damaged_recording_names_the_place(change, message, tmp_path):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(KEPT.read_text()) | change))
    with pytest.raises(InvalidInputError, match=message):
        read_recording(tmp_path / "r.json")
