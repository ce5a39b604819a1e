"""Replies in each markup, through an engine: what comes apart, what is cut off, and what a stream shows."""

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from executor import Conversation, Event, SamplingParams
from tests.executor.chat.scripted import CALLS, MARKUPS, TEXT, TOOLS, ScriptedEngine, markup_tokenizer

QUESTION = [{"role": "user", "content": "Is it warm?"}]
WITH_TOOLS = Conversation(QUESTION, tools=TOOLS)
PARAMS = SamplingParams(max_tokens=400)
every_markup = pytest.mark.parametrize("markup", MARKUPS)
pytestmark = pytest.mark.drafts_nothing


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def reply_to(engine, *script, conversation=WITH_TOOLS, **options):
    engine.say(*script)
    events = list(engine.stream(conversation, attrs.evolve(PARAMS, **options)))
    return joined(events)


def joined(events):
    result = events[-1].result
    assert result.error is None
    assert "".join(event.text for event in events) == result.text
    assert "".join(piece for event in events for piece in event.pieces) == result.text
    assert "".join(event.reasoning for event in events) == result.reasoning
    assert [call for event in events for call in event.tool_calls] == result.tool_calls
    return result


@every_markup
@pytest.mark.slow
def test_reasoning_text_and_calls_come_apart(engine_of, markup):
    engine = engine_of(markup)
    sample = engine.sample
    called, answered = reply_to(engine, sample.calling), reply_to(engine, sample.answering)
    assert (called.reasoning, called.text, calls_of(called)) == (sample.reasoning, "", sample.calls)
    assert (answered.reasoning, answered.text, calls_of(answered)) == (sample.reasoning, sample.text, [])
    assert (called.finish_reason, answered.finish_reason) == ("tool_calls", "stop")
    assert len({call.id for call in called.tool_calls}) == len(sample.calls)


def replay(engine, tokens, sizes, reason="stop"):
    """Read the tokens as events of these sizes, as if drafts had been accepted so far."""
    (prepared,), events, start = engine.intake.prepare([(WITH_TOOLS, PARAMS)], engine.loop), [], 0
    ended = attrs.evolve(_any_result(engine), token_ids=tokens, finish_reason=reason)
    while start < len(tokens):
        own = tuple(tokens[start : start + sizes[len(events) % len(sizes)]])
        start += len(own)
        result = ended if start == len(tokens) else None
        events.append(
            prepared.reader.read(Event(0, own, "", (True,) * len(own), ("",) * len(own), None, result))
        )
    return joined(events)


def _any_result(engine, known={}):  # noqa: B006 - It is a cache.
    return known.get(0) or known.setdefault(0, engine.generate([[1]], SamplingParams(max_tokens=1))[0])


@every_markup
@pytest.mark.slow
def test_a_call_that_is_cut_off_anywhere_is_no_call(engine_of, markup):
    engine = engine_of(markup)
    tokens = engine.tokenizer.encode(engine.sample.calling)
    begun = len(engine.tokenizer.encode(engine.sample.raw_reasoning))
    for length in range(begun + 1, len(tokens)):
        result = replay(engine, tokens[:length], [99], "length")
        assert calls_of(result) in ([], engine.sample.calls[:1], engine.sample.calls), length
        assert (result.finish_reason, "Paris" in result.text) == ("length", False)


def test_a_call_that_the_model_abandons_is_text(engine_of):
    engine = engine_of("qwen-xml")
    abandoned = "<tool_call>\n<function=get_weather>\n<parameter=city>\nParis\n</parameter>"
    result = reply_to(engine, "</think>", abandoned)
    assert (result.text, result.tool_calls, result.finish_reason) == (abandoned, [], "stop")


@pytest.mark.parametrize("body", ["{'a'}", "[1]", '{"name": "a", "arguments": {"b": NaN}}', "[" * 3])
def test_a_malformed_call_is_text_and_the_next_one_counts(engine_of, body):
    engine, malformed = engine_of("hermes"), f"<tool_call>{body}</tool_call>"
    result = reply_to(engine, "So: ", malformed, engine.sample.raw_calls)
    assert (result.text, calls_of(result)) == ("So: " + malformed, CALLS)


WORDS = st.lists(st.sampled_from([*"ab<{ \n\té🎉", "\n\n", "<tool", "</thi", "_call>"]), max_size=8).map(
    "".join
)


@pytest.mark.slow
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(MARKUPS), WORDS, WORDS, st.booleans(), st.lists(st.integers(1, 16), min_size=1))
def test_however_tokens_are_grouped_the_joined_stream_is_the_reply(
    engine_of, markup, thought, said, calls, sizes
):
    engine = engine_of(markup)
    sample, thought, said = engine.sample, f"x{thought}x", f"y{said}y"
    if calls and markup in ("harmony", "llama3"):
        said = ""
    script = sample.raw_reasoning.replace(sample.reasoning, thought) if sample.reasoning else ""
    script += sample.answer_opener * bool(said) + said + sample.raw_calls * calls
    if "<tool_call>" in thought + said:
        return
    tokens = engine.tokenizer.encode(script)
    tokens += [] if script.endswith(("<|call|>", "_response>", "_id|>")) else [engine.tokenizer.eos_token_id]
    result = replay(engine, tokens, sizes)
    expected = (thought * bool(sample.reasoning), said, sample.calls * calls)
    assert (result.reasoning, result.text, calls_of(result)) == expected


def test_accepted_runs_that_span_delimiters_change_nothing(engine_of):
    engine = engine_of("qwen-xml")
    seen = Conversation([{"role": "user", "content": engine.sample.calling}], tools=TOOLS)
    drafted, plain = (
        reply_to(engine, engine.sample.calling, conversation=seen, speculate=s) for s in (True, False)
    )
    assert drafted.stats.target_passes * 3 < plain.stats.target_passes
    assert (drafted.reasoning, calls_of(drafted)) == (plain.reasoning, calls_of(plain))
    assert drafted.reasoning_tokens == len(engine.tokenizer.encode(engine.sample.raw_reasoning.rstrip()))


@pytest.mark.parametrize(
    ("stop", "reasoning", "text"),
    [("aris.\nI", "They ask about P", ""), ("°C in", None, "It is 21 "), ("Paris. Or", None, TEXT)],
)
def test_a_stop_string_cuts_the_part_that_it_is_in(engine_of, stop, reasoning, text):
    engine = engine_of("gemma4")
    result = reply_to(engine, engine.sample.answering, stop=stop)
    assert (result.reasoning, result.text) == (reasoning or engine.sample.reasoning, text)
    assert result.stop_string == (None if text == TEXT else stop)


def test_a_marker_that_is_spelled_out_stays_text(engine_of):
    engine = engine_of("hermes")
    result = reply_to(engine, "Write <tool_", "call>{}</tool_", "call> or <thi", "nk>.\n")
    assert (result.text, result.tool_calls) == ("Write <tool_call>{}</tool_call> or <think>.\n", [])


def test_without_tools_a_call_is_text_and_a_list_of_messages_is_not_parsed(engine_of):
    engine = engine_of("hermes")
    sample = engine.sample
    assert reply_to(engine, sample.calling, conversation=Conversation(QUESTION)).text == sample.raw_calls
    assert reply_to(engine, sample.calling, conversation=QUESTION).text == sample.calling


def test_a_checkpoints_own_response_template_wins():
    transform = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {
        "thinking": {"open": "((", "close": "))"},
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+) ",
            "close": ";",
            "content": "json",
            "transform": transform,
        },
        "content": {"optional": False},
    }
    own = {"start_anchor": "assistant\n", "fields": fields}
    with ScriptedEngine("hermes", markup_tokenizer("hermes", response_template=own)) as engine:
        result = reply_to(engine, '((Hm.))@get_weather {"days": "2"};')
    assert (result.reasoning, result.text, calls_of(result)) == ("Hm.", "", [("get_weather", {"days": 2})])
