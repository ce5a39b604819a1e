"""The real clients talk to each chat API, and a small model is made to write each family's markup."""

import asyncio

import anthropic
import attrs
import openai
import pydantic
import pytest

from executor import AsyncEngine, Conversation, Stream, ToolCall
from executor.serve import replies
from tests.executor.chat.scripted import MARKUPS, ScriptedEngine
from tests.executor.serve.clients import APIS, FUNCTIONS, QUESTION, Answer, Clients

every_api = pytest.mark.parametrize("api", APIS)
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
NAME = FUNCTIONS[0]["name"]


@pytest.mark.slow
@pytest.mark.parametrize("markup", MARKUPS)
def test_a_tool_loop_in_every_api_whole_and_streamed(markup):
    clients = Clients(AsyncEngine(ScriptedEngine(markup)))
    engine, sample, sizes = clients.engine, clients.engine.sample, set()
    for api in APIS:
        for stream in (False, True):
            engine.say(sample.calling)
            first = getattr(clients, api)(stream=stream)
            assert first.answer == Answer(sample.reasoning, "", list(sample.calls), False), (api, stream)
            engine.say(sample.answering)
            second = getattr(clients, api)(first.following, stream=stream)
            assert second.answer == Answer(sample.reasoning, sample.text, [], False), (api, stream)
            sizes.add((first.output, second.prompt - first.prompt, second.output))
    assert len(sizes) == 1
    asyncio.run(clients.stepping.close())


@every_api
def test_each_api_gives_the_engine_the_same_conversation(clients, submitted, api):
    sample = clients.engine.sample
    clients.engine.say(sample.calling)
    first = getattr(clients, api)(extra_body={"cache_salt": f"loop {api}"})
    second = getattr(clients, api)(first.following, most=1, extra_body={"cache_salt": f"loop {api}"})
    conversation = submitted[-1][0]
    ids = [call.id for call in conversation.messages[1].tool_calls]
    calls = [ToolCall(*call, own) for call, own in zip(sample.calls, ids, strict=True)]
    reply = {"role": "assistant", "reasoning_content": sample.reasoning, "tool_calls": calls}
    results = [{"role": "tool", "tool_call_id": own, "content": "done"} for own in ids]
    expected = Conversation([QUESTION, reply, *results], tools=FUNCTIONS)
    assert attrs.evolve(conversation, reasoning_effort=None) == expected
    assert len(set(ids)) == len(ids) > 1
    page = clients.engine.loop.scheduler.config.page_size
    assert (first.cached, second.cached >= first.prompt + first.output - page) == (0, True)


@every_api
@both_ways
@pytest.mark.slow
def test_a_call_that_is_cut_off_is_no_call(clients, api, stream):
    sample = clients.engine.sample
    clients.engine.say(sample.calling)
    whole = getattr(clients, api)()
    cut = getattr(clients, api)(stream=stream, most=whole.output - 4)
    assert (cut.answer.calls, cut.answer.is_cut) == (list(sample.calls[:-1]), True)


ONE_CALL = {"parallel_tool_calls": False}
ANY_CALL = {"type": "any", "disable_parallel_tool_use": True}


@pytest.mark.parametrize(
    ("api", "options", "expected"),
    [
        ("chat", {"tool_choice": "required", **ONE_CALL}, {"tool_choice": "required", **ONE_CALL}),
        ("responses", {"tool_choice": "required", **ONE_CALL}, {"tool_choice": "required", **ONE_CALL}),
        ("messages", {"tool_choice": ANY_CALL}, {"tool_choice": "required", **ONE_CALL}),
        ("chat", {"tool_choice": "none"}, {"callable_tools": ()}),
        ("responses", {"tool_choice": "none"}, {"callable_tools": ()}),
        ("messages", {"tool_choice": {"type": "none"}}, {"callable_tools": ()}),
        ("chat", {"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ("responses", {"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ("messages", {"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ("messages", {"thinking": anthropic.omit}, {"reasoning_effort": "none"}),
        *[
            (api, {"extra_body": {"chat_template_kwargs": {"a": 1}}}, {"chat_template_kwargs": {"a": 1}})
            for api in APIS
        ],
    ],
)
def test_options_reach_the_conversation(clients, submitted, api, options, expected):
    getattr(clients, api)(most=1, **options)
    assert {name: getattr(submitted[0][0], name) for name in expected} == expected


SCHEMA = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
SWITCH = {"name": "switch", "strict": True}


@pytest.mark.parametrize(
    ("api", "tool", "choice"),
    [
        (
            "chat",
            {"type": "function", "function": SWITCH | {"parameters": SCHEMA}},
            {"type": "function", "function": {"name": "switch"}},
        ),
        (
            "responses",
            SWITCH | {"type": "function", "parameters": SCHEMA},
            {"type": "function", "name": "switch"},
        ),
        ("messages", SWITCH | {"input_schema": SCHEMA}, {"type": "tool", "name": "switch"}),
    ],
    ids=APIS,
)
def test_a_named_tool_is_called_though_the_model_would_not(clients, submitted, api, tool, choice):
    ((name, arguments),) = getattr(clients, api)(tools=[tool], tool_choice=choice).answer.calls
    assert (name, list(arguments), type(arguments["on"])) == ("switch", ["on"], bool)
    assert submitted[0][0].tools[0].strict


@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_each_clients_parser_gets_its_schema(clients):
    class Switch(pydantic.BaseModel):
        on: bool

    chat = clients.openai.chat.completions.parse(model="tiny", messages=[QUESTION], response_format=Switch)
    response = clients.openai.responses.parse(model="tiny", input="Go on.", text_format=Switch)
    message = clients.anthropic.messages.parse(
        model="tiny", messages=[QUESTION], max_tokens=200, output_format=Switch
    )
    for parsed in (chat.choices[0].message.parsed, response.output_parsed, message.parsed_output):
        assert isinstance(parsed, Switch)
    assert clients.chat([chat.choices[0].message, QUESTION]).answer.text == "Yes."


def test_reasoning_tokens_are_counted(clients):
    clients.engine.say(clients.engine.sample.answering)
    chat, response, message = (getattr(clients, api)().reply.usage for api in APIS)
    count = chat.completion_tokens_details.reasoning_tokens
    assert (
        response.output_tokens_details.reasoning_tokens
        == message.output_tokens_details.thinking_tokens
        == count
    )
    assert 0 < count < chat.completion_tokens


@both_ways
def test_anthropics_stop_sequence_is_named(clients, stream):
    clients.engine.say("one two three")
    turn = clients.messages(stream=stream, stop_sequences=["four", "two"])
    assert (turn.answer.text, turn.reply.stop_reason, turn.reply.stop_sequence) == (
        "one ",
        "stop_sequence",
        "two",
    )


def test_system_prompts_and_text_parts(clients, submitted):
    def parts(kind, *texts):
        return [{"type": kind, "text": text, "cache_control": {"type": "ephemeral"}} for text in texts]

    user = {"role": "user", "content": parts("text", "Hi", "there")}
    clients.chat(messages=[{"role": "developer", "content": parts("text", "Be", "brief")}, user])
    clients.responses(
        instructions="Be\nbrief", input=[user | {"content": parts("input_text", "Hi", "there")}]
    )
    clients.messages(system=parts("text", "x-anthropic-billing-header: 1", "Be", "brief"), messages=[user])
    assert [[(m.role, m.content) for m in conversation.messages] for conversation, _ in submitted] == [
        [("system", "Be\nbrief"), ("user", "Hi\nthere")]
    ] * 3


def test_anthropics_tool_results_come_before_the_users_text(clients, submitted):
    found = [{"type": "text", "text": "Try"}, {"type": "tool_reference", "tool_name": NAME}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": found, "is_error": True}
    clients.messages(user(result, {"type": "text", "text": "Well?"}))
    assert [(m.role, m.content, m.tool_call_id) for m in submitted[0][0].messages[1:]] == [
        ("tool", f"Error: Try\n{NAME}", "a"),
        ("user", "Well?", ""),
    ]


def test_tokens_are_counted_as_generation_counts_them(clients):
    tools = [{"name": NAME, "input_schema": SCHEMA}]
    counted = clients.anthropic.messages.count_tokens(model="tiny", messages=[QUESTION], tools=tools)
    assert counted.input_tokens == clients.messages(tools=tools, thinking=anthropic.omit).prompt

    tools = [{"type": "function", "function": function} for function in FUNCTIONS]
    reply = clients.post("/tokenize", messages=[QUESTION], tools=tools).json()
    assert reply["count"] == len(reply["tokens"]) == clients.chat().prompt
    text = clients.post("/detokenize", tokens=reply["tokens"]).json()["prompt"]
    assert NAME in text
    again = clients.post("/tokenize", prompt=text, add_special_tokens=False).json()
    assert again == reply


def test_both_clients_list_the_model(clients):
    (ours,), (theirs,) = clients.openai.models.list(), clients.anthropic.models.list()
    config = clients.engine.loop.scheduler.config
    assert (ours.id, theirs.id) == ("tiny", "tiny")
    assert ours.max_model_len == theirs.max_input_tokens + 1 == min(config.max_context, config.kv_tokens)


@every_api
@both_ways
def test_a_failure_midway_raises_in_the_client(clients, monkeypatch, api, stream):
    following = Stream.__anext__

    async def failing(self):
        index, event = await following(self)
        failed = event.result and attrs.evolve(event.result, finish_reason="error", error="it broke")
        return index, attrs.evolve(event, result=failed)

    monkeypatch.setattr(Stream, "__anext__", failing)
    with pytest.raises(anthropic.APIStatusError if api == "messages" else openai.APIError, match="it broke"):
        getattr(clients, api)(stream=stream)


@pytest.mark.parametrize(
    ("api", "path", "sign"),
    [
        ("chat", "/v1/chat/completions", "\n: working\n"),
        ("responses", "/v1/responses", "event: response.in_progress"),
        ("messages", "/v1/messages", "event: ping"),
    ],
)
def test_a_quiet_stream_is_kept_alive(clients, monkeypatch, api, path, sign):
    following = Stream.__anext__

    async def slow_at_first(self):
        self.waits = getattr(self, "waits", 0) + 1
        if self.waits < 3:
            await asyncio.sleep(10)
        return await following(self)

    monkeypatch.setattr(Stream, "__anext__", slow_at_first)
    monkeypatch.setattr(replies, "QUIET_SECONDS", 0.005)
    assert getattr(clients, api)(stream=True).answer.text == "Yes."
    prompt = {"input" if api == "responses" else "messages": [QUESTION]}
    assert clients.post(path, **prompt, stream=True).text.count(sign) >= 2


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("api", "options", "message"),
    [
        (
            "chat",
            {"messages": user({"type": "image_url"})},
            "messages.0.content.0.type: 'image_url' is not supp",
        ),
        ("chat", {"modalities": ["text", "audio"]}, "modalities: this option is not supported"),
        ("chat", {"web_search_options": {}}, "web_search_options: this"),
        ("chat", {"extra_body": {"guided_json": {}}}, "guided_json: this"),
        ("chat", {"tools": [{"type": "custom", "custom": {}}]}, "tools.0.type: 'custom' is not supported"),
        ("chat", {"tool_choice": {"type": "allowed_tools"}}, "tool_choice.type: 'allowed_tools' is not"),
        ("chat", {"tool_choice": {"type": "function", "function": {"name": "other"}}}, "no such tool"),
        ("chat", {"extra_body": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}}, "chat_template"),
        (
            "chat",
            {
                "history": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
                ]
            },
            "messages.1.tool_calls.0.function.arguments: Invalid JSON",
        ),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id: this"),
        ("responses", {"input": user({"type": "input_image"})}, "'input_image' is not supported"),
        ("responses", {"input": [{"type": "item_reference"}]}, "input.0: 'item_reference' is not supported"),
        ("responses", {"tool_choice": {"type": "web_search"}}, "tool_choice.type: 'web_search' is not"),
        ("messages", {"messages": user({"type": "image"})}, "messages.0.content.0: 'image' is not supported"),
        (
            "messages",
            {"messages": user({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]})},
            "'image' is not supported",
        ),
        (
            "messages",
            {"tools": [{"type": "web_search_20250305", "name": "a"}]},
            "'web_search_20250305' is not",
        ),
        ("messages", {"history": [{"role": "assistant", "content": "It is"}]}, "continuing the assistant's"),
    ],
    ids=range(17),
)
def test_what_cannot_be_honoured_is_refused_by_name(clients, api, options, message):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as caught:
        getattr(clients, api)(**options)
    assert message in caught.value.body.get("error", caught.value.body)["message"]


@pytest.mark.parametrize("times", [1, 40])
def test_too_long_a_prompt_says_so_as_each_client_expects(clients, times):
    history = [QUESTION | {"content": "1" * clients.engine.loop.scheduler.config.max_context * times}]
    for api in ("chat", "responses"):
        with pytest.raises(openai.BadRequestError) as caught:
            getattr(clients, api)(history)
        assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        clients.messages(history)


def test_errors_have_each_apis_shape(clients):
    stranger = Clients(clients.stepping, key="wrong")
    for call, kind in [
        (stranger.messages, "authentication_error"),
        (stranger.anthropic.models.list, "authentication_error"),
        (lambda: clients.messages(model="other"), "not_found_error"),
        (clients.anthropic.messages.batches.list, "not_found_error"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as caught:
            call()
        body = anthropic.types.ErrorResponse.model_validate(caught.value.body)
        assert body.error.type == kind
    assert clients.post("/v1/messages").json()["type"] == "error"
    with pytest.raises(openai.NotFoundError) as caught:
        clients.openai.responses.retrieve("resp_1")
    assert (caught.value.type, caught.value.code) == ("invalid_request_error", "unknown_url")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {}),
        ("/tokenize", {"prompt": "a", "messages": [QUESTION]}),
        ("/detokenize", {"tokens": [-1]}),
        ("/detokenize", {"tokens": [10**30]}),
        ("/detokenize", {"tokens": [1] * 262_145}),
        pytest.param("/tokenize", {"prompt": "1" * 2_000_000}, marks=pytest.mark.slow),
    ],
    ids=range(6),
)
def test_bad_tokens_and_texts_are_refused(clients, path, body):
    assert clients.post(path, **body).status_code == 400


@pytest.mark.slow
def test_an_agents_long_conversation_is_within_the_limits(clients):
    fields = {f"field{number}": {"type": "string", "description": "é"} for number in range(20)}
    tools = [
        {"name": f"tool{n}", "input_schema": {"type": "object", "properties": fields}} for n in range(100)
    ]
    call = {"type": "tool_use", "id": "a", "name": "tool0", "input": {"field0": "a"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "a"}]}
    messages = [QUESTION, *[{"role": "assistant", "content": [call]}, *user(result)] * 600]
    counted = clients.anthropic.messages.count_tokens(model="tiny", messages=messages, tools=tools)
    assert counted.input_tokens > 65_536
