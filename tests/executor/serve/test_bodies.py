"""These tests cover what a body's options mean, and how much work a hostile one can cause."""

import json

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor import SamplingParams
from executor.serve.bodies import Reading
from executor.serve.chat import ChatBody
from executor.serve.completions import CompletionBody
from executor.serve.errors import ApiError, as_api_error
from tests.executor.drafters.test_lookup import lines_run

MESSAGE = {"role": "user", "content": "a"}
MANY = 70_000
CALL = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * 1000})}}


def parse(**options):
    kind, plain = (ChatBody, {}) if "messages" in options else (CompletionBody, {"prompt": "a"})
    return kind.parse(json.dumps({"model": "tiny"} | plain | options).encode(), Reading())


def texts(caller, **options):
    return [choice["text"] for choice in caller.complete(max_tokens=6, n=3, **options).json()["choices"]]


@pytest.mark.parametrize("seed", [0, 7, -2, -3, 2**63 - 1, -(2**63)])
def test_seeded_choices_differ_and_repeat(caller_of, seed):
    first, second = (texts(caller_of(), seed=seed, temperature=2) for _ in range(2))
    assert (len(set(first)), first) == (3, second)


@pytest.mark.parametrize("seed", [None, -1])
def test_unseeded_choices_never_repeat(caller_of, seed):
    assert len({text for _ in range(2) for text in texts(caller_of(), seed=seed, temperature=2)}) == 6


def test_with_none_from_the_checkpoint_the_defaults_are_openais():
    assert parse().params(None, {}, "") == [SamplingParams(max_tokens=16, temperature=1, cache_salt="")]
    chat = parse(messages=[MESSAGE], temperature=None)
    assert chat.params(None, {}, "") == [SamplingParams(max_tokens=None, temperature=1, cache_salt="")]
    assert parse(temperature=0, top_p=0.5, top_k=3).params(None, {}, "")[0].greedy
    assert parse(temperature=2, top_p=0).params(None, {}, "")[0].greedy


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ["a"]), ([1, 2], [[1, 2]]), (["a", "b"], ["a", "b"]), ([[1], [2]], [[1], [2]]), ([], [[]])],
)
def test_a_prompt_or_a_batch(prompt, prompts):
    assert parse(prompt=prompt).prompt == prompts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": [1.0] * 400_000}, "prompt.0.0: Input should be a valid integer"),
        ({"prompt": [[1.0] * MANY] * 16}, "prompt.0.0: Input should be a valid integer"),
        ({"prompt": ["a"] * MANY}, "prompt: .* at most 16 items"),
        ({"stop": [1] * MANY}, "stop.0: Input should be a valid string"),
        ({"stop_token_ids": ["a"] * MANY}, "stop_token_ids.0: "),
        ({"messages": [1] * 8000}, "messages.0: "),
        ({"messages": [MESSAGE] * 8193}, "messages: .* at most 8192"),
        ({"messages": [MESSAGE | {"content": [1] * MANY}]}, "messages.0.content.0: "),
        ({"prompt": "\ud800"}, "prompt.0: .* unicode"),
        ({"messages": [MESSAGE | {"content": "\ud800"}]}, "messages.0.content: .* unicode"),
    ],
    ids=range(10),
)
def test_a_list_is_refused_at_its_first_wrong_item(options, message):
    with pytest.raises(pydantic.ValidationError) as caught:
        parse(**options)
    assert caught.value.error_count() <= 2
    with pytest.raises(ApiError, match=message):
        raise as_api_error(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {f"x{number}": 0 for number in range(MANY)},
        {"logit_bias": dict.fromkeys(range(MANY), "")},
        {"metadata": dict.fromkeys(range(MANY), 0)},
        {"messages": [MESSAGE] * MANY},
        {"messages": [{}] * MANY},
        {"user": "\\", "prompt": [[]] * MANY},
        {"messages": [MESSAGE | {"content": [{"type": "text", "text": ""}] * 200}] * 200},
        {"messages": [{"role": "assistant", "tool_calls": [CALL]}] * 100},
    ],
    ids=range(8),
)
def test_too_much_structure_is_refused_before_it_is_parsed(options):
    with pytest.raises(ApiError, match="more than 65536 arrays, objects and fields"):
        parse(**options)


_TEXTS = st.text('"\\[{:é')
_VALUES = st.recursive(_TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(_TEXTS, inner))


@settings(derandomize=True, deadline=None)
@given(_VALUES, st.booleans())
@pytest.mark.slow
def test_what_is_inside_a_string_is_no_structure(value, ensure_ascii):
    def nodes(value):
        if isinstance(value, dict):
            return len(value) + nodes(list(value.values()))
        return 1 + sum(map(nodes, value)) if isinstance(value, list) else 0

    reading = Reading()
    assert reading.load(json.dumps(value, ensure_ascii=ensure_ascii)) == value
    assert reading.nodes == nodes(value)


def test_nesting_has_a_limit():
    assert Reading().load("[" * 128 + '"[[["' + "]" * 128)
    with pytest.raises(ApiError, match="nested more than 128 deep"):
        Reading().load("[" * 129 + "]" * 129)


def test_a_body_from_a_file_with_a_byte_order_mark_is_read():
    content = '{"model": "m",\r\n"prompt": "é"}\r\n'.encode("utf-8-sig")
    assert CompletionBody.parse(content, Reading()).prompt == ["é"]


def test_the_largest_prediction_runs_no_python_for_each_token():
    body = parse(n=16, seed=1)
    assert lines_run(lambda: body.params(None, {"prediction": [5] * 65_536}, "")) < 65_536 / 4


def test_a_prompt_is_tokenized_once_for_all_its_choices(caller_of, tokenizer, monkeypatch):
    encoded, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **own: encoded.append(text) or encode(text, **own))
    assert len(texts(caller_of(), prompt="one two")) == 3
    assert encoded.count("one two") == 1


@pytest.mark.parametrize("number", ["NaN", "Infinity", "1e999", "9" * 400, "9" * 5000])
@pytest.mark.parametrize("name", ["temperature", "top_p", "min_p", "frequency_penalty", "seed"])
def test_a_number_beyond_json_or_floats_is_refused(caller_of, name, number):
    content = f'{{"model": "tiny", "prompt": "a", "{name}": {number}}}'
    reply = caller_of().post("/v1/completions", content=content, headers={"content-type": "application/json"})
    assert reply.status_code == 400
