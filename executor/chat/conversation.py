"""A conversation is a prompt with tools and reasoning. It is checked here, whatever model will answer it."""

import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

from phases.errors import InvalidInputError
from phases.host.results import ToolCall
from phases.host.validation import shown

Json = dict[str, Any]

MAX_TOOLS = 512
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_CHOICES = ("auto", "none", "required")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")  # No markup has to escape such a name.


@attrs.frozen
class Tool:
    name: str
    description: str
    parameters: Json = attrs.field(hash=False)  # This is the JSON schema of the arguments.
    strict: bool

    @property
    def declaration(self) -> Json:
        """Return the form that chat templates and response templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@attrs.frozen
class Message:
    role: str  # A developer's message has become a system message.
    content: str
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""


def tool_call_from(given: object) -> ToolCall:
    """Read a call in OpenAI's form, whose arguments are an object or the JSON text of one."""
    if isinstance(given, ToolCall):
        given = attrs.asdict(given, recurse=False)
    function = _function_of(given)
    if not isinstance(name := function.get("name"), str) or not name:
        raise InvalidInputError(f"a tool call needs the name of a function: {shown(given)}")
    arguments = function.get("arguments") or function.get("parameters") or {}  # Models mix the two up.
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"the arguments of {shown(name)} are not JSON: {error}") from None
    call = ToolCall(name, _json_object(f"the arguments of {shown(name)}", arguments))
    call_id = given.get("id") if isinstance(given, Mapping) else None
    return attrs.evolve(call, id=_text("a tool call's id", call_id))


def _function_of(given: object) -> Mapping[str, Any]:
    """OpenAI's APIs write a function's fields either under "function" or beside "type"."""
    function = given.get("function", given) if isinstance(given, Mapping) else None
    return function if isinstance(function, Mapping) else {}


def _json_object(name: str, value: object) -> Json:
    """Return a copy, so that the caller cannot change a request that has been checked."""
    try:
        copy = json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInputError(f"{name} must be JSON: {error!s:.200}") from None
    if not isinstance(copy, dict):
        raise InvalidInputError(f"{name} must be a JSON object, not {shown(value)}")
    return copy


def _text(name: str, value: object) -> str:
    if value is not None and not isinstance(value, str):
        raise InvalidInputError(f"{name} must be text, not {shown(value)}")
    return value or ""


def _list(name: str, value: object) -> list[Any]:
    if value is not None and not isinstance(value, list | tuple):
        raise InvalidInputError(f"{name} must be a list, not {shown(value)}")
    return list(value or ())


def _content(content: object) -> str:
    if not isinstance(content, list | tuple):
        return _text("a message's content", content)
    for part in content:
        if (kind := part.get("type") if isinstance(part, Mapping) else part) != "text" or kind is part:
            raise InvalidInputError(f"a message can hold only text parts, not {shown(kind)}")
    return "\n".join(_text("a part's text", part.get("text")) for part in content)


def _message(given: object) -> Message:
    if isinstance(given, Message):
        return given
    if not isinstance(given, Mapping) or given.get("role") not in _ROLES:
        raise InvalidInputError(f"a message needs one of the roles {', '.join(_ROLES)}: {shown(given)}")
    role, content = given["role"].replace("developer", "system"), _content(given.get("content"))
    if role != "assistant":
        return Message(role, content, tool_call_id=_text("tool_call_id", given.get("tool_call_id")))
    reasoning = _text("reasoning_content", given.get("reasoning_content") or given.get("reasoning"))
    calls = map(tool_call_from, _list("tool_calls", given.get("tool_calls")))
    return Message(role, content, reasoning, tuple(calls))


def _messages(given: object) -> tuple[Message, ...]:
    messages = tuple(map(_message, _list("messages", given)))
    if not any(message.content for message in messages):
        raise InvalidInputError("the prompt is empty")
    return messages


def _declaration_of(function: Any) -> Json:
    from transformers.utils.chat_template_utils import get_json_schema  # It is slow to import.

    try:
        return get_json_schema(function)
    except Exception as error:  # Its errors have no common base.
        raise InvalidInputError(f"a function cannot be a tool: {error!s:.200}") from None


def _tool(given: object) -> Tool:
    if isinstance(given, Tool):
        return given
    if isinstance(given, Mapping) and given.get("type", "function") != "function":
        raise InvalidInputError(f"only tools of the type 'function' can be used, not {shown(given['type'])}")
    function = _function_of(_declaration_of(given) if callable(given) else given)
    if not (isinstance(name := function.get("name"), str) and _TOOL_NAME.fullmatch(name)):
        raise InvalidInputError(f"a tool's name has 1 to 128 letters, digits, _, . or -, not {shown(name)}")
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    return Tool(
        name,
        _text(f"the description of {name}", function.get("description")),
        _json_object(f"the parameters of {name}", parameters),
        strict=bool(function.get("strict")),
    )


def _tools(given: object) -> tuple[Tool, ...]:
    if len(listed := _list("tools", given)) > MAX_TOOLS:
        raise InvalidInputError(f"there are {len(listed)} tools; the limit is {MAX_TOOLS}")
    tools: dict[str, Tool] = {}
    for tool in map(_tool, listed):
        if tool.name in tools:
            raise InvalidInputError(f"two tools are named {tool.name}")
        tools[tool.name] = tool
    return tuple(tools.values())


def _template_arguments(given: object) -> Json:
    return _json_object("chat_template_kwargs", given or {})


@attrs.frozen
class Conversation:
    """Messages and tools are given as in OpenAI's chat API. A tool may also be a Python function."""

    messages: tuple[Message, ...] = attrs.field(converter=_messages)
    tools: tuple[Tool, ...] = attrs.field(default=(), converter=_tools, kw_only=True)
    # It is "auto", "none", "required", a tool's name, or OpenAI's object that holds a name.
    tool_choice: str | Mapping[str, Any] = attrs.field(default="auto", kw_only=True, hash=False)
    parallel_tool_calls: bool = attrs.field(default=True, kw_only=True)
    reasoning_effort: str | None = attrs.field(default=None, kw_only=True)
    chat_template_kwargs: Json = attrs.field(
        default=None, converter=_template_arguments, kw_only=True, hash=False
    )

    def __attrs_post_init__(self) -> None:
        if self.must_call and not self.callable_tools:
            raise InvalidInputError(f"tool_choice is {self.tool_choice!r:.80}, but there is no such tool")
        if self.reasoning_effort not in (None, *EFFORTS):
            effort = shown(self.reasoning_effort)
            raise InvalidInputError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort}")
        if not isinstance(self.parallel_tool_calls, bool):
            raise InvalidInputError("parallel_tool_calls must be True or False")

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        """Return the tools that the reply may call. The prompt shows all, so that its pages stay cached."""
        if (choice := self.tool_choice) in _CHOICES:
            return () if choice == "none" else self.tools
        name = choice if isinstance(choice, str) else _function_of(choice).get("name")
        return tuple(tool for tool in self.tools if tool.name == name)

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_several(self) -> bool:
        """A tool that is chosen by name is called once, as in OpenAI's API."""
        return self.parallel_tool_calls and self.tool_choice in _CHOICES
