"""Constraints and logit processors, while speculating."""

import json
import random
import re

import attrs
import jsonschema
import pytest
import torch

from executor import Checkpoint, Drafter, Drafts, Engine, PredictionDrafter, SamplingParams
from phases import Chain, DrafterCapabilities, DynamicTree, InvalidInputError
from tests.executor.test_real_model import opened
from tests.executor.tiny import CONFIG, PROMPTS, STRANGER, TARGET, TREE, every_backend, tiny_engine, tokens

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "legs": {"type": "integer", "minimum": 0, "maximum": 99},
    },
    "required": ["name", "legs"],
    "additionalProperties": False,
}
PATTERN = r"(é🙂|[a-c]{2}){3}-[0-9]{4}"
WORDY = Checkpoint.random(CONFIG | {"vocab_size": 49152, "eos_token_id": 2, "max_position_embeddings": 256})


def with_tokenizer(**options):
    return Engine(WORDY, backend="cpu", tokenizer=opened()[2], draft_quantize=None, **options)


class Hostile(Drafter):
    capabilities = DrafterCapabilities(supports_trees=True)

    def propose(self, plan):
        choose = random.Random(plan.entries[0].start).choice
        drafts = [[choose([2, 0, 49151, *entry.tokens[-2:]]) for _ in range(3)] for entry in plan.entries]
        return Drafts(drafts, [[-1, -1, 0]] * plan.batch)


@pytest.fixture(scope="module")
def plain():
    return with_tokenizer()


@pytest.mark.parametrize(
    "options",
    [
        {"draft": Hostile(), "shape": TREE},
        {"draft": WORDY, "shape": DynamicTree(3, 2, 5), "overlap": True},
        {"overlap": True},
    ],
)
def test_output_obeys_its_constraint_and_equals_plain(plain, options, caplog):
    base = SamplingParams(temperature=1.0, seed=3, max_tokens=200)
    params = [
        attrs.evolve(base, json_schema=SCHEMA),
        attrs.evolve(base, regex=PATTERN),
        attrs.evolve(base, max_tokens=9),
    ]
    results = with_tokenizer(**options).generate(PROMPTS, params)
    assert tokens(results) == tokens(plain.generate(PROMPTS, params))
    jsonschema.validate(json.loads(results[0].text), SCHEMA)
    assert re.fullmatch(PATTERN, results[1].text)
    assert [result.finish_reason for result in results] == ["stop", "stop", "length"]
    assert results[0].stats.accepted > 3 or options.get("draft") is not WORDY
    assert not caplog.messages


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a"}, "regex cannot be used"),
        ({"json_schema": "{"}, "json_schema cannot be used"),
        ({"json_schema": {"type": "colour"}}, "json_schema cannot be used"),
        ({"json_schema": {"$ref": "http://127.0.0.1:1/x"}}, "json_schema cannot be used"),
        ({"json_schema": {"enum": [object()]}}, "not JSON"),
        ({"regex": "a" * 40_000}, "at most 32768"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"regex": "a", "min_tokens": 3}, "min_tokens"),
        ({"logits_processors": [3]}, "list of functions"),
    ],
    ids=range(9),
)
def test_a_bad_constraint_is_refused_at_once(plain, options, message):
    with pytest.raises(InvalidInputError, match=message):
        plain.submit([1], SamplingParams(**options))


def counting(prompt, output, logits):
    logits[(prompt[0] + sum(output)) % 61] += 100
    return logits


@every_backend
@pytest.mark.parametrize("draft", [None, STRANGER])
def test_a_processor_sees_each_rows_own_history(backend, draft):
    engine = tiny_engine(backend, draft=draft, shape=TREE, overlap=True)
    (result,) = engine.generate([[3, 9]], SamplingParams(max_tokens=9, logits_processors=[counting]))
    assert result.token_ids == [3 * 2**n % 61 for n in range(9)]


@pytest.mark.parametrize("draft", [None, TARGET])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda logits: 1 / 0, "ZeroDivision"),
        (lambda logits: None, "must return a tensor"),
        (lambda x: x - torch.inf, "no token"),
    ],
)
def test_a_failing_processor_ends_only_its_request_and_at_the_same_token(draft, fault, message):
    params = SamplingParams(max_tokens=12)
    failing = attrs.evolve(
        params, logits_processors=[lambda _, output, x: fault(x) if len(output) == 6 else x]
    )
    engine = tiny_engine(draft=draft, shape=Chain(3), overlap=True)
    expected = tokens(engine.generate(PROMPTS[:2], params))
    failed, other = engine.generate(PROMPTS[:2], [failing, params])
    assert (failed.token_ids, failed.finish_reason, other.token_ids) == (
        expected[0][:6],
        "error",
        expected[1],
    )
    assert message in failed.error


def test_a_processor_may_fail_on_a_draft_that_is_rejected():
    (expected,) = tokens(tiny_engine().generate([[1]], SamplingParams(max_tokens=12)))

    def strict(prompt, output, logits):
        assert output == expected[: len(output)]
        return logits

    params = SamplingParams(max_tokens=12, logits_processors=[strict])
    assert tokens(tiny_engine(draft=STRANGER, shape=TREE).generate([[1]], params)) == [expected]


def test_a_prediction_is_followed_and_found_again_after_an_edit():
    params = SamplingParams(max_tokens=40, temperature=1.0, seed=0)
    (expected,) = tokens(tiny_engine().generate([[1]], params))
    edited = attrs.evolve(params, prediction=[*expected[:15], 0, 0, 0, *expected[16:]])
    (result,) = tiny_engine(draft=PredictionDrafter(), shape=Chain(7)).generate([[1]], edited)
    assert result.token_ids == expected
    assert 28 <= result.stats.by_drafter["prediction"].accepted < result.stats.drafted
