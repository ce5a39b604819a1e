"""Forced and strict calls and schemas after reasoning, against the `jsonschema` library."""

from enum import Enum

import jsonschema
import pydantic
import pytest

from executor import Conversation, SamplingParams
from phases import InvalidInputError
from tests.executor.chat.scripted import CALLS, TOOLS
from tests.executor.chat.test_replies import QUESTION, calls_of, every_markup, reply_to

pytestmark = pytest.mark.drafts_nothing
STRICT = [{**tool["function"], "strict": True} for tool in TOOLS]


class Unit(Enum):
    CELSIUS, KELVIN = "celsius", "kelvin"


class Place(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    code: str = pydantic.Field(pattern="^[A-Z]{2}$")
    near: list["Place"] = pydantic.Field([], max_length=1)


class Forecast(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    unit: Unit
    place: Place
    hourly: bool = False
    days: int | None = pydantic.Field(ge=1, le=9)
    note: str = pydantic.Field(min_length=1, max_length=5)


@every_markup
@pytest.mark.parametrize(
    "options",
    [{"tools": TOOLS, "tool_choice": "required"}, {"tools": STRICT}, {"tools": [TOOLS[0], STRICT[1]]}],
)
@pytest.mark.slow
def test_a_grammar_lets_the_models_own_markup_through(engine_of, markup, options):
    engine, conversation = engine_of(markup), Conversation(QUESTION, **options)
    result = reply_to(engine, engine.sample.calling, conversation=conversation)
    assert result.token_ids[: len(engine.script)] == engine.script
    assert (result.reasoning, calls_of(result)) == (engine.sample.reasoning, engine.sample.calls)
    if not conversation.must_call:
        assert reply_to(engine, engine.sample.answering, conversation=conversation).text == engine.sample.text


@pytest.mark.slow
@every_markup
def test_a_forced_call_is_valid_whatever_the_model_wants(engine_of, markup):
    engine, schema = engine_of(markup), Forecast.model_json_schema()
    conversation = Conversation(
        QUESTION, tools=[*TOOLS, {"name": "ask", "parameters": schema}], tool_choice="ask"
    )
    engine.say(engine.sample.raw_reasoning)
    # The markers are what could end a call in the middle of a string.
    markers = dict.fromkeys(engine.tokenizer.added_tokens_decoder, 6)
    each = [SamplingParams(max_tokens=600, temperature=1, seed=s, logit_bias=markers) for s in range(2)]
    for result in engine.generate([conversation] * len(each), each):
        ((name, arguments),) = calls_of(result)
        assert (name, result.text, result.finish_reason) == ("ask", "", "tool_calls")
        jsonschema.validate(arguments, schema)


@every_markup
@pytest.mark.slow
def test_none_allows_no_call_and_one_call_can_be_asked_for(engine_of, markup):
    engine = engine_of(markup)
    single = Conversation(QUESTION, tools=TOOLS, parallel_tool_calls=False)
    if markup != "lfm2" and "list" not in markup and markup != "granite":
        assert calls_of(reply_to(engine, engine.sample.calling, conversation=single)) == CALLS[:1]
    none = Conversation(QUESTION, tools=TOOLS, tool_choice="none")
    assert engine.encode(none) == engine.encode(single)
    result = reply_to(engine, engine.sample.calling, conversation=none)
    assert not result.tool_calls
    assert result.token_ids[: len(engine.script)] != engine.script


@pytest.mark.parametrize("markup", ["hermes", "hermes-as-text", "qwen-xml", "gemma4", "harmony"])
def test_a_schema_begins_right_after_the_reasoning_even_inside_an_accepted_run(engine_of, markup):
    """The prompt holds the script, so lookup drafts past the end of the reasoning and into the free text."""
    engine = engine_of(markup)
    conversation = Conversation([{"role": "assistant", "content": engine.sample.answering}, *QUESTION])
    drafted, plain = (
        reply_to(engine, engine.sample.answering, conversation=conversation, json_schema=Place, speculate=own)
        for own in (True, False)
    )
    assert drafted.token_ids == plain.token_ids
    assert drafted.stats.accepted > drafted.reasoning_tokens // 2
    assert drafted.reasoning == engine.sample.reasoning
    Place.model_validate_json(drafted.text)


def test_the_token_that_closes_a_call_cannot_come_inside_a_string(engine_of):
    begun = '<tool_call>\n{"name": "write_file", "arguments": {"content": "'
    conversation = Conversation(QUESTION, tools=STRICT)
    result = reply_to(
        engine_of("hermes"), begun, "</tool_call>", '"}}\n</tool_call>', conversation=conversation
    )
    assert ([call.name for call in result.tool_calls], result.text) == (["write_file"], "")


def test_with_tools_and_a_schema_the_reply_is_either(engine_of):
    engine = engine_of("hermes")
    assert calls_of(reply_to(engine, engine.sample.calling, json_schema=Place)) == CALLS
    assert reply_to(engine, '{"code": "FR"}', json_schema=Place).text == '{"code": "FR"}'


@pytest.mark.parametrize(
    ("markup", "schema", "cause"),
    [
        ("hermes", {"properties": {"a": {"not": {"type": "string"}}}}, "the tools' schemas cannot be used"),
        ("qwen-xml", {"anyOf": [{"required": ["a"]}]}, "the tool odd .* 'anyOf'"),
        ("gemma4", {"required": ["a"]}, "the tool odd .* not among the properties"),
        ("lfm2", {"properties": {"a b": {}}}, "the tool odd .* cannot write"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_unless_it_need_not_be(engine_of, markup, schema, cause):
    tools = [{"name": "odd", "parameters": schema}]
    engine_of(markup).check(Conversation(QUESTION, tools=tools))
    with pytest.raises(InvalidInputError, match=cause):
        engine_of(markup).check(Conversation(QUESTION, tools=tools, tool_choice="required"))
