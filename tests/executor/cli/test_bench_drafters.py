import csv
import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from executor import Engine
from executor.cli.draft_option import named_drafters, parse_drafters

QUESTIONS = [
    {"question_id": 1, "category": "=sum", "turns": ["abab", "again"], "reference": ["x", "y"]},
    {"question_id": 2, "category": "=sum", "turns": ["left out"]},
    {"question_id": 3, "category": "qa", "turns": ["why"]},
]
MODULE = """
import torch
from executor import LogitsDrafter

class Flat(LogitsDrafter):
    name = "flat"
    def logits(self, nodes):
        return torch.zeros(len(nodes), 255)

instance = Flat()
number = 3
def broken():
    raise ValueError("no weights")
"""


@pytest.fixture
def bench(tiny, monkeypatch):
    Path("q.jsonl").write_text("".join(json.dumps(question) + "\n" for question in QUESTIONS))
    Path("own_drafters.py").write_text(MODULE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda *arguments: tiny("bench", *arguments)
    sys.modules.pop("own_drafters", None)


def lines_of(name):
    with Path(name).open() as file:
        return {(line["name"], line["mode"], line["task"]): line for line in csv.DictReader(file)}


@pytest.mark.slow
def test_named_drafters_are_compared_on_questions_and_their_replay_agrees(bench, tiny_model, monkeypatch):
    monkeypatch.setattr("executor.bench.target_costs.ROWS", (1, 3))
    drafters = ["--draft", "<mine>=own_drafters:Flat", "--draft", "self:0,1", "--shape", "chain:2"]
    live = [
        "--prompts",
        "q.jsonl",
        "--per-task",
        1,
        "--max-tokens",
        7,
        "--temperature",
        2,
        "--record",
        "r.json",
    ]
    code, out, _ = bench(*drafters, *live, "--csv", "live.csv", "--json")
    Path("live.json").write_text(out)
    first, second, _ = json.loads(Path("r.json").read_text())["texts"]
    with Engine.from_pretrained(tiny_model, backend="cpu") as engine:
        answer = engine.tokenizer.decode(first["output"], skip_special_tokens=True)
        said = zip(["user", "assistant", "user"], ["abab", answer, "again"], strict=True)
        assert (code, second["prompt"]) == (0, engine.check([{"role": r, "content": c} for r, c in said]))

    shown = ["--report", "live.json", "--chart", "c.svg"]
    code, out, _ = bench(*drafters, "--replay", "r.json", "--best-tree", 2, "--csv", "all.csv", *shown)
    assert (code, "self:0,1, best tree of 2: --shape 'tree:[[0],[0,0]]'" in out) == (0, True)
    assert "predicted speed-up" in out
    with Path("all.csv").open() as file:
        replayed = [line for line in csv.DictReader(file) if line["times"] == "predicted"]
    measured, figures = lines_of("live.csv"), ["tokens_per_pass", "acceptance", "drafted_share", "depth_1"]
    shared = [(own, measured[key]) for own in replayed if (key := tuple(own.values())[:3]) in measured]
    assert len(shared) == len(measured) == 2 * 2 * 3
    assert all(ours[name] == theirs[name] for ours, theirs in shared for name in figures)
    assert [measured["self:0,1", "chain:2", "'=sum"][name] for name in figures] == [
        "3.0",
        "1.0",
        "1.0",
        "1.0",
    ]
    texts = [mark.text for mark in ElementTree.parse("c.svg").getroot()]
    assert {"Tokens per pass: qa", "Drafts accepted to depth 2", "<mine>, chain:2, T = 2"} <= set(texts)


def test_a_recording_alone_and_then_lookup_in_a_corpus_with_no_target_weights(bench, tiny, monkeypatch):
    monkeypatch.setattr("executor.bench.target_costs.ROWS", (1, 3))
    Path("p.jsonl").write_text('{"prompt": "Q", "regex": "the quick brown fox"}')
    assert bench("--prompts", "p.jsonl", "--record", "r.json", "--no-single")[:2] == (0, "")
    monkeypatch.setattr("executor.models.safetensors_weights.SafetensorsWeights.read", pytest.fail)
    Path("Corpus.txt").write_text("a line\nthe quick brown fox")
    code, out, _ = bench("--replay", "r.json", "--draft", "Lookup:Corpus.txt", "--shape", "chain:8", "--json")
    assert (code, json.loads(out)["overall"]["chain:8"]["tokens_per_pass"] > 3) == (0, True)


def test_a_users_drafter_works_in_generate(bench, tiny):
    flags = [
        "--draft",
        "lookup, own_drafters:instance",
        "--shape",
        "chain:2",
        "--temperature",
        99,
        "--seed",
        1,
    ]
    code, out, _ = tiny("generate", *flags, "--max-tokens", 9, "--json", "hi")
    assert (code, json.loads(out)["stats"]["by_drafter"]["flat"]["accepted"] > 0) == (0, True)


def test_what_looks_like_a_module_or_a_name_may_be_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("models", "lr=3"):
        Path(folder).mkdir()
    names = ["models:Q4_K_M", "org/repo:Q8_0", "self:0-7,9,20-23", "lookup"]
    assert parse_drafters(",".join(names)) == names
    assert named_drafters(["lr=3", "a=lr=3", "x/y=z"]) == [
        ("lr=3", "lr=3"),
        ("a", "lr=3"),
        ("x/y=z", "x/y=z"),
    ]


@pytest.mark.parametrize(
    ("arguments", "line", "message"),
    [
        ("", {"turns": "text"}, 'line 1: expected a list of one text or more as "turns"'),
        ("", {"turns": ["a"], "prompt": "b"}, "not both"),
        ("--raw --draft lookup", QUESTIONS[0], "line 1: several turns need the chat template"),
        ("--record r.json --draft lookup", {"prompt": "a", "seed": -1, "top_k": 3}, "needs a seed"),
        ("--record q.jsonl", "a", "it is an input"),
        ("--record a.svg --chart a.svg", "a", "a file each"),
        ("--replay r.json", "a", "from the recording"),
        ("--best-tree 4", "a", "needs --replay"),
        ("--draft a=lookup --draft a=auto", "a", "one name"),
        ("--draft lookup --draft own_drafters:number", "a", "not an executor.Drafter"),
        ("--draft own_drafters:broken", "a", "ValueError: no weights"),
        ("--draft lookup --draft self:5", "a", "layers are 0 to 1"),
        ("--draft lookup:absent.txt", "a", "must be a file"),
    ],
)
def test_bad_input_gets_one_line_before_any_weights_load(bench, monkeypatch, arguments, line, message):
    monkeypatch.setattr("executor.models.safetensors_weights.SafetensorsWeights.read", pytest.fail)
    Path("q.jsonl").write_text(json.dumps(line))
    code, out, err = bench("--prompts", "q.jsonl", *arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
