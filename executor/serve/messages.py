"""This module is Anthropic's `/v1/messages`."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from executor import Conversation, Engine, ToolCall
from executor.serve.bodies import Body, Function, Json, List, Messages, Text, named_tool
from executor.serve.errors import ApiError
from executor.serve.generating import Generating
from executor.serve.replies import BlockKind, BlockReply, arguments_text, named_event

# Claude Code puts this first, and changes it in every request, so the prefix cache would never hit.
_BILLING = "x-anthropic-billing-header"
# Clients drop thinking that has no signature. Nothing checks this one.
_SIGNATURE = "unsigned"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class _Text(Body):
    type: Literal["text"]
    text: str


class _Thinking(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class _ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class _ToolReference(Body):
    """Claude Code's search for a tool gives this. The tool is in the prompt, so its name is enough."""

    type: Literal["tool_reference"]
    text: str = Field(alias="tool_name")


class _ToolResult(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | List[Annotated[_Text | _ToolReference, Field(discriminator="type")]] = ""
    is_error: bool = False

    @property
    def text(self) -> str:
        texts = [self.content] if isinstance(self.content, str) else [part.text for part in self.content]
        return "Error: " * self.is_error + "\n".join(texts)


class _Message(Body):
    role: Literal["system", "user", "assistant"]
    content: str | List[Annotated[_Text | _Thinking | _ToolUse | _ToolResult, Field(discriminator="type")]]

    def turns(self) -> Iterator[Json]:
        """Tools' results come inside the user's message here, and are messages of their own for templates."""
        if isinstance(blocks := self.content, str):
            yield {"role": self.role, "content": blocks}
            return
        results = [block for block in blocks if isinstance(block, _ToolResult)]
        for result in results:
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": result.text}
        texts = [block.text for block in blocks if isinstance(block, _Text)]
        turn: Json = {"role": self.role, "content": "\n".join(texts)}
        if self.role == "assistant":
            turn["reasoning_content"] = "\n".join(b.thinking for b in blocks if isinstance(b, _Thinking))
            turn["tool_calls"] = [ToolCall(b.name, b.input, b.id) for b in blocks if isinstance(b, _ToolUse)]
        if texts or not results:
            yield turn


class _Tool(Function):
    type: Literal["custom"] = "custom"
    parameters: Json | None = Field(None, alias="input_schema")


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _ThinkingOptions(Body):
    type: Literal["disabled", "enabled", "adaptive", "between_tools"]


class _Format(Body):
    type: Literal["json_schema"]
    schema_: Json = Field(alias="schema")


class _OutputOptions(Body):
    effort: str | None = None
    format: _Format | None = None


class _Metadata(Body):
    user_id: str = ""


class CountBody(Body):
    """These fields make the prompt, so they are all that `count_tokens` reads."""

    model: str
    messages: Messages[_Message]
    system: Text = ""
    tools: List[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _ThinkingOptions = _ThinkingOptions(type="disabled")
    output_config: _OutputOptions = _OutputOptions()
    chat_template_kwargs: Json = {}

    def as_conversation(self) -> Conversation:
        parts = [self.system] if isinstance(self.system, str) else [part.text for part in self.system]
        system = "\n".join(part for part in parts if not part.startswith(_BILLING))
        turns = [turn for message in self.messages for turn in message.turns()]
        choice = self.tool_choice
        spellings: dict[str, str | Json] = {"any": "required", "tool": named_tool(choice.name)}
        return Conversation(
            [{"role": "system", "content": system}, *turns] if system else turns,
            tools=[tool.as_tool for tool in self.tools],
            tool_choice=spellings.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            reasoning_effort="none"
            if self.thinking.type == "disabled"
            else self.output_config.effort or "high",
            chat_template_kwargs=self.chat_template_kwargs,
        )


class MessagesBody(CountBody, Generating):
    unsupported: ClassVar[Mapping[str, Any]] = {
        **Generating.unsupported,
        "container": None,
        "mcp_servers": [],
    }

    max_tokens: int | None = None
    stop_sequences: List[str] = []
    metadata: _Metadata = _Metadata()

    @property
    def end_user(self) -> Sequence[str]:
        return self.metadata.user_id or self.user, self.safety_identifier

    def prompts(self, engine: Engine) -> list[Conversation]:
        if self.messages[-1].role == "assistant":
            raise ApiError(400, "messages: continuing the assistant's last message is not supported")
        return [self.as_conversation()]

    def options(self, engine: Engine) -> dict[str, Any]:
        schema = self.output_config.format and self.output_config.format.schema_
        return {"max_tokens": self.max_tokens, "stop": self.stop_sequences, "json_schema": schema}

    def reply(self, engine: Engine, prompts: Sequence[Any]) -> BlockReply:
        return _MessagesReply(self.model)


class _MessagesReply(BlockReply):
    def __init__(self, model: str) -> None:
        super().__init__()
        self._head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}

    def _opening(self) -> Iterator[bytes]:
        # The prefix cache's share of the prompt is not known yet, so all the counts come at the end.
        rest = {"stop_reason": None, "stop_sequence": None, "usage": {"input_tokens": 0, "output_tokens": 0}}
        yield named_event({"type": "message_start", "message": {**self._head, "content": [], **rest}})

    def _keep_alive(self) -> bytes:
        return named_event({"type": "ping"})

    def _begin(self, kind: BlockKind) -> Iterator[bytes]:
        yield self._event("start", content_block=_block(kind, "", signature=""))

    def _extend(self, kind: BlockKind, text: str) -> Iterator[bytes]:
        yield self._delta("text", text=text) if kind == "text" else self._delta("thinking", thinking=text)

    def _end(self, kind: BlockKind, text: str) -> Iterator[bytes]:
        if kind == "reasoning":
            yield self._delta("signature", signature=_SIGNATURE)
        yield self._event("stop")
        self._blocks.append(_block(kind, text, _SIGNATURE))

    def _call(self, call: ToolCall) -> Iterator[bytes]:
        block: Json = {"type": "tool_use", "id": call.id, "name": call.name}
        yield self._event("start", content_block=block | {"input": {}})
        yield self._delta("input_json", partial_json=arguments_text(call))
        yield self._event("stop")
        self._blocks.append(block | {"input": call.arguments})

    def _closing(self) -> Iterator[bytes]:
        yield named_event({"type": "message_delta", "delta": self._ending(), "usage": self._usage()})
        yield named_event({"type": "message_stop"})

    def _failure(self, error: ApiError) -> bytes:
        return named_event(error.for_anthropic)

    def _finished(self) -> Json:
        return {**self._head, "content": self._blocks, **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        result = self.results[0]
        stop = result.stop_string if result.finish_reason == "stop" else None
        reason = "stop_sequence" if stop else _STOP_REASONS[result.finish_reason]
        return {"stop_reason": reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        result = self.results[0]
        return {
            "input_tokens": result.prompt_tokens - result.stats.cached_tokens,
            "cache_read_input_tokens": result.stats.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(result.token_ids),
            "output_tokens_details": {"thinking_tokens": result.reasoning_tokens},
        }

    def _event(self, name: str, **fields: Any) -> bytes:
        return named_event({"type": f"content_block_{name}", "index": len(self._blocks), **fields})

    def _delta(self, name: str, **fields: str) -> bytes:
        return self._event("delta", delta={"type": f"{name}_delta", **fields})


def _block(kind: BlockKind, text: str, signature: str) -> Json:
    if kind == "text":
        return {"type": "text", "text": text}
    return {"type": "thinking", "thinking": text, "signature": signature}
