"""This module is OpenAI's `/v1/responses`. It stores nothing, so a request brings the whole conversation."""

import itertools
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import Field

from executor import Conversation, Engine, ToolCall
from executor.serve.bodies import Arguments, Body, Function, Json, List, Messages, Text, joined, named_tool
from executor.serve.errors import ApiError
from executor.serve.generating import Generating
from executor.serve.replies import BlockKind, BlockReply, arguments_text, named_event


class _Message(Body):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class _Thought(Body):
    text: str


class _Reasoning(Body):
    type: Literal["reasoning"]
    content: List[_Thought] = []
    summary: List[_Thought] = []


class _Call(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: Arguments


class _CallOutput(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: Text


def _typed(item: Any) -> Any:
    return item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item


_Item = Annotated[
    _Message | _Reasoning | _Call | _CallOutput, Field(discriminator="type"), pydantic.BeforeValidator(_typed)
]


def _function_or_none(tool: Any, info: pydantic.ValidationInfo) -> Any:
    """Codex offers OpenAI's hosted tools in every request. The model is just not told of them."""
    if isinstance(tool, dict) and isinstance(kind := tool.get("type"), str) and kind != "function":
        assert info.context is not None
        info.context.ignored.add(f"tools of type {kind}")
        return None
    return tool


class _NamedTool(Body):
    type: Literal["function"]
    name: str


class _Effort(Body):
    effort: str | None = None


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema_: Json = Field(default={}, alias="schema")


class _TextOptions(Body):
    format: _Format = _Format()


class ResponsesBody(Generating):
    unsupported: ClassVar[Mapping[str, Any]] = {
        **Generating.unsupported,
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation")),
        "background": False,
        "top_logprobs": 0,
    }

    input: str | Messages[_Item]
    instructions: str = ""
    tools: List[Annotated[Function | None, pydantic.BeforeValidator(_function_or_none)]] = []
    tool_choice: Literal["auto", "none", "required"] | _NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Effort = _Effort()
    text: _TextOptions = _TextOptions()
    max_output_tokens: int | None = None
    chat_template_kwargs: Json = {}

    def prompts(self, engine: Engine) -> list[Conversation]:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        turns = (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else _turns(self.input)
        )
        choice = self.tool_choice
        conversation = Conversation(
            system + turns,
            tools=[tool.as_tool for tool in self.tools if tool],
            tool_choice=choice if isinstance(choice, str) else named_tool(choice.name),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        return [conversation]

    def options(self, engine: Engine) -> dict[str, Any]:
        wanted = self.text.format
        schema = None if wanted.type == "text" else wanted.schema_ or {"type": "object"}
        return {"max_tokens": self.max_output_tokens, "json_schema": schema}

    def reply(self, engine: Engine, prompts: Sequence[Any]) -> BlockReply:
        return _ResponsesReply(self)


def _turns(items: Sequence[_Item]) -> list[Json]:
    """The reasoning, text and calls of one turn of the assistant come as separate items."""

    def is_assistants(item: _Item) -> bool:
        return item.role == "assistant" if isinstance(item, _Message) else not isinstance(item, _CallOutput)

    turns: list[Json] = []
    for is_one_turn, group in itertools.groupby(items, is_assistants):
        texts, thoughts, calls = [], [], []
        for item in group:
            match item:
                case _CallOutput():
                    turns.append(
                        {"role": "tool", "tool_call_id": item.call_id, "content": joined(item.output)}
                    )
                case _Message(role="assistant"):
                    texts.append(joined(item.content))
                case _Message():
                    turns.append({"role": item.role, "content": joined(item.content)})
                case _Reasoning():
                    thoughts += [thought.text for thought in item.content or item.summary]
                case _Call():
                    calls.append(ToolCall(item.name, item.arguments, item.call_id))
        if is_one_turn:
            turn = {"role": "assistant", "content": "\n".join(texts), "tool_calls": calls}
            turns.append(turn | {"reasoning_content": "\n".join(thoughts)})
    return turns


_PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


class _ResponsesReply(BlockReply):
    def __init__(self, body: ResponsesBody) -> None:
        super().__init__()
        self._id, self._sequence = uuid.uuid4().hex, itertools.count()
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            "tools": [{"type": "function", **tool.as_tool["function"]} for tool in body.tools if tool],
            **body.model_dump(include={"model", "tool_choice", "parallel_tool_calls", "max_output_tokens"}),
        }

    def _opening(self) -> Iterator[bytes]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._keep_alive()

    def _keep_alive(self) -> bytes:
        return self._event("in_progress", response=self._response("in_progress"))

    def _begin(self, kind: BlockKind) -> Iterator[bytes]:
        yield self._item_event("added", self._item(kind, "in_progress", []))
        yield self._part_event("content_part.added", part=_part(kind, ""))

    def _extend(self, kind: BlockKind, text: str) -> Iterator[bytes]:
        yield self._part_event(f"{_PART_TYPES[kind]}.delta", delta=text, logprobs=[])

    def _end(self, kind: BlockKind, text: str) -> Iterator[bytes]:
        yield self._part_event(f"{_PART_TYPES[kind]}.done", text=text, logprobs=[])
        yield self._part_event("content_part.done", part=_part(kind, text))
        is_last = bool(self.results) and (kind == "text" or not self.results[0].text)
        item = self._item(kind, self._status if is_last else "completed", [_part(kind, text)])
        yield self._item_event("done", item)
        self._blocks.append(item)

    def _call(self, call: ToolCall) -> Iterator[bytes]:
        item = {"id": self._item_id, "type": "function_call", "call_id": call.id, "name": call.name}
        text, place = arguments_text(call), {"item_id": self._item_id, "output_index": len(self._blocks)}
        yield self._item_event("added", item | {"status": "in_progress", "arguments": ""})
        yield self._event("function_call_arguments.delta", **place, delta=text)
        yield self._event("function_call_arguments.done", **place, name=call.name, arguments=text)
        item |= {"status": "completed", "arguments": text}
        yield self._item_event("done", item)
        self._blocks.append(item)

    def _closing(self) -> Iterator[bytes]:
        yield self._event(self._status, response=self._finished())

    def _failure(self, error: ApiError) -> bytes:
        # OpenAI's client raises at the first event, and Codex reads the second.
        details = {"sequence_number": next(self._sequence), **error.for_openai["error"], **error.for_openai}
        failed = self._response("failed") | {"error": {"code": "server_error", "message": str(error)}}
        return named_event(details | {"type": "error"}) + self._event("failed", response=failed)

    def _finished(self) -> Json:
        result = self.results[0]
        usage = {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {"cached_tokens": result.stats.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(result.token_ids),
            "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
            "total_tokens": result.prompt_tokens + len(result.token_ids),
        }
        details = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return self._response(self._status) | {"usage": usage, "incomplete_details": details}

    @property
    def _status(self) -> str:
        return "incomplete" if self.results[0].finish_reason == "length" else "completed"

    @property
    def _item_id(self) -> str:
        return f"item_{self._id}_{len(self._blocks)}"

    def _response(self, status: str) -> Json:
        return {**self._head, "status": status, "output": self._blocks, "error": None}

    def _item(self, kind: BlockKind, status: str, content: list[Json]) -> Json:
        own: Json = {"type": "message", "role": "assistant"} if kind == "text" else {"summary": []}
        return {"id": self._item_id, "type": kind, "status": status, "content": content} | own

    def _event(self, name: str, /, **fields: Any) -> bytes:
        return named_event({"type": f"response.{name}", "sequence_number": next(self._sequence), **fields})

    def _item_event(self, name: str, item: Json) -> bytes:
        return self._event(f"output_item.{name}", output_index=len(self._blocks), item=item)

    def _part_event(self, name: str, **fields: Any) -> bytes:
        return self._event(
            name, item_id=self._item_id, output_index=len(self._blocks), content_index=0, **fields
        )


def _part(kind: BlockKind, text: str) -> Json:
    return {"type": _PART_TYPES[kind], "text": text} | ({"annotations": []} if kind == "text" else {})
