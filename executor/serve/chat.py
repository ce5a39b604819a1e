"""This module is OpenAI's `/v1/chat/completions`."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

import pydantic

from executor import Conversation, Engine, Event, Result, ToolCall
from executor.serve.bodies import Arguments, Body, Function, Json, List, Messages, Text, joined, named_tool
from executor.serve.choices import ChoicesBody, ChoicesReply
from executor.serve.replies import arguments_text
from phases import TokenLogprob


class _Called(Body):
    name: str
    arguments: Arguments = {}


class _Call(Body):
    type: Literal["function"] = "function"
    id: str = ""
    function: _Called


class ChatMessage(Body):
    unsupported: ClassVar[Mapping[str, Any]] = dict.fromkeys(("audio", "function_call"))

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: List[_Call] = []
    tool_call_id: str = ""

    @property
    def as_message(self) -> Json:
        extras = {
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [ToolCall(c.function.name, c.function.arguments, c.id) for c in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        given = {name: value for name, value in extras.items() if value}
        return {"role": self.role, "content": joined(self.content), **given}


class _Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class Chat(Body):
    """These fields make the prompt, so `/tokenize` takes them too."""

    messages: Messages[ChatMessage]
    tools: List[_Tool] = []
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}

    def as_conversation(self) -> Conversation:
        choice = self.tool_choice
        return Conversation(
            [message.as_message for message in self.messages],
            tools=[tool.function.as_tool for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else named_tool(choice.function.name),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )


class ChatBody(Chat, ChoicesBody):
    unsupported: ClassVar[Mapping[str, Any]] = {
        **ChoicesBody.unsupported,
        **dict.fromkeys(("audio", "moderation", "web_search_options")),
        "modalities": ["text"],
        "functions": [],
        "function_call": "none",
        "echo": False,
    }

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @pydantic.model_validator(mode="after")
    def _top_logprobs_need_logprobs(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def prompts(self, engine: Engine) -> list[Conversation]:
        return [self.as_conversation()]

    def options(self, engine: Engine) -> dict[str, Any]:
        most = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        logprobs = self.top_logprobs if self.logprobs else None
        return super().options(engine) | {"max_tokens": most, "logprobs": logprobs}

    def reply(self, engine: Engine, prompts: Sequence[Any]) -> ChoicesReply:
        return _ChatReply(self, engine, prompts[0])


class _ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, engine: Engine, conversation: Conversation) -> None:
        super().__init__(body, engine)
        self._calls: Counter[int] = Counter()  # Calls so far, by choice.
        context = engine.loop.scheduler.config.max_context
        self._prompt = engine.encode(conversation, limit=context) if self._returns_ids else []

    def _said_once(self) -> Json:
        return self._ids(prompt_token_ids=self._prompt)

    def _choice(self, index: int, result: Result) -> Json:
        content = result.text or (None if result.tool_calls else "")
        message = {"role": "assistant", "content": content, **_reasoning_and_calls(result)}
        ids = self._ids(token_ids=result.token_ids)
        return {"index": index, "finish_reason": result.finish_reason, "message": message, **ids}

    def _opening(self) -> Iterator[bytes]:
        delta = {"role": "assistant", "content": ""}
        for index in range(self._n):
            choice = {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}
            yield self._chunk(choices=[choice], **(self._said_once() if index == 0 else {}))

    def _deltas(self, index: int, event: Event) -> Iterator[Json]:
        delta = _reasoning_and_calls(event)
        if event.text or not delta:
            delta["content"] = event.text
        for call in delta.get("tool_calls", ()):
            call["index"] = self._calls[index]
            self._calls[index] += 1
        yield {
            "index": index,
            "finish_reason": event.result and event.result.finish_reason,
            "delta": delta,
            "logprobs": {"content": list(map(self._logprob, event.logprobs))} if event.logprobs else None,
            **self._ids(token_ids=event.token_ids),
        }

    def _logprob(self, record: TokenLogprob) -> Json:
        def described(token: int, logprob: float) -> Json:
            return {"token": self._token(token), "logprob": logprob, "bytes": list(self._token_bytes(token))}

        alternatives = list(itertools.starmap(described, record.top))
        return described(record.token_id, record.logprob) | {"top_logprobs": alternatives}


def _reasoning_and_calls(output: Event | Result) -> Json:
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments_text(call)},
        }
        for call in output.tool_calls
    ]
    # Clients of vLLM read the first name, and clients of SGLang the second.
    fields = {"reasoning": output.reasoning, "reasoning_content": output.reasoning, "tool_calls": calls}
    return {name: value for name, value in fields.items() if value}
