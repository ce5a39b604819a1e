"""A constraint holds, or is refused up front, or ends its request with a short error."""

import json
import random
import re
from decimal import Decimal

import attrs
import jsonschema
import numpy as np
import pytest

from executor import Drafter, Drafts, SamplingParams
from executor.models.vocabulary import TokenizerVocabulary
from executor.sampling import constraints
from executor.sampling.constraints import Constraints
from phases import DrafterCapabilities, DynamicTree, Entry, InvalidInputError
from tests.executor.sampling.small_tokenizers import (
    BOS,
    EOS,
    engine_for,
    model_for,
    small_tokenizer,
    steered,
    written,
)
from tests.executor.test_real_model import opened
from tests.executor.tiny import PROMPTS, TREE, drain, tokens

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
TOKENIZER = small_tokenizer("byte-level")
VOCABULARY = TokenizerVocabulary(TOKENIZER)
MODEL = model_for(TOKENIZER)


def optional_fields(count):
    return {
        "type": "object",
        "properties": {f"f{n}": {} for n in range(count)},
        "additionalProperties": False,
    }


class Hostile(Drafter):
    capabilities = DrafterCapabilities(supports_trees=True)

    def propose(self, plan):
        choose = random.Random(plan.entries[0].start).choice
        drafts = [[choose([EOS, 0, 299, *entry.tokens[-2:]]) for _ in range(3)] for entry in plan.entries]
        return Drafts(drafts, [[-1, -1, 0]] * plan.batch)


@pytest.fixture(scope="module")
def plain():
    return engine_for(TOKENIZER)


@pytest.fixture(scope="module")
def small():
    return Constraints(VOCABULARY, len(TOKENIZER), frozenset({EOS}))


@pytest.fixture(scope="module")
def real():
    return Constraints(TokenizerVocabulary(opened()[2]), 49152, frozenset({EOS}))


def allowed(constraints, params, output):
    return constraints.allowed(Entry(0, len(output), 1, (), [BOS, *output], 1, params, 0), [])


def admits(constraints, params, ids):
    constraints.release(0)
    return all(allowed(constraints, params, ids[:at])[token] for at, token in enumerate([*ids, EOS]))


@pytest.mark.parametrize(
    "options",
    [
        {"draft": Hostile(), "shape": TREE},
        {"draft": MODEL, "shape": DynamicTree(3, 2, 5), "overlap": True},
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
    results = engine_for(TOKENIZER, **options).generate(PROMPTS, params)
    assert tokens(results) == tokens(plain.generate(PROMPTS, params))
    jsonschema.validate(json.loads(results[0].text), SCHEMA)
    assert re.fullmatch(PATTERN, results[1].text)
    assert [result.finish_reason for result in results] == ["stop", "stop", "length"]
    assert bool(results[0].stats.drafted) == ("draft" in options)
    assert results[0].stats.accepted > 3 or options.get("draft") is not MODEL
    assert not caplog.messages


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
@pytest.mark.parametrize("text", ["<think>ok</think>", "<|im_end|>", "ok</s>[INST]", " ok 🎉", "ok", ""])
def test_a_constraint_can_spell_any_text(kind, text):
    engine = engine_for(small_tokenizer(kind))
    assert written(engine, [BOS], SamplingParams(regex=re.escape(text))).text == text
    assert json.loads(written(engine, [BOS], SamplingParams(json_schema={"const": text})).text) == text


def test_a_constraint_takes_a_visible_added_token_but_never_a_special_one(small):
    think, special = TOKENIZER.convert_tokens_to_ids(["<think>", "[INST]"])
    anything = SamplingParams(regex=".*")
    assert (admits(small, anything, [think]), admits(small, anything, [special])) == (True, False)


@pytest.mark.parametrize("ending", ["eos", "stop token"])
def test_a_token_that_ends_the_request_cannot_cut_the_text(ending):
    (token,) = TOKENIZER.encode("a")
    engine = engine_for(
        TOKENIZER, target=model_for(TOKENIZER, eos_token_id=token if ending == "eos" else EOS)
    )
    params = steered([token] * 9, regex="[ab]{3,9}", stop_token_ids=[] if ending == "eos" else [token])
    result = written(engine, [BOS], params)
    assert (result.text, result.finish_reason) == ("bbb", "stop")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a" + "b" * 999}, "regex cannot be used: unclosed group"),
        ({"regex": r"a\bc"}, "lookarounds not supported"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "(?x)a\n  b"}, "on one line"),
        ({"regex": r"[^\s\S]"}, "no token can continue"),
        ({"regex": "\ud800"}, "regex cannot be used"),
        ({"regex": "(" * 9999 + ")" * 9999}, "regex cannot be used"),
        ({"regex": "a" * 40_000}, "at most 32768"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"regex": "a", "min_tokens": 3}, "min_tokens"),
        ({"json_schema": "{"}, "json_schema cannot be used"),
        ({"json_schema": "[]"}, "must be JSON objects"),
        ({"json_schema": "[" * 9999}, "json_schema cannot be used"),
        ({"json_schema": '{"maximum": NaN}'}, "json_schema cannot be used"),
        ({"json_schema": {"enum": [object()]}}, "not JSON"),
        ({"json_schema": {"type": "colour"}}, "colour"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema cannot be used"),
        ({"json_schema": {"enum": [9007199254740993]}}, "9007199254740993 has too many digits"),
        ({"json_schema": {"properties": {"default": {"const": [{"a": -(2**63)}]}}}}, "too many digits"),
        ({"json_schema": {"const": 0.1 + 0.2}}, "too many digits"),
        ({"json_schema": {"type": "integer", "minimum": 1e30}}, "too large"),
        ({"json_schema": {"type": "integer", "exclusiveMaximum": -(2**53)}}, "too large"),
        ({"json_schema": {"maximum": 10**400}}, "too large"),
        ({"json_schema": {"minProperties": 2}}, "repeating a name"),
        ({"json_schema": {"prefixItems": [{"type": "null"}], "additionalItems": False}}, "additionalItems"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"oneOf": [{}, {}], "x-guidance": {"coerce_one_of": True}}}, "oneOf"),
        ({"json_schema": {"items": optional_fields(501)}}, "501 optional properties"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_constraint_is_refused_at_once_in_one_short_line(plain, options, message):
    with pytest.raises(InvalidInputError, match=message) as refusal:
        plain.submit([1], SamplingParams(**options))
    assert re.fullmatch(".{,240}", str(refusal.value))


@pytest.mark.parametrize(
    "schema",
    [
        SCHEMA,
        {"enum": [2**53 - 1, 1 - 2**53, 3.141592653589793, 1e-7, 0.1, -0.0, 1.5e15, True]},
        {"enum": ["a\x01", "\x7f", 'é\n"\\/', "a"]},
        {"type": "integer", "minimum": 2**53 - 9, "exclusiveMaximum": 2**53 + 101},
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "integer", "exclusiveMinimum": 0.5, "maximum": 1e300, "multipleOf": 7},
        {"type": "number", "exclusiveMinimum": 0.1 + 0.2, "maximum": 0.31},
        {"type": "number", "exclusiveMinimum": -1.25, "exclusiveMaximum": -1.2},
        {"type": "number", "minimum": 0, "maximum": 3, "multipleOf": 0.25},
        {"type": "string", "pattern": r"^\d{2}/[a-c\n]$", "minLength": 4},
        {
            "type": "array",
            "prefixItems": [{"type": "null"}],
            "items": {"const": 1},
            "minItems": 2,
            "maxItems": 3,
        },
        {"properties": {"enum": {"maximum": 2**64, "default": 2**64}}, "const": {"enum": 1}},
    ],
    ids=range(12),
)
def test_whatever_a_schema_lets_through_is_valid(small, schema):
    params, choose, complete = SamplingParams(json_schema=schema), random.Random(0).choice, 0
    exact = json.loads(params.json_schema, parse_float=Decimal)
    for _ in range(30):
        small.release(0)
        output = []
        while (
            len(output) < 99 and (token := int(choose(np.flatnonzero(allowed(small, params, output))))) != EOS
        ):
            output.append(token)
        if token == EOS:
            jsonschema.Draft202012Validator(exact).validate(
                json.loads(VOCABULARY(output), parse_float=Decimal)
            )
            complete += 1
    assert complete >= 20


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "integer", "maximum": 2**53 + 3}, 2**53 - 99, 2**53 + 4),
        ({"type": "integer", "exclusiveMinimum": -(2**60)}, -(2**59), -(2**60)),
        ({"properties": {"é": {"type": "null"}}}, {"e": 1}, {"é": 1}),
    ],
)
def test_neither_rounding_nor_an_escape_gets_round_a_schema(small, schema, good, bad):
    params = SamplingParams(json_schema=schema)
    assert [admits(small, params, TOKENIZER.encode(json.dumps(value))) for value in (good, bad)] == [
        True,
        False,
    ]


def test_a_schema_of_500_optional_fields_is_followed(real):
    text = json.dumps({f"f{n}": n for n in (0, 1, 2, 250, 499)})
    assert admits(real, SamplingParams(json_schema=optional_fields(500)), opened()[2].encode(text))


def test_a_regex_that_soon_outgrows_the_limits_is_refused_up_front(real):
    real.compile(SamplingParams(regex=r"(\w+ ){1,200}"))
    with pytest.raises(InvalidInputError, match="regex cannot be used: the constraint is too complex"):
        real.compile(SamplingParams(regex=r"(\w+\s?){1,200}"))


def test_a_constraint_that_fails_late_ends_only_its_request_with_a_short_error():
    engine = engine_for(small_tokenizer("metaspace"))  # It has no token for "Z".
    params = [SamplingParams(regex="€{70}Z"), SamplingParams(regex="€{80}")]
    failed, other = engine.generate([[BOS]] * 2, params)
    assert (failed.text, failed.finish_reason, other.text) == ("€" * 70, "error", "€" * 80)
    assert failed.error == "ValueError: no token can continue the constrained text"


def test_a_constraint_is_compiled_once_and_never_in_a_step(monkeypatch):
    compiled, write = [], constraints.whole_grammar
    monkeypatch.setattr(
        constraints, "whole_grammar", lambda own: compiled.append(own.strip("/")) or write(own)
    )
    engine, regexes = engine_for(TOKENIZER), [f"{n}" for n in range(2 * constraints.RECENT_CONSTRAINTS)]
    for regex in regexes:
        for seed in range(2):
            engine.submit([BOS], SamplingParams(regex=regex, seed=seed))
    assert compiled == regexes
    assert {event.result.text for event in drain(engine) if event.result} == set(regexes)
    assert compiled == regexes
    engine.check([BOS], SamplingParams(regex=regexes[-1], cache_salt="another caller"))
    assert compiled == [*regexes, regexes[-1]]
    assert len(engine.constraints._compiled) <= 4  # The loop still holds its last batch.
