"""These drive the real `openai` and `anthropic` clients, and bring each API's reply into one form."""

import json
from typing import Any, NamedTuple

import anthropic
import openai
from starlette.testclient import TestClient

from executor.serve import create_app
from tests.executor.chat.scripted import TOOLS

APIS = ("chat", "responses", "messages")
QUESTION = {"role": "user", "content": "Go on."}
FUNCTIONS = [tool.get("function", tool) for tool in TOOLS]


class Caller(TestClient):
    """It calls the application directly, so any address and Host can be tried with no socket."""

    def __init__(self, app, address="127.0.0.1"):
        super().__init__(app, "http://127.0.0.1:8000", client=(address, 50_000))

    def complete(self, headers=None, **options):
        body = {"model": "tiny", "prompt": list(range(100, 121)), "max_tokens": 2} | options
        return self.post("/v1/completions", json=body, headers=headers)

    def at(self, address):
        return Caller(self.app, address)


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, dict]]
    is_cut: bool


class Turn(NamedTuple):
    answer: Answer
    prompt: int
    cached: int
    output: int
    following: list[Any]  # This is what a tool loop sends next: the reply as it came, and each call's result.
    reply: Any


class Clients:
    def __init__(self, stepping, key="key"):
        self.stepping, self.engine = stepping, stepping.engine
        self.http = Caller(create_app(stepping, "tiny", "key"))
        # Each client holds every reply and event to its own types.
        options = {
            "api_key": key,
            "http_client": self.http,
            "max_retries": 0,
            "_strict_response_validation": True,
        }
        self.openai = openai.OpenAI(base_url="http://127.0.0.1:8000/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url="http://127.0.0.1:8000", **options)

    def post(self, path, **body):
        return self.http.post(path, json={"model": "tiny"} | body, headers={"x-api-key": "key"})

    def chat(self, history=(), *, stream=False, most=1000, **options):
        tools = [{"type": "function", "function": function} for function in FUNCTIONS]
        options = {
            "model": "tiny",
            "messages": [QUESTION, *history],
            "tools": tools,
            "max_tokens": most,
        } | options
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in self.openai.chat.completions.create(
                **options, stream=True, stream_options={"include_usage": True}
            ):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = self.openai.chat.completions.create(**options)
        message, reason, usage = reply.choices[0].message, reply.choices[0].finish_reason, reply.usage
        calls, reasoning = message.tool_calls or [], getattr(message, "reasoning", "")
        assert reasoning == getattr(message, "reasoning_content", "")
        assert reason in ("length", "tool_calls" if calls else "stop")
        called = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
        results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in calls]
        counts = (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens)
        answer = Answer(reasoning, message.content or "", called, reason == "length")
        return Turn(answer, *counts, [message, *results], reply)

    def responses(self, history=(), *, stream=False, most=1000, **options):
        tools = [function | {"type": "function"} for function in FUNCTIONS]
        options = {"model": "tiny", "input": [QUESTION, *history], "tools": tools} | options
        if stream:
            with self.openai.responses.stream(**options, max_output_tokens=most) as events:
                events = list(events)
            reply = events[-1].response
            _check_response_events(events, reply)
        else:
            reply = self.openai.responses.create(**options, max_output_tokens=most)
        calls, usage = [item for item in reply.output if item.type == "function_call"], reply.usage
        reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        called = [(call.name, json.loads(call.arguments)) for call in calls]
        results = [{"type": "function_call_output", "call_id": c.call_id, "output": "done"} for c in calls]
        counts = (usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens)
        answer = Answer(reasoning, reply.output_text, called, reply.status == "incomplete")
        return Turn(answer, *counts, [*reply.output, *results], reply)

    def messages(self, history=(), *, stream=False, most=1000, **options):
        tools = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in FUNCTIONS
        ]
        usual = {"model": "tiny", "messages": [QUESTION, *history], "tools": tools, "max_tokens": most}
        options = usual | {"thinking": {"type": "adaptive"}} | options
        if stream:
            with self.anthropic.messages.stream(**options) as events:
                reply = events.get_final_message()
        else:
            reply = self.anthropic.messages.create(**options)
        calls, usage = [block for block in reply.content if block.type == "tool_use"], reply.usage
        assert reply.stop_reason in ("max_tokens", "stop_sequence", "tool_use" if calls else "end_turn")
        reasoning = "".join(block.thinking for block in reply.content if block.type == "thinking")
        text = "".join(block.text for block in reply.content if block.type == "text")
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "done"} for call in calls]
        following = [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
        cached = usage.cache_read_input_tokens
        answer = Answer(
            reasoning, text, [(c.name, c.input) for c in calls], reply.stop_reason == "max_tokens"
        )
        return Turn(answer, usage.input_tokens + cached, cached, usage.output_tokens, following, reply)


def _check_response_events(events, reply):
    """The last event repeats everything, so the deltas and the finished items must be held to it."""
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].type == f"response.{reply.status}"
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.id for item in done] == [item.id for item in reply.output]
    for index, (item, final) in enumerate(zip(done, reply.output, strict=True)):
        deltas = "".join(e.delta for e in events if e.type.endswith(".delta") and e.output_index == index)
        for own in (item, final):
            assert deltas == (own.arguments if own.type == "function_call" else own.content[0].text)
