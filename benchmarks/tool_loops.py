"""`python -m benchmarks.tool_loops` has real clients finish a tool loop against `specphase serve`.

Each asks for the temperature in a city of its own, runs the model's call and sends the result back. The
answer must have the tool's number, and the prefix cache must supply the first turn, but for at most a page.
It needs the `clients` extra.
"""

import argparse
import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import anthropic
import attrs
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks.server import serving
from phases import Config

MODEL = "HuggingFaceTB/SmolLM3-3B"
PAGE = Config(max_context=2, pages=1).page_size
SECONDS = 3600
MAX_TOKENS = 1024
DEGREES = {"Oslo": 17, "Lima": 23, "Cairo": 38, "Quito": 14, "Perth": 29, "Hanoi": 34}
TOOL: dict[str, Any] = {"name": "get_temperature", "description": "Get a city's temperature in Celsius."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def get_temperature(city: str) -> str:
    """Get a city's temperature in Celsius."""
    return str(DEGREES.get(city, "unknown city"))


@attrs.frozen
class Task:
    url: str
    key: str
    model: str
    system: str
    question: str


@attrs.frozen
class Turn:
    prompt: int
    cached: int
    output: int
    dropped: int = 0  # The client will not send this many output tokens back.


Outcome = tuple[str, list[Turn]]


def openai_chat(task: Task) -> Outcome:
    client: Any = openai.OpenAI(base_url=task.url, api_key=task.key, timeout=SECONDS)
    messages = [{"role": "system", "content": task.system}, {"role": "user", "content": task.question}]
    tools, turns = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}], []
    for _ in range(2):
        reply = client.chat.completions.create(
            model=task.model, messages=messages, tools=tools, temperature=0, max_tokens=MAX_TOKENS
        )
        usage, message = reply.usage, reply.choices[0].message
        turns.append(
            Turn(usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens, usage.completion_tokens)
        )
        messages.append(message)
        for call in message.tool_calls or ():
            result = get_temperature(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content or "", turns


def openai_responses(task: Task) -> Outcome:
    client: Any = openai.OpenAI(base_url=task.url, api_key=task.key, timeout=SECONDS)
    items, turns = [{"role": "user", "content": task.question}], []
    tools = [TOOL | {"type": "function", "parameters": SCHEMA}]
    options = {"instructions": task.system, "temperature": 0, "max_output_tokens": MAX_TOKENS}
    for _ in range(2):
        with client.responses.stream(model=task.model, input=items, tools=tools, **options) as stream:
            reply = stream.get_final_response()
        usage = reply.usage
        turns.append(Turn(usage.input_tokens, usage.input_tokens_details.cached_tokens, usage.output_tokens))
        items += reply.output
        for call in (item for item in reply.output if item.type == "function_call"):
            result = get_temperature(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return reply.output_text, turns


def anthropic_messages(task: Task) -> Outcome:
    client: Any = anthropic.Anthropic(
        base_url=task.url.removesuffix("/v1"), api_key=task.key, timeout=SECONDS
    )
    messages: list[Any] = [{"role": "user", "content": task.question}]
    tools, turns = [TOOL | {"input_schema": SCHEMA}], []
    options = {"system": task.system, "max_tokens": MAX_TOKENS, "extra_body": {"temperature": 0}}
    for _ in range(2):
        with client.messages.stream(
            model=task.model, messages=messages, tools=tools, thinking={"type": "adaptive"}, **options
        ) as stream:
            reply = stream.get_final_message()
        cached = reply.usage.cache_read_input_tokens
        turns.append(Turn(reply.usage.input_tokens + cached, cached, reply.usage.output_tokens))
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": get_temperature(**block.input)}
            for block in reply.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return "".join(block.text for block in reply.content if block.type == "text"), turns


def langchain_agent(task: Task) -> Outcome:
    model = ChatOpenAI(
        base_url=task.url,
        api_key=task.key,
        model=task.model,
        temperature=0,
        max_tokens=MAX_TOKENS,
        timeout=SECONDS,
    )
    agent = create_agent(model, [get_temperature], system_prompt=task.system)
    messages = agent.invoke({"messages": [("user", task.question)]}, {"recursion_limit": 6})["messages"]
    turns = []
    for usage in (message.usage_metadata for message in messages if message.type == "ai"):
        # LangChain does not keep reasoning, and a reply that comes back without it is new from its start.
        dropped = usage["output_tokens"] if usage["output_token_details"]["reasoning"] else 0
        cached = usage["input_token_details"]["cache_read"]
        turns.append(Turn(usage["input_tokens"], cached, usage["output_tokens"], dropped))
    return messages[-1].text, turns


def pydantic_agent(kind: Any) -> Callable[[Task], Outcome]:
    def loop(task: Task) -> Outcome:
        model = kind(task.model, provider=OpenAIProvider(base_url=task.url, api_key=task.key))
        agent = pydantic_ai.Agent(model, instructions=task.system, tools=[get_temperature])
        settings = {"temperature": 0, "max_tokens": MAX_TOKENS, "timeout": SECONDS}
        limits = pydantic_ai.UsageLimits(request_limit=3)
        result = agent.run_sync(task.question, model_settings=settings, usage_limits=limits)
        usages = [message.usage for message in result.all_messages() if message.kind == "response"]
        return result.output, [Turn(u.input_tokens, u.cache_read_tokens, u.output_tokens) for u in usages]

    return loop


CLIENTS = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic_messages,
    "langchain": langchain_agent,
    "pydantic-ai-chat": pydantic_agent(OpenAIChatModel),
    "pydantic-ai-responses": pydantic_agent(OpenAIResponsesModel),
}


def check(name: str, url: str, key: str, model: str, system: str) -> bool:
    city = dict(zip(CLIENTS, DEGREES, strict=True))[name]
    report: dict[str, Any] = {"client": name, "passed": False}
    try:
        answer, turns = CLIENTS[name](Task(url, key, model, system, f"What is the temperature in {city}?"))
        report |= {"answer": answer, "turns": list(map(attrs.asdict, turns))}
        first, second = turns
    except Exception as error:  # The other clients still report.
        report["error"] = f"{type(error).__name__}: {error!s:.400}"
    else:
        again = first.prompt + first.output - first.dropped - second.cached
        report["recomputed"] = again
        report["passed"] = str(DEGREES[city]) in answer and again <= PAGE
    print(json.dumps(report) + "\n", end="", flush=True)
    return bool(report["passed"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `specphase serve`.")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--system", default="Use the tool, and be brief.", help="/no_think makes it quicker.")
    arguments, options = parser.parse_known_args()
    model, key = arguments.model, "secret"
    # The clients run at once, so that their tokens share forwards.
    with serving("--model", model, *options, api_key=key) as server, ThreadPoolExecutor(len(CLIENTS)) as pool:
        passed = list(
            pool.map(lambda name: check(name, server.url, key, model, arguments.system), arguments.only)
        )
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
